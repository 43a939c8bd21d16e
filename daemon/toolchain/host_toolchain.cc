#include "daemon/toolchain/host_toolchain.h"

#include <gnu/libc-version.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "daemon/toolchain/fingerprint.h"
#include "daemon/worker/host_compiler.h"
#include "daemon/worker/protocol.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// The first with the x86-64 levels and enough of C++20.
constexpr int kOldestGcc = 11;
constexpr int kOldestClang = 14;

// For a question such as --version. Requests for the host wait meanwhile.
constexpr std::chrono::seconds kAnswerLimit{10};

constexpr std::string_view kCure =
    "the host target needs GCC 11, Clang 14 or a later one, so install one (as with `apt install "
    "g++`), or name it with the daemon's --cxx or KCD_CXX";

// The system's folders come first. What PATH puts before them is often a wrapper such as ccache,
// which cannot work in the sandbox.
fs::path FindProgramIn(const std::string& folders, const std::vector<fs::path>& names) {
  for (const auto folder : absl::StrSplit(folders, ':')) {
    for (const fs::path& name : names) {
      fs::path path = fs::path(std::string(folder)) / name;
      if (path.is_absolute() && access(path.c_str(), X_OK) == 0) return path;
    }
  }
  return "/usr/bin" / names[0];
}

absl::StatusOr<std::string> Ask(const fs::path& compiler, const std::string& option) {
  KCD_ASSIGN_OR_RETURN(const auto run, worker::RunCompiler(compiler, {option}, "/", kAnswerLimit));
  if (!run.succeeded) return FailedPrecondition("{} {} fails", compiler.string(), option);
  return std::string(absl::StripAsciiWhitespace(run.output));
}

}  // namespace

fs::path FindHostCompiler(const fs::path& given) {
  std::error_code as_given;
  if (given.has_parent_path()) return fs::absolute(given, as_given);
  const char* path = std::getenv("PATH");
  const std::string folders = fmt::format("/usr/bin:{}", path ? path : "");
  if (!given.empty()) return FindProgramIn(folders, {given});
  return FindProgramIn(folders, {"c++", "g++", "clang++"});
}

void AddOwnOptions(const v1::Compiler& compiler, v1::ModuleInputs& inputs) {
  if (compiler.name() != "gcc") return;
  // The first two turn a chain of selects into branches, which the vectoriser then gives up on. The
  // third turns a short copy into a string instruction, which is slow to start. The last would cost
  // another copy of each loop.
  for (const char* option :
       {"-fno-tree-pre", "-fno-thread-jumps", "-fno-tree-loop-distribute-patterns",
        "--param=vect-epilogues-nomask=0"}) {
    inputs.add_options(option);
  }
  // Without this, GCC 12 can give wrong numbers. It works out the address of a masked load or store
  // again from the parts that this pass chose, though a loop may have changed one since.
  inputs.add_options("-fno-ivopts");
}

absl::StatusOr<v1::Compiler> HostToolchain::Identify(const Target& target) {
  const std::scoped_lock lock(mutex_);
  const auto changed = [](const worker::LoadedFile& file) {
    return worker::FileStamp(file.path()) != file.stamp();
  };
  if (files_.empty() || std::ranges::any_of(files_, changed)) {
    files_.clear();
    if (const absl::Status status = Examine(); !status.ok()) {
      return FailedPrecondition("{}; {}", Message(status), kCure);
    }
  }
  if (!machine_.starts_with(target.cpu == Cpu::kAarch64 ? "aarch64" : "x86_64")) {
    return FailedPrecondition(
        "the daemon's {} compiles for {}, not for {}; use a daemon on a machine of your kind",
        path_.string(), Printable(machine_), target.Name());
  }
  return compiler_;
}

std::optional<v1::Compiler> HostToolchain::Known() const {
  const std::scoped_lock lock(known_mutex_);
  return known_;
}

absl::Status HostToolchain::Examine() {
  std::vector<worker::LoadedFile> files;
  const auto add = [&](const fs::path& path) {
    worker::LoadedFile file;
    file.set_path(path);
    file.set_stamp(worker::FileStamp(path));
    if (!file.stamp().empty()) files.push_back(std::move(file));
  };
  add(path_);
  KCD_ASSIGN_OR_RETURN(const std::string banner, Ask(path_, "--version"));
  KCD_ASSIGN_OR_RETURN(machine_, Ask(path_, "-dumpmachine"));
  const bool clang = banner.find("clang") != std::string::npos;
  KCD_ASSIGN_OR_RETURN(const std::string version,
                       Ask(path_, clang ? "-dumpversion" : "-dumpfullversion"));
  if (std::strtol(version.c_str(), nullptr, 10) < (clang ? kOldestClang : kOldestGcc)) {
    return FailedPrecondition("{} is version {}", path_.string(), Quoted(version));
  }
  for (const std::string part : {"cc1plus", "as", "ld"}) {
    KCD_ASSIGN_OR_RETURN(const fs::path program, Ask(path_, "-print-prog-name=" + part));
    add(FindProgramIn(path_.parent_path().string() + ":/usr/bin", {program}));
  }
  KCD_ASSIGN_OR_RETURN(const std::string contents, RememberedFingerprint(files, memo_));

  compiler_.set_name(clang ? "clang" : "gcc");
  compiler_.set_version(Printable(version));
  // Clang's work is done by libraries, for which its version has to stand. A kernel is linked
  // against this machine's glibc.
  compiler_.set_fingerprint(
      Hex(Sha256().AddField(contents).AddField(version).AddField(gnu_get_libc_version()).Finish()));
  files_ = std::move(files);
  const std::scoped_lock lock(known_mutex_);
  known_ = compiler_;
  return absl::OkStatus();
}

}  // namespace kcd
