#include "daemon/toolchain/toolkit_headers.h"

#include <algorithm>
#include <set>

#include "base/file.h"
#include "daemon/worker/protocol.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxHeaderBytes = size_t{256} << 20;

// Follows links, as the compiler does, but enters no folder twice.
void AddFiles(const fs::path& folder, std::set<fs::path>& entered,
              std::vector<std::string>& files) {
  std::error_code error;
  for (fs::directory_iterator it(folder, error); !error && it != fs::end(it); it.increment(error)) {
    if (std::error_code gone; it->is_regular_file(gone)) {
      files.push_back(it->path());
    } else if (it->is_directory(gone) &&
               (!it->is_symlink(gone) || entered.insert(fs::canonical(*it, gone)).second)) {
      AddFiles(*it, entered, files);
    }
  }
}

}  // namespace

std::vector<fs::path> FindHeaderFolders(const fs::path& nvrtc) {
  const fs::path root = nvrtc.parent_path().parent_path();
  // For CUDA 12, NVIDIA's wheels have a folder each.
  std::vector<fs::path> candidates = {root / "include", root / "include/cccl"};
  if (root.filename() == "cuda_nvrtc") {
    candidates.clear();
    for (const char* wheel : {"cuda_runtime", "cuda_cccl", "cuda_nvcc"}) {
      candidates.push_back(root.parent_path() / wheel / "include");
    }
  }
  std::error_code absent;
  // All of the system's headers would come with those.
  if (root == "/usr" || !fs::exists(candidates[0] / "cuda_fp16.h", absent)) return {};
  std::erase_if(candidates, [&](const fs::path& one) { return !fs::is_directory(one, absent); });
  return candidates;
}

std::string ToolkitHeaders::Fingerprint() {
  std::vector<std::vector<std::string>> files(folders_.size());
  Sha256 stamps;
  stamps.AddField("headers");
  for (size_t i = 0; i < folders_.size(); ++i) {
    std::set<fs::path> entered;
    AddFiles(folders_[i], entered, files[i]);
    std::ranges::sort(files[i]);
    stamps.AddField(folders_[i].native());
    for (const std::string& file : files[i])
      stamps.AddField(file).AddField(worker::FileStamp(file));
  }
  const Digest now = stamps.Finish();

  const std::lock_guard lock(mutex_);
  if (std::exchange(stamps_, now) != now) fingerprint_ = memo_.Get(now);
  if (fingerprint_) return *fingerprint_;
  Sha256 contents;
  for (size_t i = 0; i < folders_.size(); ++i) {
    contents.AddField(std::to_string(files[i].size()));
    for (const std::string& file : files[i]) {
      contents.AddField(fs::path(file).lexically_relative(folders_[i]).native());
      contents.AddField(ReadFile(file, kMaxHeaderBytes).value_or("#error unreadable"));
    }
  }
  fingerprint_ = MakeBlob(Hex(contents.Finish()));
  memo_.Put(now, fingerprint_);
  return *fingerprint_;
}

}  // namespace kcd
