#include "client/cpp/runtime/launcher.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "proto/support/target.h"

namespace kcd::client {
namespace {

constexpr int kFirstSmWithClusters = 90;
// Older drivers cannot capture a programmatic dependent launch in a graph.
constexpr int kFirstDriverThatStartsEarly = 12030;

std::string CudaVersion(int64_t version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

bool UsesFaultWord(const v1::Step& step) {
  for (const v1::Parameter& parameter : step.launch().parameters()) {
    for (const v1::Field& field : parameter.fields()) {
      if (field.address().fault_word()) return true;
    }
  }
  return step.fill().address().fault_word();
}

absl::StatusOr<cuda::Handle> PrepareFunction(const Device& device, cuda::Handle module,
                                             const v1::Launch& launch) {
  const cuda::Driver& driver = *device.driver;
  const std::string action = fmt::format("prepare the kernel {}", launch.symbol());
  cuda::Handle function = nullptr;
  KCD_RETURN_IF_ERROR(
      driver.Check(driver.get_function(&function, module, launch.symbol().c_str()), action));

  // Allowing all of the shared memory reserves none, and saves setting it for each launch.
  int static_bytes = 0;
  KCD_RETURN_IF_ERROR(driver.Check(
      driver.get_function_attribute(&static_bytes, cuda::kFunctionStaticSharedBytes, function),
      action));
  KCD_RETURN_IF_ERROR(
      driver.Check(driver.set_function_attribute(function, cuda::kFunctionMaxDynamicSharedBytes,
                                                 device.max_shared_bytes - static_bytes),
                   action));
  if (!launch.cluster().empty() && device.sm >= kFirstSmWithClusters) {
    KCD_RETURN_IF_ERROR(driver.Check(
        driver.set_function_attribute(function, cuda::kFunctionAllowLargeClusters, 1), action));
  }

  // The driver copies as many bytes as the kernel declares, whatever the plan provides.
  for (int i = 0; driver.get_parameter_info && i < launch.parameters_size(); ++i) {
    size_t offset = 0;
    size_t bytes = 0;
    KCD_RETURN_IF_ERROR(
        driver.Check(driver.get_parameter_info(function, i, &offset, &bytes), action));
    if (bytes != launch.parameters(i).bytes()) {
      return DataLoss("parameter {} of the kernel {} has {} bytes, but its plan gives {}", i,
                      launch.symbol(), bytes, launch.parameters(i).bytes());
    }
  }
  return function;
}

// The driver numbers both swizzles and L2 promotions 0 for none, and then by doubling.
int Doublings(uint32_t bytes, uint32_t least) {
  return static_cast<int>(std::bit_width(bytes / least));
}

absl::Status EncodeTensorMap(const cuda::Driver& driver, const BoundPlan::TensorMapPatch& patch,
                             uint64_t address, char* parameters) {
  static constexpr std::array<uint32_t, 5> kUnitStrides = {1, 1, 1, 1, 1};
  const v1::TensorMap& recipe = *patch.recipe;
  const int rank = recipe.sizes_size();
  cuda::TensorMap map{};
  const cuda::Result result = driver.encode_tensor_map(
      &map, cuda::kUnsignedTypes[std::countr_zero(recipe.element_bytes())], rank,
      std::bit_cast<void*>(address), patch.sizes.data(), patch.strides.data(), recipe.box().data(),
      kUnitStrides.data(), /*interleave=*/0, Doublings(recipe.swizzle_bytes(), 32),
      Doublings(recipe.l2_promotion_bytes(), 64), /*out_of_bounds_fill=*/0);
  if (result != 0) {
    return driver.Failure(
        result,
        fmt::format(
            "make a tensor map at {:#x} with sizes {} and byte strides {}", address,
            FormatSizes(std::vector<int64_t>(&patch.sizes[0], &patch.sizes[0] + rank)),
            FormatSizes(std::vector<int64_t>(&patch.strides[0], &patch.strides[0] + rank - 1))));
  }
  std::memcpy(parameters + patch.at, &map, sizeof map);
  return absl::OkStatus();
}

cuda::Result Enqueue(const Device& device, const BoundLaunch& launch, cuda::Handle function,
                     char* parameters, cuda::Handle stream) {
  std::array<cuda::LaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (const std::optional<Dims>& cluster = launch.cluster) {
    attributes[count++] = {cuda::kLaunchCluster, {(*cluster)[0], (*cluster)[1], (*cluster)[2]}};
  }
  if (launch.start_early && device.sm >= kFirstSmWithClusters &&
      device.driver->version >= kFirstDriverThatStartsEarly) {
    attributes[count++] = {cuda::kLaunchStartEarly, {1}};
  }
  const cuda::LaunchConfig config{launch.grid, launch.block,      launch.shared_bytes,
                                  stream,      attributes.data(), count};
  thread_local std::vector<void*> pointers;
  pointers.clear();
  for (const size_t start : launch.parameters) pointers.push_back(parameters + start);
  return device.driver->launch(&config, function, pointers.data(), nullptr);
}

}  // namespace

Launcher::Launcher(v1::Artifact artifact)
    : artifact_(std::move(artifact)), for_host_(ParseTarget(artifact_.target())->IsHost()) {}

absl::Status Launcher::CheckDevice(const Device& device) const {
  if (for_host_) {
    if (ParseTarget(artifact_.target())->RunsOn(ThisCpu())) return absl::OkStatus();
    KCD_ASSIGN_OR_RETURN(const Target own, ParseTarget("host"));
    return FailedPrecondition(
        "the kernel was compiled for {}, but this CPU is {}; compile it here for the target host",
        artifact_.target(), own.Name());
  }
  const Target target = *ParseTarget(artifact_.target());
  // The driver compiles PTX for any later GPU.
  const bool is_ptx = artifact_.modules_size() == 1 && artifact_.modules(0).inputs().ptx();
  if (!target.RunsOn(device.sm) && !(is_ptx && !target.exact && target.sm <= device.sm)) {
    const std::string needed = TargetForDevice(device.sm).Name();
    return FailedPrecondition(
        "the kernel was compiled for {}, but cuda:{} ({}) is {}; compile it for {}, or name no "
        "target",
        artifact_.target(), device.ordinal, device.name, needed, needed);
  }
  // A later GPU runs the same instructions, but may have less shared memory.
  for (const v1::Step& step : artifact_.plan().steps()) {
    if (!step.has_launch()) continue;
    const v1::Value& bytes =
        artifact_.plan().values(static_cast<int>(step.launch().shared_bytes()));
    if (bytes.op() != v1::Value::OP_CONSTANT || bytes.constant() <= device.max_shared_bytes)
      continue;
    return FailedPrecondition(
        "the kernel was compiled for {} with {} bytes of shared memory, but cuda:{} ({}) allows "
        "{}; "
        "compile it for {}, or name no target",
        artifact_.target(), bytes.constant(), device.ordinal, device.name, device.max_shared_bytes,
        TargetForDevice(device.sm).Name());
  }
  const v1::Compiler& compiler = artifact_.provenance().compiler();
  if (std::cmp_less(device.driver->version, compiler.min_driver_version())) {
    return FailedPrecondition(
        "the kernel needs a driver for CUDA {}, but this one is for CUDA {}; upgrade the driver, "
        "or "
        "set KCD_NVRTC to an older NVRTC and compile it again",
        CudaVersion(compiler.min_driver_version()), CudaVersion(device.driver->version));
  }
  return absl::OkStatus();
}

absl::StatusOr<const Launcher::Loaded*> Launcher::LoadInto(Context& context) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = loaded_.find(&context); found != loaded_.end()) return &found->second;

  const Device& device = context.device();
  KCD_RETURN_IF_ERROR(CheckDevice(device));
  const OutsideCapture outside(*device.driver);
  const v1::LaunchPlan& plan = artifact_.plan();
  Loaded loaded;
  for (const v1::Step& step : plan.steps()) {
    cuda::Handle& function = loaded.functions.emplace_back();
    if (!step.has_launch()) continue;
    const v1::Module& source = artifact_.modules(static_cast<int>(step.launch().module()));
    KCD_ASSIGN_OR_RETURN(cuda::Handle module, context.LoadModule(source.image()));
    KCD_ASSIGN_OR_RETURN(function, PrepareFunction(device, module, step.launch()));
  }
  if (std::ranges::any_of(plan.steps(), UsesFaultWord)) {
    KCD_ASSIGN_OR_RETURN(loaded.fault_word,
                         context.FaultWord({plan.faults().begin(), plan.faults().end()}));
  }
  return &(loaded_[&context] = std::move(loaded));
}

absl::StatusOr<const HostProgram*> Launcher::LoadOnHost() const {
  const std::scoped_lock lock(mutex_);
  if (!host_program_) {
    KCD_RETURN_IF_ERROR(CheckDevice(HostDevice()));
    KCD_ASSIGN_OR_RETURN(host_program_, HostProgram::Load(artifact_));
  }
  return host_program_.get();
}

absl::Status Launcher::Load(const Device& device) const {
  if (for_host_) return LoadOnHost().status();
  const ScopedContext scope(device);
  KCD_RETURN_IF_ERROR(scope.status());
  return LoadInto(scope.context()).status();
}

absl::Status Launcher::CheckClusters(const Device& device, const BoundPlan& bound) const {
  if (device.sm < kFirstSmWithClusters) return absl::OkStatus();
  for (const auto& step : bound.steps) {
    const auto* launch = std::get_if<BoundLaunch>(&step);
    if (!launch || !launch->cluster) continue;
    const ScopedContext scope(device);
    KCD_RETURN_IF_ERROR(scope.status());
    KCD_ASSIGN_OR_RETURN(const Loaded* loaded, LoadInto(scope.context()));
    const OutsideCapture outside(*device.driver);
    const cuda::LaunchConfig config{launch->grid, launch->block, launch->shared_bytes,
                                    nullptr,      nullptr,       0};
    int largest = 0;
    // If the driver cannot say, the launch is left to succeed or to fail.
    if (device.driver->get_largest_cluster(&largest, loaded->functions[launch->step], &config) != 0)
      continue;
    const auto [x, y, z] = *launch->cluster;
    if (const int64_t blocks = int64_t{x} * y * z; blocks > largest) {
      return absl::AbortedError(
          fmt::format("the kernel has clusters of {} blocks, but cuda:{} ({}) can run at most {}",
                      blocks, device.ordinal, device.name, largest));
    }
  }
  return absl::OkStatus();
}

absl::Status Launcher::Launch(const Device& device, const BoundPlan& bound,
                              std::span<const Word> words, uint64_t workspace,
                              cuda::Handle stream) const {
  KCD_RETURN_IF_ERROR(CheckWords(bound, words));
  if (workspace % kWorkspaceAlignment != 0) {
    return InvalidArgument("the workspace must start at a multiple of {} bytes",
                           kWorkspaceAlignment);
  }
  if (for_host_) {
    KCD_ASSIGN_OR_RETURN(const HostProgram* program, LoadOnHost());
    return program->Run(bound, words, workspace);
  }
  const cuda::Driver& driver = *device.driver;
  const ScopedContext scope(device);
  KCD_RETURN_IF_ERROR(scope.status());
  KCD_ASSIGN_OR_RETURN(const Loaded* loaded, LoadInto(scope.context()));
  KCD_RETURN_IF_ERROR(scope.context().TakeFaults());

  cuda::Address pooled = 0;
  if (workspace == 0 && bound.workspace_bytes > 0) {
    KCD_RETURN_IF_ERROR(driver.Check(
        driver.allocate_on_stream(&pooled, bound.workspace_bytes, stream), "allocate a workspace"));
    workspace = pooled;
  }
  const absl::Cleanup release = [&] {
    if (pooled != 0) driver.free_on_stream(pooled, stream);
  };

  // All parameters are made first, so that a bad one leaves the stream as it was.
  const Bases bases{words, workspace, loaded->fault_word};
  thread_local std::string parameters;
  parameters = bound.parameters;
  PatchParameters(bound, bases, parameters.data());
  for (const BoundPlan::TensorMapPatch& patch : bound.tensor_maps) {
    KCD_RETURN_IF_ERROR(
        EncodeTensorMap(driver, patch, bases.Resolve(patch.place), parameters.data()));
  }

  for (const auto& step : bound.steps) {
    if (const auto* fill = std::get_if<BoundFill>(&step)) {
      KCD_RETURN_IF_ERROR(
          driver.Check(driver.fill(bases.Resolve(fill->place), fill->pattern, fill->words, stream),
                       "fill device memory"));
      continue;
    }
    const auto& launch = std::get<BoundLaunch>(step);
    if (const cuda::Result result =
            Enqueue(device, launch, loaded->functions[launch.step], parameters.data(), stream)) {
      return driver.Failure(result, "launch " + bound.plan->steps(launch.step).launch().symbol());
    }
  }
  return absl::OkStatus();
}

}  // namespace kcd::client
