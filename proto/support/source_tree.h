// Looks up paths in a request's tree of files (SourceTree in request.proto).

#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kcd/v1/request.pb.h"

namespace kcd {

// What the compiler calls code that has no `name`.
inline constexpr std::string_view kDefaultSourceName = "kernel.cu";

class TreeIndex {
 public:
  struct Node {
    // The same for all of its names.
    std::string path;
    // Null for a folder.
    const v1::TreeFile* file = nullptr;
  };

  // The tree must outlive the index.
  explicit TreeIndex(const v1::SourceTree& tree);

  // Follows links and `..` as the system does. A relative path starts at the folder ".".
  std::optional<Node> Find(std::string_view path) const;

  // Whether some file's path passes through `path`, which is taken as it is written.
  bool IsFolder(const std::string& path) const;

  // NVRTC takes two paths for one file if they are equal once each `..` has cancelled the name
  // before it. This gives "/_" for each `..` by which paths can climb from `folder`, so that a name
  // for the folder that ends in them is never cancelled.
  std::string Padding(std::string folder) const;

 private:
  std::optional<Node> Step(const std::string& folder, std::string_view name) const;

  std::map<std::string_view, const v1::TreeFile*> files_;
};

// The path that a tree gives to `name` in `folder`.
std::string TreePath(std::string_view folder, std::string_view name);
// The folder of which TreePath made `path`.
std::string TreeFolder(std::string_view path);

// Converts between bytes and the UTF-8 text that has one character for each.
std::string FromLatin1(std::string_view bytes);
std::string ToLatin1(std::string_view text);
inline bool FitsLatin1(std::string_view text) { return FromLatin1(ToLatin1(text)) == text; }

// Whether `path` exists on disk, and a walk of `folders` that follows links would come to it.
bool LiesWithin(const std::filesystem::path& path, std::span<const std::filesystem::path> folders);

}  // namespace kcd
