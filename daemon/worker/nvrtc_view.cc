#include "daemon/worker/nvrtc_view.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <ctime>

#include "base/file.h"
#include "daemon/worker/import_table.h"

namespace kcd::worker {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxHeaderBytes = size_t{256} << 20;
// No real device has this number.
constexpr dev_t kTreeDevice = ~dev_t{0};

NvrtcView* current_view = nullptr;

std::string ToolkitPath(size_t index) { return fmt::format("/toolkit{}", index + 1); }

std::string BytesOf(const v1::TreeFile& file) {
  return file.latin1() ? ToLatin1(file.text()) : file.text();
}

}  // namespace

absl::Status NvrtcView::Install(void* library) {
  static constexpr auto kStat = +[](const char* path, struct stat* info) {
    if (current_view && current_view->Stat(path, *info)) return 0;
    errno = ENOENT;
    return -1;
  };
  // Libraries that were built against glibc before 2.33 call stat in this form.
  constexpr auto kVersionedStat =
      +[](int, const char* path, struct stat* info) { return kStat(path, info); };
  constexpr auto kOpen = +[](const char* path, const char* mode) -> std::FILE* {
    if (std::FILE* file = current_view && mode[0] == 'r' ? current_view->Open(path) : nullptr) {
      return file;
    }
    errno = ENOENT;
    return nullptr;
  };
  constexpr auto kFormatTime = +[](const time_t* now) {
    static std::array<char, 26> text;
    const bool is_files_time = *now == 0;
    if (current_view && current_view->time_ == Time::kReal && !is_files_time)
      return ctime_r(now, text.data());
    text = std::to_array("??? ??? ?? ??:??:?? ????\n");
    return text.data();
  };
  constexpr auto kGetFolder = +[](char* buffer, size_t size) -> char* {
    const std::string folder = current_view ? current_view->WorkingFolder() : "/";
    if (!buffer) return strdup(folder.c_str());
    if (folder.size() < size)
      return static_cast<char*>(memcpy(buffer, folder.c_str(), folder.size() + 1));
    errno = ERANGE;
    return nullptr;
  };
  // NVRTC 12.4 puts it into the names of anonymous namespaces.
  constexpr auto kGetProcessId = +[] { return pid_t{1}; };
  const auto address = [](auto function) { return reinterpret_cast<void*>(function); };
  return ReplaceImports(library, {{"stat", address(kStat)},
                                  {"stat64", address(kStat)},
                                  {"__xstat", address(kVersionedStat)},
                                  {"__xstat64", address(kVersionedStat)},
                                  {"fopen", address(kOpen)},
                                  {"fopen64", address(kOpen)},
                                  {"getcwd", address(kGetFolder)},
                                  {"getpid", address(kGetProcessId)},
                                  {"ctime", address(kFormatTime)}});
}

NvrtcView::NvrtcView(const v1::ModuleInputs& inputs, std::span<const fs::path> header_folders,
                     Time time)
    : source_name_(inputs.source().name()),
      tree_(inputs.tree()),
      index_(tree_),
      header_folders_(inputs.toolkit_headers().empty() ? header_folders.first(0) : header_folders),
      time_(time) {
  NoteText(inputs.source().name(), inputs.source().text());
  for (const v1::SourceFile& header : inputs.headers()) NoteText(header.name(), header.text());
  for (const std::string& option : inputs.options()) NoteText("source.options", option);
  for (const std::string& name : inputs.name_expressions()) NoteText(name, name);
  current_view = this;
}

NvrtcView::~NvrtcView() { current_view = nullptr; }

std::vector<std::string> NvrtcView::IncludeFolders() const {
  std::vector<std::string> folders(tree_.include_folders().begin(), tree_.include_folders().end());
  for (size_t i = 0; i < header_folders_.size(); ++i) folders.push_back(ToolkitPath(i));
  return folders;
}

// Line information and the names of anonymous namespaces hold it.
std::string NvrtcView::WorkingFolder() const {
  return tree_.files().empty() ? "/" : "/source" + index_.Padding(".");
}

bool NvrtcView::Stat(const std::string& path, struct stat& info) {
  info = {};
  const auto node = index_.Find(path);
  // NVRTC 12.4 names anonymous namespaces by the time of the source's file, or without one by the
  // clock.
  if (node || path == source_name_) {
    info.st_dev = kTreeDevice;
    info.st_ino = inodes_.try_emplace(node ? node->path : path, inodes_.size() + 1).first->second;
    info.st_mode = node && !node->file ? S_IFDIR : S_IFREG;
    if (node && node->file) info.st_size = static_cast<off_t>(BytesOf(*node->file).size());
    return true;
  }
  const std::optional<fs::path> on_disk = FindOnDisk(path);
  if (!on_disk || stat(on_disk->c_str(), &info) != 0) return false;
  info.st_atim = info.st_ctim = info.st_mtim = {};
  return true;
}

std::FILE* NvrtcView::Open(const std::string& path) {
  // An entry is never replaced, since a file that includes itself is open twice.
  std::string* bytes = nullptr;
  if (const auto node = index_.Find(path)) {
    if (!node->file) return nullptr;
    bytes = &opened_.try_emplace(node->path, BytesOf(*node->file)).first->second;
  } else if (const std::optional<fs::path> on_disk = FindOnDisk(path)) {
    absl::StatusOr<std::string> read = ReadFile(*on_disk, kMaxHeaderBytes);
    if (!read.ok()) return nullptr;
    bytes = &opened_.try_emplace(*on_disk, *std::move(read)).first->second;
  } else {
    return nullptr;
  }
  NoteText(path, *bytes);
  return fmemopen(bytes->data(), bytes->size(), "r");
}

std::optional<fs::path> NvrtcView::FindOnDisk(const std::string& path) const {
  if (!path.starts_with('/')) return std::nullopt;
  fs::path on_disk = path;
  for (size_t i = 0; i < header_folders_.size(); ++i) {
    if (const std::string start = ToolkitPath(i); (path + '/').starts_with(start + '/')) {
      on_disk = header_folders_[i].native() + path.substr(start.size());
    }
  }
  std::error_code absent;
  if (!fs::exists(on_disk, absent) || !LiesWithin(on_disk, header_folders_)) return std::nullopt;
  return on_disk;
}

void NvrtcView::NoteText(std::string_view name, std::string_view text) {
  // Pasting or a spliced line may join a macro's name from two parts, of which one is this long.
  constexpr std::array<std::string_view, 4> kParts = {"__DA", "ATE__", "__TI", "IME__"};
  if (clock_user_) return;
  const auto occurs = [&](std::string_view part) {
    return memmem(text.data(), text.size(), part.data(), part.size()) != nullptr;
  };
  if (std::ranges::any_of(kParts, occurs)) clock_user_ = name;
}

}  // namespace kcd::worker
