// Names a compiler by the contents of its files alone, so that equal installations share a cache
// and make equal artifacts.

#pragma once

#include <string>
#include <vector>

#include "base/status.h"
#include "cache/store.h"
#include "daemon/worker/frames.pb.h"

namespace kcd {

// It fails if a file does not have the stamp that it comes with.
absl::StatusOr<std::string> Fingerprint(const std::vector<worker::LoadedFile>& files);

// `memo` spares reading files that are unchanged.
absl::StatusOr<std::string> RememberedFingerprint(const std::vector<worker::LoadedFile>& files,
                                                  Store& memo);

}  // namespace kcd
