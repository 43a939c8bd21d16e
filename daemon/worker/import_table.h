// Redirects the calls that one loaded library makes to others. The rest of the process keeps the
// real functions.

#pragma once

#include <map>
#include <string_view>

#include "base/status.h"

namespace kcd::worker {

// `library` is a handle from dlopen. A name that it does not import is passed over.
absl::Status ReplaceImports(void* library, const std::map<std::string_view, void*>& replacements);

}  // namespace kcd::worker
