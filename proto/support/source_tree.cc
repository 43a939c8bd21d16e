#include "proto/support/source_tree.h"

#include <algorithm>
#include <set>

namespace kcd {

namespace fs = std::filesystem;

TreeIndex::TreeIndex(const v1::SourceTree& tree) {
  for (const v1::TreeFile& file : tree.files()) files_.emplace(file.path(), &file);
}

std::optional<TreeIndex::Node> TreeIndex::Find(std::string_view path) const {
  std::optional node = Node{path.starts_with('/') ? "/" : "."};
  for (size_t from = 0; node && from <= path.size();) {
    if (node->file) return std::nullopt;
    const std::string_view name = path.substr(from, path.find('/', from) - from);
    if (!name.empty() && name != ".") node = Step(node->path, name);
    from += name.size() + 1;
  }
  return node;
}

bool TreeIndex::IsFolder(const std::string& path) const {
  const std::string start = path + '/';
  const auto next = files_.lower_bound(start);
  return path == "." || path == "/" || (next != files_.end() && next->first.starts_with(start));
}

std::string TreeIndex::Padding(std::string folder) const {
  std::string padding;
  std::set<std::string> passed;
  while (passed.insert(folder).second) {
    const std::string parent = TreePath(folder, "..");
    const auto link = files_.find(parent);
    if (link == files_.end() ? !IsFolder(parent) : link->second->link() == parent) break;
    folder = link == files_.end() ? parent : link->second->link();
    padding += "/_";
  }
  return padding;
}

std::optional<TreeIndex::Node> TreeIndex::Step(const std::string& folder,
                                               std::string_view name) const {
  std::string path = TreePath(folder, name);
  auto entry = files_.find(path);
  if (entry != files_.end() && !entry->second->link().empty()) {
    path = entry->second->link();
    entry = files_.find(path);
  }
  if (entry != files_.end()) {
    return entry->second->link().empty() ? std::optional(Node{path, entry->second}) : std::nullopt;
  }
  if (IsFolder(path)) return Node{path};
  if (const fs::path last = fs::path(folder).filename();
      name == ".." && last != "." && last != "..") {
    return Node{TreeFolder(folder)};
  }
  return std::nullopt;
}

std::string TreePath(std::string_view folder, std::string_view name) {
  return folder == "." ? std::string(name) : (fs::path(folder) / name).native();
}

std::string TreeFolder(std::string_view path) {
  const fs::path folder = fs::path(path).parent_path();
  return folder.empty() ? "." : folder.native();
}

std::string FromLatin1(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xc0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  return text;
}

std::string ToLatin1(std::string_view text) {
  std::string bytes;
  int high_bits = 0;
  for (const unsigned char byte : text) {
    if (byte < 0xc0) bytes += static_cast<char>(byte | high_bits);
    high_bits = byte == 0xc3 ? 0x40 : 0;
  }
  return bytes;
}

bool LiesWithin(const fs::path& path, std::span<const fs::path> folders) {
  const auto is_under = [](const fs::path& inner, const fs::path& outer) {
    const fs::path way = inner.lexically_relative(outer);
    return !way.empty() && *way.begin() != "..";
  };
  std::error_code absent;
  const fs::path normal = path.lexically_normal();
  // After a link, `..` does not undo the step before it.
  const bool is_normal = fs::equivalent(path, normal, absent);
  return std::ranges::any_of(folders, [&](const fs::path& folder) {
    return (is_normal && is_under(normal, folder.lexically_normal())) ||
           is_under(fs::canonical(path, absent), fs::weakly_canonical(folder, absent));
  });
}

}  // namespace kcd
