// The files that users' source brings with it, and whether it needs others.

#pragma once

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::source {

// Checks the tree, and gives it with its files in the order of their paths.
absl::StatusOr<v1::SourceTree> ReadTree(const v1::SourceTree& tree);

// False only if every `#include` and `__has_include` finds one of the module's own files.
bool MayReachToolkit(const v1::ModuleInputs& inputs);

}  // namespace kcd::source
