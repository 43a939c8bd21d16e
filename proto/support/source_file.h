// CUDA source as it lies on disk, made into a request that needs no disk.
//
// No text is rewritten. The request gets each file that the compiler could open, with the folders
// and links on the way to it, and NVRTC then does its own search among them. The paths in the tree
// do not depend on where the files are kept.

#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kcd/v1/request.pb.h"

namespace kcd {

struct SourceText {
  // UTF-8, with LF for each CRLF and no byte-order mark.
  std::string text;
  // See TreeFile.latin1.
  bool latin1 = false;
};

SourceText DecodeSource(std::string_view bytes);

struct IncludeSearch {
  // As -I.
  std::vector<std::filesystem::path> folders;
  // NVRTC's options that will be added to the source, whose macros may name files.
  google::protobuf::RepeatedPtrField<std::string> options;
  // Gives the daemon's header folders, whose files may include those under `folders`. It may be
  // null, and is called only if the source may reach them.
  std::function<absl::StatusOr<std::vector<std::filesystem::path>>()> find_toolkit;
};

// Fills `source.tree` with what the code of `file` may include, directly or not. A source that has
// files in its tree is left as it is.
absl::Status GatherIncludes(const std::filesystem::path& file, const IncludeSearch& search,
                            v1::Source& source);

// Appends `folders` to the tree's include folders, with what the source may include from them. No
// file outside them is read.
absl::Status TakeInFolders(std::span<const std::filesystem::path> folders, v1::Source& source);

}  // namespace kcd
