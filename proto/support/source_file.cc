#include "proto/support/source_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/support/request_file.h"
#include "proto/support/source_macros.h"
#include "proto/support/source_scan.h"
#include "proto/support/source_tree.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// NVRTC tells files apart by these for `#pragma once`.
using Inode = std::pair<dev_t, ino_t>;

Inode InodeOf(const fs::path& path) {
  struct stat info{};
  stat(path.c_str(), &info);
  return {info.st_dev, info.st_ino};
}

struct Folder {
  // Its canonical path. Empty for a folder that is not on disk.
  fs::path on_disk;
  // Empty for a folder of the toolkit, whose files are read but not sent.
  std::string in_tree;

  // The order decides which path a file keeps, so it must not change when a project moves.
  bool operator<(const Folder& other) const {
    return std::tie(in_tree, on_disk.native()) < std::tie(other.in_tree, other.on_disk.native());
  }
};

class Gatherer {
 public:
  // If `confined`, no file outside the search's folders is read.
  Gatherer(const IncludeSearch& search, bool confined, const v1::Source& source)
      : search_(search), confined_(confined), source_(source), tree_(source.tree()) {
    for (const v1::Header& header : source.headers()) given_.insert(header.name());
  }

  // `home` is where the code lies, or is empty. Folders outside it are named by `label` and their
  // place in the search.
  absl::StatusOr<v1::SourceTree> Run(const fs::path& home, std::string_view label) && {
    std::error_code absent;
    const Folder start = {fs::canonical(home, absent), "."};
    if (!start.on_disk.empty()) paths_.emplace(InodeOf(start.on_disk), ".");
    for (size_t i = 0; i < search_.folders.size(); ++i) {
      AddIncludeFolder(search_.folders[i], start, fmt::format("{}{}", label, i + 1));
    }
    macros_.Add(ScanOptions(source_.options()).macros);
    macros_.Add(ScanOptions(search_.options).macros);
    Follow(source_.code(), start);
    for (const v1::Header& header : source_.headers()) {
      Follow(header.text(), Enter(start, fs::path(header.name()).parent_path()));
    }
    for (const v1::TreeFile& file : source_.tree().files()) Follow(file.text(), {});

    // A file that a macro names may define more macros.
    do {
      while (status_.ok() && !unread_.empty()) Read();
      FollowMacros();
    } while (status_.ok() && !unread_.empty());
    KCD_RETURN_IF_ERROR(status_);
    Finish(label);
    return std::move(tree_);
  }

 private:
  struct UnreadFile {
    Folder folder;
    std::string name;
    // Where its text goes, or null.
    v1::TreeFile* entry;
  };

  void AddIncludeFolder(const fs::path& path, const Folder& start, const std::string& label) {
    std::error_code absent;
    if (!fs::is_directory(path, absent)) return;
    Folder folder = {fs::canonical(path, absent), label};
    const fs::path way = folder.on_disk.lexically_relative(start.on_disk);
    if (!way.empty() && *way.begin() != ".." && Printable(way.native()) == way.native()) {
      folder = Enter(start, way);
    } else {
      folder.in_tree = paths_.try_emplace(InodeOf(path), label).first->second;
      if (folder.in_tree == label) displaced_.insert(label);
    }
    folders_.push_back(std::move(folder));
  }

  void Finish(std::string_view label) {
    const TreeIndex index(tree_);
    for (const Folder& folder : folders_) {
      const std::string padding =
          folder.in_tree.starts_with(label) ? index.Padding(folder.in_tree) : "";
      const std::string path = padding.empty() ? folder.in_tree : folder.in_tree + "~" + padding;
      if (!padding.empty()) Place(folder.on_disk, path);
      tree_.add_include_folders(path);
    }
    // Where `..` led to no file on disk it must lead to none in the tree, as a link to itself does.
    for (const std::string& folder : displaced_) {
      const std::string parent = TreePath(folder, "..");
      if (index.IsFolder(folder) && !index.IsFolder(parent)) Link(parent, parent);
    }
  }

  const std::vector<Folder>& Toolkit() {
    if (toolkit_) return *toolkit_;
    toolkit_.emplace();
    if (folders_.empty() || !search_.find_toolkit) return *toolkit_;
    const auto found = search_.find_toolkit();
    status_.Update(found.status());
    for (const fs::path& path : found.value_or(std::vector<fs::path>())) {
      std::error_code absent;
      toolkit_->push_back({fs::canonical(path, absent), ""});
    }
    return *toolkit_;
  }

  void Follow(std::string_view text, const Folder& beside) {
    const SourceScan scan = ScanSource(text);
    macros_.Add(scan.macros);
    for (const Include& include : scan.includes) Search(include, beside);
    for (const Tokens& operand : scan.computed_includes) computed_.emplace(beside, operand);
    for (const Tokens& condition : scan.conditions) conditions_.emplace(beside, condition);
  }

  void FollowMacros() {
    const std::set<std::string> probes = macros_.Probes();
    for (const auto& [beside, condition] : conditions_) {
      for (const Tokens& use : UsesOf(probes, condition)) computed_.emplace(beside, use);
    }
    for (const auto& [beside, operand] : computed_) {
      std::vector<fs::path> places = {beside.on_disk};
      for (const Folder& folder : folders_) places.push_back(folder.on_disk);
      for (const Folder& folder : Toolkit()) places.push_back(folder.on_disk);
      std::erase(places, fs::path());
      for (const std::string& name : macros_.NamesFor(operand, places)) {
        Search({.name = name, .next = true}, beside);
      }
    }
  }

  // Where `#include_next` starts depends on how its file was found, so it takes every match.
  void Search(const Include& include, const Folder& beside) {
    if (given_.contains(include.name)) return;
    const auto ends_in = [&](const Folder& folder) {
      return Take(folder, include.name) && !include.next;
    };
    if (include.name.starts_with('/')) {
      Take({"/", "/"}, include.name);
    } else if ((include.angled || !ends_in(beside)) && !std::ranges::any_of(folders_, ends_in)) {
      std::ignore = std::ranges::any_of(Toolkit(), ends_in);
    }
  }

  // False if `name` leads to no file from `start`.
  bool Take(const Folder& start, const fs::path& name) {
    const fs::path path = start.on_disk / name;
    std::error_code absent;
    if (start.on_disk.empty() || !fs::is_regular_file(path, absent)) return false;
    if (confined_ && !LiesWithin(path, search_.folders)) return false;
    UnreadFile file = {Enter(start, name.parent_path()), name.filename(), nullptr};
    if (!taken_.emplace(file.folder, file.name).second) return true;
    if (!file.folder.in_tree.empty()) {
      const std::string wanted = TreePath(file.folder.in_tree, file.name);
      if (Place(path, wanted) == wanted) {
        file.entry = tree_.add_files();
        file.entry->set_path(wanted);
      }
    }
    // A link is read too, since its includes are looked for beside it and not beside its target.
    unread_.push_back(std::move(file));
    return true;
  }

  Folder Enter(Folder folder, const fs::path& way) {
    if (way.is_absolute() && !folder.on_disk.empty()) folder = {"/", "/"};
    for (const fs::path& name : way.relative_path()) {
      if (name.empty() || name == "." || folder.on_disk.empty()) continue;
      std::error_code absent;
      const fs::path step = folder.on_disk / name;
      folder.on_disk = fs::canonical(step, absent);
      if (!fs::is_directory(folder.on_disk, absent)) return {};
      if (folder.in_tree.empty()) continue;
      const std::string wanted = TreePath(folder.in_tree, name.native());
      folder.in_tree = Place(folder.on_disk, wanted);
      if (folder.in_tree == wanted && fs::is_symlink(step, absent)) displaced_.insert(wanted);
    }
    return folder;
  }

  // A file or folder keeps the first path by which it is reached. Each other becomes a link.
  const std::string& Place(const fs::path& on_disk, const std::string& wanted) {
    const std::string& path = paths_.try_emplace(InodeOf(on_disk), wanted).first->second;
    if (path != wanted) Link(wanted, path);
    return path;
  }

  void Link(const std::string& path, const std::string& target) {
    if (!links_.insert(path).second) return;
    v1::TreeFile& link = *tree_.add_files();
    link.set_path(path);
    link.set_link(target);
  }

  void Read() {
    const UnreadFile file = std::move(unread_.back());
    unread_.pop_back();
    const fs::path path = file.folder.on_disk / file.name;
    const absl::StatusOr<std::string> bytes = ReadFile(path, kMaxRequestFileBytes);
    // The file may be named only under a false `#if`, so the compiler is left to complain.
    SourceText text = DecodeSource(
        bytes.ok() ? *bytes
                   : "#error kcdctl cannot read this file; check its permissions and size");
    Follow(text.text, file.folder);
    if (!file.entry) return;
    if (bytes_ += text.text.size(); bytes_ > kMaxRequestFileBytes) {
      status_.Update(
          InvalidArgument("with {}, the includes pass the limit of 64 MiB; include fewer",
                          Printable(path.native())));
    }
    file.entry->set_text(std::move(text.text));
    file.entry->set_latin1(text.latin1);
  }

  const IncludeSearch& search_;
  const bool confined_;
  const v1::Source& source_;
  v1::SourceTree tree_;
  absl::Status status_;
  size_t bytes_ = source_.code().size();

  // NVRTC finds the request's headers by these names before it searches.
  std::set<std::string> given_;
  std::vector<Folder> folders_;
  std::optional<std::vector<Folder>> toolkit_;

  std::map<Inode, std::string> paths_;
  std::set<std::string> links_;
  // Folders whose parent on disk is not the one that their path in the tree names.
  std::set<std::string> displaced_;
  std::set<std::pair<Folder, std::string>> taken_;
  std::vector<UnreadFile> unread_;

  MacroTable macros_;
  // Each is paired with the folder of the file in which it stands.
  std::set<std::pair<Folder, Tokens>> computed_;
  std::set<std::pair<Folder, Tokens>> conditions_;
};

absl::Status Adopt(absl::StatusOr<v1::SourceTree> tree, v1::Source& source) {
  KCD_RETURN_IF_ERROR(tree.status());
  if (!tree->files().empty()) *source.mutable_tree() = *std::move(tree);
  return absl::OkStatus();
}

}  // namespace

SourceText DecodeSource(std::string_view bytes) {
  // Only UTF-16 and UTF-32 have zero bytes and are text all the same.
  if (bytes.find('\0') != bytes.npos) {
    if (absl::StatusOr<std::string> wide = DecodeText(bytes); wide.ok()) return {*std::move(wide)};
  }
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  // To NVRTC a CR alone ends no line, and a zero byte in a header is white space.
  std::string text = absl::StrReplaceAll({bytes.data(), bytes.size()}, {{"\r\n", "\n"}});
  // A file whose lines all end in CR would be one line, and could compile to nothing in silence.
  if (text.find('\n') == text.npos) std::ranges::replace(text, '\r', '\n');
  std::string without_zeros = text;
  std::ranges::replace(without_zeros, '\0', ' ');
  if (DecodeText(without_zeros).ok()) return {std::move(text)};
  return {.text = FromLatin1(text), .latin1 = true};
}

absl::Status GatherIncludes(const fs::path& file, const IncludeSearch& search, v1::Source& source) {
  if (!source.tree().files().empty()) return absl::OkStatus();
  KCD_RETURN_IF_ERROR(Adopt(
      Gatherer(search, /*confined=*/false, source).Run(TreeFolder(file.native()), "-I"), source));
  // NVRTC finds the code itself by its name, before any file.
  if (source.name().empty() && TreeIndex(source.tree()).Find(kDefaultSourceName)) {
    source.set_name("source.code");
  }
  return absl::OkStatus();
}

absl::Status TakeInFolders(std::span<const fs::path> folders, v1::Source& source) {
  const IncludeSearch search = {.folders = {folders.begin(), folders.end()}};
  return Adopt(Gatherer(search, /*confined=*/true, source).Run({}, "cuda-headers-"), source);
}

}  // namespace kcd
