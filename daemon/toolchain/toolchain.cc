#include "daemon/toolchain/toolchain.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "daemon/worker/protocol.h"

namespace kcd {
namespace {

using Files = std::vector<worker::LoadedFile>;

absl::StatusOr<Digest> HashFile(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd) return ErrnoStatus(errno, path);
  Sha256 hash;
  std::string chunk(size_t{1} << 18, '\0');
  while (const ssize_t count = read(fd.get(), chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) return ErrnoStatus(errno, path);
    if (count > 0) hash.Add({chunk.data(), static_cast<size_t>(count)});
  }
  return hash.Finish();
}

// By content alone, so that equal installations share a cache and make equal artifacts.
absl::StatusOr<std::string> Fingerprint(const Files& files) {
  Sha256 fingerprint;
  fingerprint.AddField(std::to_string(worker::kRecipe));
  for (const worker::LoadedFile& file : files) {
    KCD_ASSIGN_OR_RETURN(const Digest contents, HashFile(file.path()));
    if (worker::FileStamp(file.path()) != file.stamp()) {
      return FailedPrecondition("{} changed while it was read; start kcd again", file.path());
    }
    fingerprint.AddField(Bytes(contents));
  }
  return Hex(fingerprint.Finish());
}

std::string CudaVersion(uint32_t driver_version) {
  return fmt::format("{}.{}", driver_version / 1000, driver_version % 1000 / 10);
}

}  // namespace

absl::StatusOr<std::string> RememberedFingerprint(const Files& files, Store& memo) {
  Sha256 stamps;
  stamps.AddField("fingerprint").AddField(std::to_string(worker::kRecipe));
  for (const worker::LoadedFile& file : files) {
    stamps.AddField(file.path()).AddField(file.stamp());
  }
  const Digest memo_key = stamps.Finish();
  Blob fingerprint = memo.Get(memo_key);
  if (!fingerprint) {
    KCD_ASSIGN_OR_RETURN(std::string computed, Fingerprint(files));
    fingerprint = MakeBlob(std::move(computed));
    memo.Put(memo_key, fingerprint);
  }
  return *fingerprint;
}

absl::StatusOr<Toolchain> Toolchain::Identify(const worker::Hello& hello, Store& memo) {
  if (hello.recipe() != worker::kRecipe) {
    return FailedPrecondition("kcd-worker is of another version than kcd; install kcd again");
  }
  Toolchain toolchain;
  toolchain.landlock_ = hello.landlock();
  toolchain.seccomp_ = hello.seccomp();
  toolchain.files_.assign(hello.files().begin(), hello.files().end());
  toolchain.architectures_.assign(hello.architectures().begin(), hello.architectures().end());
  for (const int sm : toolchain.architectures_) {
    const std::string name = TargetForDevice(sm).Name();
    if (ParseTarget(name).ok()) toolchain.targets_.push_back(name);
  }

  KCD_ASSIGN_OR_RETURN(const std::string fingerprint,
                       RememberedFingerprint(toolchain.files_, memo));
  v1::Compiler& compiler = toolchain.compiler_;
  compiler.set_name("nvrtc");
  compiler.set_version(fmt::format("{}.{}", hello.major_version(), hello.minor_version()));
  compiler.set_fingerprint(fingerprint);
  // Any driver of a major version loads the cubins of all its minor versions.
  compiler.set_min_driver_version(hello.major_version() * 1000);
  toolchain.ptx_driver_version_ = compiler.min_driver_version() + hello.minor_version() * 10;
  return toolchain;
}

std::string Toolchain::Sandbox() const {
  if (landlock_) return seccomp_ ? "landlock+seccomp" : "landlock";
  return seccomp_ ? "seccomp" : "none";
}

absl::Status Toolchain::CheckSpelling(const std::string& target) const {
  const absl::Status parsed = ParseTarget(target).status();
  if (!absl::IsInvalidArgument(parsed)) return absl::OkStatus();
  return InvalidArgument("target: {} (the daemon's NVRTC {} knows {})", Message(parsed),
                         compiler_.version(), absl::StrJoin(targets_, ", "));
}

absl::Status Toolchain::CheckServes(const Target& target, uint32_t driver_version) const {
  if (std::ranges::count(architectures_, target.sm) == 0) {
    return FailedPrecondition(
        "the daemon's NVRTC {} cannot compile for {}, only for {}; give it another with --nvrtc or "
        "KCD_NVRTC",
        compiler_.version(), target.Name(), absl::StrJoin(targets_, ", "));
  }
  if (driver_version != 0 && driver_version < compiler_.min_driver_version()) {
    return FailedPrecondition(
        "the daemon's NVRTC {} needs a driver for CUDA {} or later, but yours is for CUDA {}; "
        "upgrade the driver, or give the daemon an older NVRTC with --nvrtc or KCD_NVRTC",
        compiler_.version(), CudaVersion(compiler_.min_driver_version()),
        CudaVersion(driver_version));
  }
  return absl::OkStatus();
}

absl::Status Toolchain::CheckServesPtx(uint32_t driver_version) const {
  if (driver_version == 0 || driver_version >= ptx_driver_version_) return absl::OkStatus();
  return FailedPrecondition(
      "PTX from the daemon's NVRTC needs a driver for CUDA {} or later, but yours is for CUDA {}; "
      "leave out `ptx`, or upgrade the driver",
      compiler_.version(), CudaVersion(driver_version));
}

Digest ModuleKey(const v1::ModuleInputs& inputs, const std::string& target,
                 const v1::Compiler& compiler) {
  Sha256 key;
  key.AddField("module").AddField(compiler.fingerprint()).AddField(target);
  key.AddField(inputs.source().name()).AddField(inputs.source().text());
  key.AddField(std::to_string(inputs.headers_size()));
  for (const v1::SourceFile& header : inputs.headers()) {
    key.AddField(header.name()).AddField(header.text());
  }
  key.AddField(std::to_string(inputs.options_size()));
  for (const std::string& option : inputs.options()) key.AddField(option);
  key.AddField(inputs.ptx() ? "ptx" : "binary").AddField(inputs.toolkit_headers());
  const v1::SourceTree& tree = inputs.tree();
  key.AddField(
      fmt::format("{} {} {}", tree.files_size(), tree.include_folders_size(), tree.latin1_code()));
  for (const v1::TreeFile& file : tree.files()) {
    key.AddField(file.path()).AddField(file.text()).AddField(file.link());
    key.AddField(file.latin1() ? "latin1" : "utf8");
  }
  for (const std::string& folder : tree.include_folders()) key.AddField(folder);
  for (const std::string& expression : inputs.name_expressions()) key.AddField(expression);
  return key.Finish();
}

bool Toolchain::IsStillInstalled() {
  Files present = files_;
  for (worker::LoadedFile& file : present) file.set_stamp(worker::FileStamp(file.path()));
  if (std::ranges::equal(present, files_, {}, &worker::LoadedFile::stamp,
                         &worker::LoadedFile::stamp)) {
    return true;
  }
  // A new hard link, as some package managers make, touches a file and changes nothing.
  if (Fingerprint(present).value_or("") != compiler_.fingerprint()) return false;
  files_ = std::move(present);
  return true;
}

bool Toolchain::IsLoadedBy(const worker::Hello& hello) const {
  return hello.recipe() == worker::kRecipe && hello.landlock() == landlock_ &&
         hello.seccomp() == seccomp_ &&
         std::ranges::equal(hello.files(), files_, {}, &worker::LoadedFile::stamp,
                            &worker::LoadedFile::stamp);
}

}  // namespace kcd
