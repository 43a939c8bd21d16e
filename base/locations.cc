#include "base/locations.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/environment.h"
#include "base/file.h"
#include "base/private_folder.h"
#include "base/sha256.h"
#include "base/unix_socket.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSocketDigits = 16;

std::vector<std::string> PathList(const char* name) {
  return absl::StrSplit(VariableOrEmpty(name), ':', absl::SkipEmpty());
}

// The folder of the executable or shared library that this code is linked into.
fs::path OwnFolder() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&OwnFolder), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_library = object && object->l_name[0] != '\0';
  std::error_code ignored;
  return fs::weakly_canonical(is_library ? object->l_name : "/proc/self/exe", ignored)
      .parent_path();
}

// The match of `pattern` under `folder` with the highest version in its path.
std::optional<fs::path> NewestMatch(const fs::path& folder, std::string_view pattern) {
  const std::string literal = absl::StrReplaceAll(
      folder.string(), {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t found{};
  glob(fmt::format("{}/{}", literal, pattern).c_str(), 0, nullptr, &found);
  std::optional<fs::path> newest;
  for (size_t i = 0; i < found.gl_pathc; ++i) {
    std::error_code error;
    fs::path real = fs::canonical(found.gl_pathv[i], error);
    if (!error && (!newest || strverscmp(real.c_str(), newest->c_str()) > 0)) newest = real;
  }
  globfree(&found);
  return newest;
}

// Knows the layouts of the CUDA toolkit, conda, NVIDIA's wheels and a virtual environment.
std::optional<fs::path> NvrtcUnder(const fs::path& folder) {
  for (const std::string_view inner :
       {".", "lib64", "lib", "nvidia/*/lib", "lib/python3*/site-packages/nvidia/*/lib",
        "lib/*-linux-gnu"}) {
    if (auto found = NewestMatch(folder, fmt::format("{}/libnvrtc.so.*", inner))) return found;
  }
  return std::nullopt;
}

// Its name can be guessed, so another user may have put a folder or a link there first. The folders
// above it are the system's or the user's to make.
absl::Status MakeUserFolder(const fs::path& folder) {
  struct stat info{};
  if (stat(folder.parent_path().c_str(), &info) != 0) return ErrnoStatus(errno, folder.native());
  KCD_RETURN_IF_ERROR(MakePrivateFolders(folder));
  if (lstat(folder.c_str(), &info) != 0) return ErrnoStatus(errno, folder.native());
  if (!S_ISDIR(info.st_mode) || info.st_uid != geteuid() || (info.st_mode & 0077) != 0) {
    return absl::PermissionDeniedError(fmt::format(
        "{} must be a folder that you own and that nobody else can open; remove it, or set "
        "XDG_RUNTIME_DIR to another",
        folder.string()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<fs::path> FindProgram(std::string_view name) {
  const fs::path own = OwnFolder();
  std::vector<std::string> folders = PathList("PATH");
  folders.insert(folders.begin(), {own.string(), (own.parent_path() / "bin").string()});
  for (const std::string& folder : folders) {
    std::error_code error;
    fs::path program = fs::canonical(fs::path(folder) / name, error);
    if (!error && fs::is_regular_file(program, error) && access(program.c_str(), X_OK) == 0)
      return program;
  }
  return absl::NotFoundError(fmt::format(
      "the program {} is neither in {} nor on PATH; install kcd again", name, own.string()));
}

absl::StatusOr<fs::path> FindNvrtc(const fs::path& given) {
  if (const fs::path named = given.empty() ? fs::path(VariableOrEmpty("KCD_NVRTC")) : given;
      !named.empty()) {
    std::error_code error;
    if (fs::is_regular_file(named, error)) return fs::canonical(named, error);
    if (auto found = NvrtcUnder(named)) return *found;
    return absl::NotFoundError(fmt::format(
        "there is no NVRTC at {}; set --nvrtc or KCD_NVRTC to libnvrtc.so or its folder",
        named.string()));
  }
  // In kcd's wheel this is site-packages. The NVRTC that PyTorch put there suits the driver.
  const fs::path packages = OwnFolder().parent_path().parent_path();
  if (auto found = NewestMatch(packages, "nvidia/*/lib/libnvrtc.so.*")) return *found;
  std::vector<std::string> folders = {VariableOrEmpty("CUDA_HOME"), VariableOrEmpty("CUDA_PATH")};
  for (std::string& folder : PathList("LD_LIBRARY_PATH")) folders.push_back(std::move(folder));
  folders.insert(folders.end(),
                 {VariableOrEmpty("VIRTUAL_ENV"), VariableOrEmpty("CONDA_PREFIX"),
                  (OwnFolder().parent_path() / "nvrtc").string(), "/usr/local/cuda", "/usr"});
  for (const std::string& folder : folders) {
    if (folder.empty()) continue;
    if (auto found = NvrtcUnder(folder)) return *found;
  }
  return absl::NotFoundError(
      "NVRTC was not found; install the CUDA toolkit or `pip install nvidia-cuda-nvrtc`, or set "
      "KCD_NVRTC to libnvrtc.so");
}

absl::StatusOr<fs::path> UserSocketPath(const fs::path& kcd, const fs::path& nvrtc) {
  Sha256 identity;
  for (const fs::path& file : {kcd, nvrtc}) {
    struct stat info{};
    if (stat(file.c_str(), &info) != 0) return ErrnoStatus(errno, file.native());
    identity.AddField(fmt::format("{} {} {} {}.{}", info.st_dev, info.st_ino, info.st_size,
                                  info.st_mtim.tv_sec, info.st_mtim.tv_nsec));
  }
  const std::string name = Hex(identity.Finish()).substr(0, kSocketDigits) + ".sock";
  KCD_ASSIGN_OR_RETURN(const fs::path folder, UserFolder());
  return folder / name;
}

std::string UserFolderName() { return fmt::format("kcd-{}", geteuid()); }

absl::StatusOr<fs::path> UserFolder() {
  // A folder that is missing, or too deep for a socket, gives way to the next.
  const std::string name = std::string(kSocketDigits, '0') + ".sock";
  absl::Status failure;
  for (const fs::path parent :
       {VariableOrEmpty("XDG_RUNTIME_DIR"), VariableOrEmpty("TMPDIR"), std::string("/tmp")}) {
    fs::path folder = parent / UserFolderName();
    if (!parent.is_absolute() || (folder / name).native().size() > kMaxSocketPath) continue;
    failure = MakeUserFolder(folder);
    if (failure.ok()) return folder;
  }
  return failure;
}

}  // namespace kcd
