#include "daemon/toolchain/toolchain.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "daemon/toolchain/fingerprint.h"
#include "daemon/worker/protocol.h"

namespace kcd {
namespace {

using Files = std::vector<worker::LoadedFile>;

Files CompilerFiles(const worker::Hello& hello) {
  return {hello.files().begin(), hello.files().end()};
}

Files AssemblerFiles(const worker::Hello& hello) {
  return hello.has_assembler() ? Files{hello.assembler()} : Files{};
}

bool HaveSameStamps(const Files& one, const Files& other) {
  return std::ranges::equal(one, other, {}, &worker::LoadedFile::stamp, &worker::LoadedFile::stamp);
}

// If so, it brings their stamps up to date.
bool StillHave(Files& files, const std::string& fingerprint) {
  Files present = files;
  for (worker::LoadedFile& file : present) file.set_stamp(worker::FileStamp(file.path()));
  if (HaveSameStamps(present, files)) return true;
  // A new hard link, as some package managers make, touches a file and changes nothing.
  if (Fingerprint(present).value_or("") != fingerprint) return false;
  files = std::move(present);
  return true;
}

std::string CudaVersion(uint32_t driver_version) {
  return fmt::format("{}.{}", driver_version / 1000, driver_version % 1000 / 10);
}

}  // namespace

absl::StatusOr<Toolchain> Toolchain::Identify(const worker::Hello& hello, Store& memo) {
  if (hello.recipe() != worker::kRecipe) {
    return FailedPrecondition("kcd-worker is of another version than kcd; install kcd again");
  }
  Toolchain toolchain;
  toolchain.landlock_ = hello.landlock();
  toolchain.seccomp_ = hello.seccomp();
  toolchain.files_ = CompilerFiles(hello);
  toolchain.assembler_files_ = AssemblerFiles(hello);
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
  if (hello.has_assembler()) {
    toolchain.assembler_.set_name("nvjitlink");
    toolchain.assembler_.set_version(hello.assembler_version());
    KCD_ASSIGN_OR_RETURN(*toolchain.assembler_.mutable_fingerprint(),
                         RememberedFingerprint(toolchain.assembler_files_, memo));
  }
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
  if (inputs.generated()) key.AddField("generated");
  if (inputs.has_assembly()) {
    const v1::Assembly& assembly = inputs.assembly();
    key.AddField(fmt::format("assembly {}", assembly.parts_size()));
    key.AddField(assembly.ptx()).AddField(assembly.assembler());
    for (const v1::SourceFile& part : assembly.parts()) key.AddField(part.text());
  }
  for (const std::string& expression : inputs.name_expressions()) key.AddField(expression);
  return key.Finish();
}

bool Toolchain::IsStillInstalled() {
  return StillHave(files_, compiler_.fingerprint()) &&
         StillHave(assembler_files_, assembler_.fingerprint());
}

bool Toolchain::IsLoadedBy(const worker::Hello& hello) const {
  return hello.recipe() == worker::kRecipe && hello.landlock() == landlock_ &&
         hello.seccomp() == seccomp_ && HaveSameStamps(CompilerFiles(hello), files_) &&
         HaveSameStamps(AssemblerFiles(hello), assembler_files_);
}

}  // namespace kcd
