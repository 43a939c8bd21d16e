#include "client/cli/support/trial.h"

#include <algorithm>

#include "base/file.h"
#include "base/text.h"
#include "client/cli/support/assignments.h"
#include "client/cli/support/npy.h"
#include "client/cli/support/output.h"
#include "client/cpp/client.h"
#include "proto/support/artifact_file.h"
#include "proto/support/request_file.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

using client::Layout;

absl::StatusOr<std::unique_ptr<client::TunedKernel>> OpenKernel(const RunOptions& options,
                                                                const client::Client& layers,
                                                                const client::Hooks& hooks,
                                                                std::string bytes) {
  if (!LooksLikeArtifact(bytes) && !options.file.ends_with(".kcd")) {
    KCD_ASSIGN_OR_RETURN(v1::CompileKernelRequest request, ParseRequest(bytes, options.file));
    if (!options.target.empty()) request.set_target(options.target);
    return layers.Compile(std::move(request), hooks);
  }
  KCD_ASSIGN_OR_RETURN(auto kernel, layers.Load(std::move(bytes)));
  const std::string& target = kernel->kernel().artifact().target();
  if (!options.target.empty() && ParseTarget(options.target) != ParseTarget(target)) {
    return InvalidArgument("the artifact is for {}; leave out --target, or give the request",
                           target);
  }
  return kernel;
}

// A run's operands, before any is on the device.
class Inputs {
 public:
  explicit Inputs(const v1::Artifact& artifact) : artifact_(artifact) {}

  absl::Status Read(const RunOptions& options) {
    const v1::LaunchPlan& plan = artifact_.plan();
    std::vector<std::string> read, written, scalars;
    for (const v1::TensorOperand& tensor : plan.tensors()) {
      if (!client::IsAllocatable(tensor)) read.push_back(tensor.name());
      if (client::IsWritten(tensor)) written.push_back(tensor.name());
    }
    for (const v1::ScalarOperand& scalar : plan.scalars()) scalars.push_back(scalar.name());
    KCD_ASSIGN_OR_RETURN(const Assignments files, ParseAssignments("--in", options.inputs, read));
    KCD_ASSIGN_OR_RETURN(output_files_, ParseAssignments("--out", options.outputs, written));
    KCD_ASSIGN_OR_RETURN(const Assignments numbers,
                         ParseAssignments("--scalar", options.scalars, scalars));
    for (const v1::TensorOperand& tensor : plan.tensors()) {
      if (!client::IsAllocatable(tensor)) KCD_RETURN_IF_ERROR(AddTensor(tensor, files));
    }
    for (const v1::ScalarOperand& scalar : plan.scalars()) {
      KCD_RETURN_IF_ERROR(AddScalar(scalar, numbers));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<client::Operands> Upload(DeviceMemory& memory) {
    std::vector<client::TensorArgument> arguments;
    for (Tensor& tensor : tensors_) {
      const uint64_t extent = *client::ExtentBytes(tensor.layout);
      KCD_ASSIGN_OR_RETURN(const uint64_t address, memory.Allocate(extent, tensor.misalignment));
      if (!tensor.memory) {
        made_up_ = true;
        tensor.memory = RandomElements(*ParseDType(tensor.operand->dtype()),
                                       extent / tensor.layout.element_bytes, random_);
      }
      KCD_RETURN_IF_ERROR(memory.Write(address, *std::exchange(tensor.memory, std::nullopt)));
      arguments.push_back({tensor.operand->name(), tensor.operand->dtype(), address,
                           tensor.layout.sizes, tensor.layout.strides});
    }
    return client::MatchOperands(artifact_.plan(), arguments, scalars_);
  }

  const Assignments& output_files() const { return output_files_; }
  // Whether Upload filled any tensor at random.
  bool made_up() const { return made_up_; }

 private:
  struct Tensor {
    const v1::TensorOperand* operand;
    Layout layout;
    uint64_t misalignment = 0;
    // Random if there is none.
    std::optional<std::string> memory;
  };

  // The tensor lies in memory as the request's example does, if it has the example's shape.
  absl::Status AddTensor(const v1::TensorOperand& operand, const Assignments& files) {
    const DType dtype = *ParseDType(operand.dtype());
    const auto& examples = artifact_.provenance().request().tensors();
    const auto example = std::ranges::find(examples, operand.name(), &v1::Tensor::name);
    const auto file = files.find(operand.name());
    Tensor tensor{&operand, {SizeOf(dtype)}};
    Layout& layout = tensor.layout;
    if (example != examples.end()) {
      layout.sizes.assign(example->shape().begin(), example->shape().end());
      layout.strides.assign(example->strides().begin(), example->strides().end());
      if (layout.strides.empty()) layout.strides = client::ContiguousStrides(layout.sizes);
      tensor.misalignment = example->alignment() % 16;
      KCD_RETURN_IF_ERROR(client::CheckLayout(operand.name(), layout));
    } else if (file == files.end()) {
      return InvalidArgument("the request gives `{0}` no shape; pass --in {0}=FILE.npy",
                             operand.name());
    }

    if (file != files.end()) {
      KCD_ASSIGN_OR_RETURN(const Array array, ReadArray(file->second, dtype));
      if (array.sizes != layout.sizes || client::MayOverlapItself(layout)) {
        layout = {SizeOf(dtype), array.sizes, client::ContiguousStrides(array.sizes)};
      }
      tensor.memory = Scatter(array.bytes, layout);
    }
    tensors_.push_back(std::move(tensor));
    return absl::OkStatus();
  }

  absl::Status AddScalar(const v1::ScalarOperand& scalar, const Assignments& numbers) {
    if (const auto given = numbers.find(scalar.name()); given != numbers.end()) {
      KCD_ASSIGN_OR_RETURN(const client::Number number, ParseNumber(scalar.name(), given->second));
      KCD_RETURN_IF_ERROR(client::ScalarWord(scalar, number).status());
      scalars_.push_back({scalar.name(), number});
    } else if (!scalar.has_default_value()) {
      Warn(scalar.name(), "the scalar has no value, so it is 1; set it with --scalar");
      scalars_.push_back({scalar.name(), int64_t{1}});
    }
    return absl::OkStatus();
  }

  const v1::Artifact& artifact_;
  std::vector<Tensor> tensors_;
  std::vector<client::ScalarArgument> scalars_;
  Assignments output_files_;
  bool made_up_ = false;
  // A fixed seed, so that a run repeats.
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

absl::Status Prepare(client::Kernel& kernel, const client::Device& device, Inputs& inputs,
                     const client::Hooks& hooks, client::repro::Recorder& recorder,
                     const std::function<absl::Status(const Trial&)>& use) {
  DeviceMemory memory(device);
  KCD_ASSIGN_OR_RETURN(client::Operands operands, inputs.Upload(memory));
  KCD_ASSIGN_OR_RETURN(const auto binding, kernel.Bind(device.ordinal, operands, hooks));
  const client::BoundPlan& bound = binding->bound();
  for (size_t i = 0; i < bound.tensors.size(); ++i) {
    if (bound.tensors[i].passed) continue;
    KCD_ASSIGN_OR_RETURN(operands.words[i], memory.Allocate(bound.tensors[i].extent_bytes));
  }
  KCD_ASSIGN_OR_RETURN(const uint64_t workspace, memory.Allocate(bound.workspace_bytes));
  const auto launch_watched = [&]() -> absl::Status {
    recorder.WarnIfUnchecked(*binding, hooks);
    KCD_RETURN_IF_ERROR(recorder.WatchesLaunches()
                            ? recorder.Launch(binding, operands.words, workspace, nullptr)
                            : binding->Launch(operands.words, workspace, nullptr));
    return client::WaitAndTakeFaults();
  };
  const absl::Status status = use({kernel.artifact(), *binding, memory, operands.words, workspace,
                                   inputs.output_files(), launch_watched});
  if (absl::IsOutOfRange(status) && inputs.made_up()) {
    Warn("the inputs", "some were random, which may cause this fault; give them with --in");
  }
  return status;
}

}  // namespace

absl::Status Trial::Launch(int64_t times) const {
  for (; times > 0; --times) KCD_RETURN_IF_ERROR(binding.Launch(words, workspace, nullptr));
  return client::WaitAndTakeFaults();
}

absl::Status WithTrial(const std::shared_ptr<client::Connection>& connection,
                       const RunOptions& options, std::string_view command,
                       const std::function<absl::Status(const Trial&)>& use) {
  const std::string place = Printable(options.file);
  KCD_ASSIGN_OR_RETURN(std::string bytes, ReadFile(options.file, kMaxArtifactBytes));
  // Its error comes last, so that a wrong file or flag is reported on any machine.
  const auto find_gpu = [&]() -> absl::StatusOr<const client::Device*> {
    auto gpu = client::FindDevice(client::kCurrentDevice);
    if (gpu.ok()) return gpu;
    return FailedPrecondition(
        "`{}` needs a GPU, and {}; --target host runs pointwise kernels and reductions on the CPU, "
        "and `compile` and `inspect` need no GPU",
        command, Message(gpu.status()));
  };
  if (options.target.empty()) {
    const auto request = ParseRequest(bytes, options.file);
    if (request.ok() && request->target().empty()) KCD_RETURN_IF_ERROR(find_gpu().status());
  }
  const client::Hooks hooks{.warn = [&](const std::string& text) { Warn(place, text); }};
  KCD_ASSIGN_OR_RETURN(const auto layers, client::Client::Create(connection));
  const auto opened = OpenKernel(options, layers, hooks, std::move(bytes));
  KCD_RETURN_IF_ERROR(At(place, opened.status()));
  client::Kernel& kernel = (*opened)->kernel();
  Inputs inputs(kernel.artifact());
  KCD_RETURN_IF_ERROR(inputs.Read(options));
  if (kernel.for_host())
    return Prepare(kernel, client::HostDevice(), inputs, hooks, *layers.recorder(), use);
  KCD_ASSIGN_OR_RETURN(const client::Device* gpu, find_gpu());
  const client::ScopedContext scope(*gpu);
  KCD_RETURN_IF_ERROR(scope.status());
  return Prepare(kernel, *gpu, inputs, hooks, *layers.recorder(), use);
}

}  // namespace kcd::cli
