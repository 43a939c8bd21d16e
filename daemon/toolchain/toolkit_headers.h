#pragma once

#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "cache/store.h"

namespace kcd {

// The folders of CUDA headers that are installed with this NVRTC, in the order of search.
std::vector<std::filesystem::path> FindHeaderFolders(const std::filesystem::path& nvrtc);

// The headers that users' source may include. Any thread may use it.
class ToolkitHeaders {
 public:
  // `memo` spares reading files that are unchanged since an earlier run.
  ToolkitHeaders(std::vector<std::filesystem::path> folders, Store& memo)
      : folders_(std::move(folders)), memo_(memo) {}

  // Of the names and contents of all the files as they are now, wherever the folders lie. It looks
  // at each file, and reads them only if one was touched.
  std::string Fingerprint();

 private:
  const std::vector<std::filesystem::path> folders_;
  Store& memo_;
  std::mutex mutex_;
  Digest stamps_{};
  Blob fingerprint_;
};

}  // namespace kcd
