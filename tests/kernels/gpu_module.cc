#include "tests/kernels/gpu_module.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <map>
#include <set>

#include "base/file.h"
#include "kernels/plan/assembly.h"
#include "tests/kernels/ptx/interpreter.h"
#include "tests/support/nvrtc.h"
#include "tests/support/scratch.h"

namespace kcd::test {
namespace {

// A source that comes again is built once in a process.
absl::StatusOr<Entry> EntryOf(const v1::Artifact& artifact, const v1::Launch& launch) {
  const v1::SourceFile& source =
      artifact.modules(static_cast<int>(launch.module())).inputs().source();
  std::set<std::string> symbols;
  for (const v1::Step& step : artifact.plan().steps()) {
    if (step.has_launch() && step.launch().module() == launch.module())
      symbols.insert(step.launch().symbol());
  }
  std::string text = source.text();
  for (const std::string& symbol : symbols) {
    text += fmt::format(R"(
      extern "C" [[gnu::visibility("default")]] void enter_{0}(kcd::test::Machine* m, const void* p) {{
        Enter(kcd::{0}, m, p);
      }})",
                        symbol);
  }
  static auto* const built = new std::map<std::string, void*>;
  void*& library = (*built)[text];
  if (library == nullptr) {
    KCD_ASSIGN_OR_RETURN(library, CompileForHost(text));
  }
  return reinterpret_cast<Entry>(dlsym(library, ("enter_" + launch.symbol()).c_str()));
}

absl::StatusOr<std::string> PtxOf(const v1::ModuleInputs& inputs, const std::string& target) {
  static auto* const compiled = new std::map<std::string, std::string>;
  std::vector<std::string> parts;
  for (const v1::SourceFile& part : inputs.assembly().parts()) {
    std::string& ptx = (*compiled)[target + part.text()];
    if (ptx.empty()) {
      KCD_ASSIGN_OR_RETURN(Compiled routine, CompileWithNvrtc(InputsOfPart(inputs, part), target));
      ptx = std::move(routine.image);
    }
    parts.push_back(ptx);
  }
  return JoinPtx(inputs.assembly().ptx(), parts);
}

}  // namespace

absl::StatusOr<void*> CompileForHost(const std::string& source) {
  const ScratchFolder folder;
  const std::string input = folder / "kernel.cc";
  const std::string output = folder / "kernel.so";
  KCD_RETURN_IF_ERROR(WriteFileAtomically(input, source));
  const auto argv = std::to_array<const char*>(
      {KCD_CXX_COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", "-ffp-contract=off",
       "-fno-strict-aliasing", "-fvisibility=hidden", "-fno-extern-tls-init",
       "-fsanitize=alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero",
       "-fsanitize-undefined-trap-on-error", "-I", KCD_SOURCE_DIR, "-include",
       "tests/kernels/host_shim.h", input.c_str(), "-o", output.c_str(), nullptr});
  pid_t pid = 0;
  int status = 0;
  if (posix_spawn(&pid, argv[0], nullptr, nullptr, const_cast<char**>(argv.data()), environ) != 0 ||
      waitpid(pid, &status, 0) != pid || status != 0) {
    return FailedPrecondition("the host's compiler refused:\n{}", source);
  }
  void* library = dlopen(output.c_str(), RTLD_NOW);
  if (library == nullptr) return FailedPrecondition("{}", dlerror());
  return library;
}

absl::StatusOr<SimulatedKernel> KernelOf(const v1::Artifact& artifact, const v1::Launch& launch) {
  const v1::ModuleInputs& inputs = artifact.modules(static_cast<int>(launch.module())).inputs();
  SimulatedKernel kernel = {.cooperative =
                                inputs.source().name() != "pointwise.cu" ||
                                inputs.source().text().find("__syncthreads") != std::string::npos};
  if (inputs.has_assembly()) {
    KCD_ASSIGN_OR_RETURN(const std::string text, PtxOf(inputs, artifact.target()));
    kernel.run = [program = std::make_shared<const ptx::Program>(text), name = launch.symbol()](
                     Machine& machine, const void* parameter, std::span<char> shared) {
      ptx::RunThread(*program, name, parameter, shared, machine);
    };
  } else {
    KCD_ASSIGN_OR_RETURN(const Entry entry, EntryOf(artifact, launch));
    kernel.run = [entry](Machine& machine, const void* parameter, std::span<char>) {
      entry(&machine, parameter);
    };
  }
  return kernel;
}

}  // namespace kcd::test
