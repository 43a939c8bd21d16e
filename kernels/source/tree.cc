#include "kernels/source/tree.h"

#include <algorithm>
#include <set>
#include <string>

#include "base/text.h"
#include "proto/support/source_scan.h"
#include "proto/support/source_tree.h"

namespace kcd::source {
namespace {

constexpr size_t kMaxPathBytes = 4096;

absl::Status CheckFile(const v1::TreeFile& file, const TreeIndex& index) {
  const std::string& path = file.path();
  const std::string enclosed = (path.starts_with('/') ? "" : "/") + path + "/";
  if (path.size() > kMaxPathBytes || path.find('\0') != path.npos ||
      enclosed.find("//") != path.npos || enclosed.find("/./") != path.npos) {
    return InvalidArgument("{} must be a path such as lib/tile.h, with no `.` or empty part",
                           Quoted(path));
  }
  if (index.IsFolder(path)) {
    return InvalidArgument("{} is also the folder of another file; rename one", Quoted(path));
  }
  if (!file.link().empty() && !file.text().empty()) {
    return InvalidArgument("{} has both a `link` and a `text`; remove one", Quoted(path));
  }
  if (file.latin1() && !FitsLatin1(file.text())) {
    return InvalidArgument("{} has a character past U+00FF; leave out `latin1`", Quoted(path));
  }
  return absl::OkStatus();
}

class ReachCheck {
 public:
  explicit ReachCheck(const v1::ModuleInputs& inputs) : inputs_(inputs), index_(inputs.tree()) {
    for (const v1::SourceFile& header : inputs.headers()) by_name_.insert(header.name());
  }

  bool MayLeave() {
    if (MayLeave(ScanOptions(inputs_.options()), ".") ||
        MayLeave(ScanSource(inputs_.source().text()), ".")) {
      return true;
    }
    for (const v1::SourceFile& header : inputs_.headers()) {
      if (MayLeave(ScanSource(header.text()), TreeFolder(header.name()))) return true;
    }
    size_t linked_bytes = 0;
    for (const v1::TreeFile& entry : inputs_.tree().files()) {
      const auto node = index_.Find(entry.path());
      if (!node || !node->file) continue;
      // A file is scanned again for each link to it, which must not multiply the time.
      if (node->file != &entry) linked_bytes += node->file->text().size();
      if (linked_bytes > kMostLinkedBytes) return true;
      if (MayLeave(ScanSource(node->file->text()), TreeFolder(entry.path()))) return true;
    }
    return false;
  }

 private:
  // Past these the check gives up, which only puts the toolkit into the key.
  static constexpr size_t kMostLinkedBytes = size_t{16} << 20;
  static constexpr int kMostLookups = 1'000'000;

  bool MayLeave(const SourceScan& scan, const std::string& beside) {
    const auto probes = [](const Tokens& tokens) {
      return std::ranges::any_of(tokens, IsHasInclude);
    };
    return !scan.computed_includes.empty() || std::ranges::any_of(scan.conditions, probes) ||
           std::ranges::any_of(scan.macros, probes, &MacroDefinition::tokens) ||
           !std::ranges::all_of(scan.includes,
                                [&](const Include& include) { return IsOwn(include, beside); });
  }

  bool IsOwn(const Include& include, const std::string& beside) {
    if (by_name_.contains(include.name)) return true;
    const auto is_in = [&](const std::string& folder) {
      if (++lookups_ > kMostLookups) return false;
      const auto node = index_.Find(TreePath(folder, include.name));
      return node && node->file;
    };
    return !include.next && ((!include.angled && is_in(beside)) ||
                             std::ranges::any_of(inputs_.tree().include_folders(), is_in));
  }

  const v1::ModuleInputs& inputs_;
  const TreeIndex index_;
  std::set<std::string_view> by_name_;
  int lookups_ = 0;
};

}  // namespace

absl::StatusOr<v1::SourceTree> ReadTree(const v1::SourceTree& tree) {
  const TreeIndex index(tree);
  std::set<std::string_view> paths;
  for (const v1::TreeFile& file : tree.files()) {
    const std::string field = fmt::format("source.tree.files[{}]", paths.size());
    KCD_RETURN_IF_ERROR(At(field, CheckFile(file, index)));
    if (!paths.insert(file.path()).second) {
      return InvalidArgument("{}: the path {} is used twice; rename one", field,
                             Quoted(file.path()));
    }
  }
  v1::SourceTree sorted = tree;
  std::sort(sorted.mutable_files()->pointer_begin(), sorted.mutable_files()->pointer_end(),
            [](const auto* a, const auto* b) { return a->path() < b->path(); });
  return sorted;
}

bool MayReachToolkit(const v1::ModuleInputs& inputs) { return ReachCheck(inputs).MayLeave(); }

}  // namespace kcd::source
