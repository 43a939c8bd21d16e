// The files and the clock that NVRTC sees while it compiles.
//
// NVRTC finds a header in memory only by the spelling of its name. Its search of folders,
// `#include_next` and `#pragma once` through two names all need a file system. So its calls of
// stat, fopen, getcwd, getpid and ctime are answered here, from what is in the module's key:
//
//   the tree's paths   the request's files
//   /toolkitN/...      the Nth header folder, wherever that lies, if the key has its fingerprint
//
// The header folders also answer to their real paths. No other file exists, and no file has a time.

#pragma once

#include <sys/stat.h>

#include <cstdio>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"
#include "proto/support/source_tree.h"

namespace kcd::worker {

// NVRTC sees the one view that exists, and no file while there is none.
class NvrtcView {
 public:
  // kUnknown makes `__DATE__` and `__TIME__` question marks.
  enum class Time { kUnknown, kReal };

  // Call it once, with NVRTC's handle from dlopen.
  static absl::Status Install(void* library);

  // The arguments must outlive the view.
  NvrtcView(const v1::ModuleInputs& inputs, std::span<const std::filesystem::path> header_folders,
            Time time);
  ~NvrtcView();
  NvrtcView(const NvrtcView&) = delete;
  NvrtcView& operator=(const NvrtcView&) = delete;

  // In the order of search.
  std::vector<std::string> IncludeFolders() const;

  // The first of the inputs and the opened files that may name `__DATE__` or `__TIME__`.
  const std::optional<std::string>& clock_user() const { return clock_user_; }

 private:
  std::string WorkingFolder() const;
  bool Stat(const std::string& path, struct stat& info);
  std::FILE* Open(const std::string& path);
  std::optional<std::filesystem::path> FindOnDisk(const std::string& path) const;
  void NoteText(std::string_view name, std::string_view text);

  const std::string& source_name_;
  const v1::SourceTree& tree_;
  const TreeIndex index_;
  const std::span<const std::filesystem::path> header_folders_;
  const Time time_;
  std::optional<std::string> clock_user_;
  // By path in the tree.
  std::map<std::string, ino_t> inodes_;
  // The bytes of each opened file, by its path in the tree or on disk.
  std::map<std::string, std::string> opened_;
};

}  // namespace kcd::worker
