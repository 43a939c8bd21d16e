#include "client/cpp/runtime/host_program.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <cwchar>

#include "base/file.h"
#include "base/text.h"
#include "client/cpp/runtime/host_threads.h"

namespace kcd::client {
namespace {

// The loader takes a path that it has seen for the library that it has loaded, and descriptors'
// numbers are used again. So each path spells a new number, in steps that lead nowhere.
std::string UnusedPathOf(int fd) {
  static std::atomic<uint64_t> count = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++count; bits != 0; bits /= 2) path += bits % 2 == 0 ? "/" : "./";
  return path + std::to_string(fd);
}

// From memory, so that no folder has to be writable, private and allowed to hold programs.
absl::StatusOr<std::shared_ptr<void>> LoadModule(const std::string& image) {
  const UniqueFd file(memfd_create("kcd-kernel", MFD_CLOEXEC));
  if (!file) return ErrnoStatus(errno, "cannot load the kernel");
  KCD_RETURN_IF_ERROR(WriteAll(file.get(), image));
  void* library = dlopen(UnusedPathOf(file.get()).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return FailedPrecondition(
        "cannot load the kernel ({}); compile it with a daemon whose glibc is no newer than this "
        "process's",
        Printable(dlerror()));
  }
  return std::shared_ptr<void>(library, dlclose);
}

// The first touch of each page costs more than most kernels' work on it, so a large one asks for
// huge pages.
void* AllocateWorkspace(uint64_t bytes) {
  constexpr uint64_t kHugePage = 2 << 20;
  const uint64_t unit = bytes < 2 * kHugePage ? kWorkspaceAlignment : kHugePage;
  void* memory = std::aligned_alloc(unit, (bytes + unit - 1) / unit * unit);
  if (memory != nullptr && unit == kHugePage) madvise(memory, bytes / unit * unit, MADV_HUGEPAGE);
  return memory;
}

// The C library's fill is vectorised, and a loop here would not be.
void Fill(std::span<wchar_t> words, uint32_t pattern) {
  constexpr size_t kWordsOfBlock = 1 << 16;
  ForEachInParallel((words.size() + kWordsOfBlock - 1) / kWordsOfBlock, [&](uint32_t block) {
    const std::span rest = words.subspan(block * kWordsOfBlock);
    std::wmemset(rest.data(), std::bit_cast<wchar_t>(pattern),
                 std::min(rest.size(), kWordsOfBlock));
  });
}

}  // namespace

const Device& HostDevice() {
  static const auto* const device =
      new Device{.ordinal = kCurrentDevice, .name = "the CPU", .sm_count = 1};
  return *device;
}

absl::StatusOr<std::unique_ptr<const HostProgram>> HostProgram::Load(const v1::Artifact& artifact) {
  auto program = std::make_unique<HostProgram>();
  for (const v1::Module& module : artifact.modules()) {
    KCD_ASSIGN_OR_RETURN(program->modules_.emplace_back(), LoadModule(module.image()));
  }
  for (const v1::Step& step : artifact.plan().steps()) {
    Function& function = program->functions_.emplace_back();
    if (!step.has_launch()) continue;
    const v1::Launch& launch = step.launch();
    function = reinterpret_cast<Function>(
        dlsym(program->modules_[launch.module()].get(), launch.symbol().c_str()));
    if (function == nullptr || launch.grid_size() != 1) {
      return DataLoss("the artifact's launch of {} is malformed; compile it again",
                      launch.symbol());
    }
  }
  return program;
}

absl::Status HostProgram::Run(const BoundPlan& bound, std::span<const Word> words,
                              uint64_t workspace) const {
  std::unique_ptr<void, void (*)(void*)> heap(nullptr, std::free);
  if (workspace == 0 && bound.workspace_bytes > 0) {
    heap.reset(AllocateWorkspace(bound.workspace_bytes));
    if (!heap) return absl::ResourceExhaustedError("there is no memory for the workspace");
    workspace = std::bit_cast<uint64_t>(heap.get());
  }
  uint32_t fault = 0;
  const Bases bases{words, workspace, std::bit_cast<uint64_t>(&fault)};
  std::string parameters = bound.parameters;
  PatchParameters(bound, bases, parameters.data());

  std::vector<const void*> pointers;
  for (const auto& step : bound.steps) {
    if (const auto* fill = std::get_if<BoundFill>(&step)) {
      Fill({std::bit_cast<wchar_t*>(bases.Resolve(fill->place)), fill->words}, fill->pattern);
      continue;
    }
    const auto& launch = std::get<BoundLaunch>(step);
    pointers.clear();
    for (const size_t start : launch.parameters) pointers.push_back(&parameters[start]);
    const Function function = functions_[launch.step];
    ForEachInParallel(launch.grid[0], [&](uint32_t block) { function(pointers.data(), block); });
  }
  if (fault == 0) return absl::OkStatus();
  const auto& faults = bound.plan->faults();
  return absl::OutOfRangeError(std::cmp_less_equal(fault, faults.size())
                                   ? Printable(faults[static_cast<int>(fault) - 1])
                                   : "an unknown fault");
}

}  // namespace kcd::client
