#include "client/cli/repro/launch.h"

#include <google/protobuf/util/message_differencer.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "client/cli/support/device_memory.h"
#include "client/cli/support/elements.h"
#include "client/cpp/runtime/host_threads.h"
#include "client/cpp/runtime/launcher.h"
#include "client/cpp/runtime/plan_check.h"
#include "kernels/expr/interpreter.h"
#include "kernels/tools/tools.h"

namespace kcd::cli {
namespace {

using client::repro::InputName;
using client::repro::MakeFailure;
using client::repro::ResultName;

// For the inputs that are made up, and again for the outputs and the workspace.
constexpr int64_t kMostBytes = int64_t{4} << 30;

absl::StatusOr<v1::Artifact> AttachedArtifact(const Repro& repro) {
  const std::string* bytes = repro.Find(client::repro::kArtifact);
  if (!bytes) return DataLoss("the repro has no artifact");
  return client::DecodeAndCheck(*bytes);
}

// A tensor's word is how far past a multiple of 256 it is to lie.
absl::StatusOr<client::Operands> OperandsOf(const v1::LaunchPlan& plan, const v1::Repro& record) {
  std::vector<client::TensorArgument> tensors;
  for (const v1::Tensor& tensor : record.request().tensors()) {
    tensors.push_back({tensor.name(),
                       tensor.dtype(),
                       tensor.alignment() % 16,
                       {tensor.shape().data(), static_cast<size_t>(tensor.shape_size())},
                       {tensor.strides().data(), static_cast<size_t>(tensor.strides_size())}});
  }
  std::vector<client::ScalarArgument> scalars;
  for (const v1::ScalarOperand& scalar : plan.scalars()) {
    const auto& given = record.launch().scalars();
    const auto found = std::ranges::find(given, scalar.name(), &v1::Repro::Launch::Scalar::name);
    if (found != given.end()) {
      scalars.push_back({scalar.name(), found->has_real() ? client::Number(found->real())
                                                          : client::Number(found->integer())});
    } else if (!scalar.has_default_value()) {
      scalars.push_back({scalar.name(), int64_t{1}});
    }
  }
  return client::MatchOperands(plan, tensors, scalars);
}

absl::StatusOr<std::string_view> MemoryOf(const Repro& repro, const std::string& name,
                                          const client::BoundPlan::Tensor& tensor) {
  const std::string* bytes = repro.Find(name);
  if (bytes && bytes->size() == tensor.extent_bytes) return *bytes;
  return DataLoss("the repro's {} does not have its tensor's {} bytes", Quoted(name),
                  tensor.extent_bytes);
}

absl::Status CheckOutputSizes(const client::BoundPlan& bound) {
  auto bytes = static_cast<double>(bound.workspace_bytes);
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    if (!client::IsAllocatable(bound.plan->tensors(i))) continue;
    bytes += static_cast<double>(bound.tensors[i].extent_bytes);
  }
  if (bytes <= kMostBytes) return absl::OkStatus();
  return FailedPrecondition("its outputs and workspace would pass the limit of 4 GiB");
}

absl::Status Place(const Repro& repro, const client::BoundPlan& bound, DeviceMemory& memory,
                   std::vector<client::Word>& words) {
  const auto& tensors = bound.plan->tensors();
  for (int i = 0; i < tensors.size(); ++i) {
    KCD_ASSIGN_OR_RETURN(words[i], memory.Allocate(bound.tensors[i].extent_bytes, words[i]));
    // As a float this is NaN, which shows what the kernel leaves unwritten.
    std::string unwritten;
    if (client::IsAllocatable(tensors[i])) unwritten.assign(bound.tensors[i].extent_bytes, '\xff');
    KCD_ASSIGN_OR_RETURN(const std::string_view bytes,
                         client::IsAllocatable(tensors[i])
                             ? unwritten
                             : MemoryOf(repro, InputName(tensors[i].name()), bound.tensors[i]));
    KCD_RETURN_IF_ERROR(memory.Write(words[i], bytes));
  }
  for (const v1::Repro::Launch::Alias& alias : repro.record.launch().aliases()) {
    const auto index = [&](const std::string& name) {
      return std::ranges::find(tensors, name, &v1::TensorOperand::name) - tensors.begin();
    };
    const int64_t output = index(alias.output()), input = index(alias.input());
    if (std::max(output, input) < tensors.size() &&
        bound.tensors[output].layout == bound.tensors[input].layout) {
      words[output] = words[input];
    }
  }
  return absl::OkStatus();
}

absl::Status RunAndWait(const client::Launcher& launcher, const client::Device& device,
                        const client::BoundPlan& bound, std::span<const client::Word> words) {
  KCD_RETURN_IF_ERROR(launcher.Launch(device, bound, words, /*workspace=*/0, /*stream=*/nullptr));
  if (const client::cuda::Driver* driver = device.driver) {
    KCD_RETURN_IF_ERROR(driver->Check(driver->synchronize_stream(nullptr), "run the kernel"));
  }
  return client::WaitAndTakeFaults();
}

}  // namespace

absl::StatusOr<client::Layout> LayoutOf(const v1::Tensor& tensor) {
  KCD_ASSIGN_OR_RETURN(const DType dtype, ParseDType(tensor.dtype()));
  client::Layout layout{SizeOf(dtype),
                        {tensor.shape().begin(), tensor.shape().end()},
                        {tensor.strides().begin(), tensor.strides().end()}};
  if (layout.strides.empty()) layout.strides = client::ContiguousStrides(layout.sizes);
  KCD_RETURN_IF_ERROR(client::CheckLayout(tensor.name(), layout));
  return layout;
}

const v1::Tensor* FindTensor(const v1::CompileKernelRequest& request, const std::string& name) {
  const auto found = std::ranges::find(request.tensors(), name, &v1::Tensor::name);
  return found == request.tensors().end() ? nullptr : &*found;
}

bool Serves(const v1::Artifact& artifact, const Repro& repro) {
  const auto code = [](v1::CompileKernelRequest request) {
    request.clear_tensors();
    request.clear_call();
    return request;
  };
  const auto operands = OperandsOf(artifact.plan(), repro.record);
  return google::protobuf::util::MessageDifferencer::Equals(code(artifact.provenance().request()),
                                                            code(repro.record.request())) &&
         operands.ok() && client::Bind(artifact.plan(), *operands, 1).ok();
}

absl::Status MakeUpInputs(const v1::LaunchPlan& plan, Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  int64_t total = 0;
  for (const v1::TensorOperand& operand : plan.tensors()) {
    const std::string& name = operand.name();
    if (client::IsAllocatable(operand)) continue;
    const v1::Tensor* tensor = FindTensor(request, name);
    const std::string* kept = repro.Find(InputName(name));
    if (!tensor || (!kept && !tools::ToolsFor(request).MayBeRandom(request, name))) {
      return FailedPrecondition("there are no values for `{}`, and random ones would not do", name);
    }
    KCD_ASSIGN_OR_RETURN(const client::Layout layout, LayoutOf(*tensor));
    const int64_t extent = *client::ExtentBytes(layout);
    if (kept && std::ssize(*kept) == extent) continue;
    if (extent > kMostBytes - total) {
      return FailedPrecondition("its random inputs would pass the limit of 4 GiB");
    }
    total += extent;
    std::seed_seq seed(name.begin(), name.end());
    std::mt19937_64 random(seed);
    repro.Attach(InputName(name), RandomElements(*ParseDType(operand.dtype()),
                                                 extent / layout.element_bytes, random));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Failure>> LaunchHere(Repro& repro) {
  KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, AttachedArtifact(repro));
  const client::Launcher launcher(std::move(artifact));
  const v1::LaunchPlan& plan = launcher.artifact().plan();
  KCD_ASSIGN_OR_RETURN(const client::Device* device,
                       launcher.for_host() ? &client::HostDevice() : client::FindDevice(0));
  KCD_RETURN_IF_ERROR(launcher.CheckDevice(*device));
  std::optional<client::ScopedContext> scope;
  if (device->driver) KCD_RETURN_IF_ERROR(scope.emplace(*device).status());

  KCD_ASSIGN_OR_RETURN(client::Operands operands, OperandsOf(plan, repro.record));
  KCD_ASSIGN_OR_RETURN(const client::BoundPlan bound,
                       client::Bind(plan, operands, device->sm_count));
  KCD_RETURN_IF_ERROR(CheckOutputSizes(bound));
  DeviceMemory memory(*device);
  KCD_RETURN_IF_ERROR(Place(repro, bound, memory, operands.words));
  alarm(kLaunchLimit);
  const absl::Status ran = RunAndWait(launcher, *device, bound, operands.words);
  alarm(0);
  if (!ran.ok()) return MakeFailure(Failure::KIND_LAUNCH, Message(ran));

  for (int i = 0; i < plan.tensors_size(); ++i) {
    const v1::TensorOperand& operand = plan.tensors(i);
    if (!client::IsWritten(operand)) continue;
    KCD_ASSIGN_OR_RETURN(std::string bytes,
                         memory.Read(operands.words[i], bound.tensors[i].extent_bytes));
    repro.Attach(ResultName(operand.name()), std::move(bytes));
    if (bound.tensors[i].passed) continue;
    const client::Layout& layout = bound.tensors[i].layout;
    v1::Tensor& tensor = *repro.record.mutable_request()->add_tensors();
    tensor.set_name(operand.name());
    tensor.set_dtype(operand.dtype());
    tensor.mutable_shape()->Assign(layout.sizes.begin(), layout.sizes.end());
    tensor.mutable_strides()->Assign(layout.strides.begin(), layout.strides.end());
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Failure>> CheckAttachedResults(const Repro& repro) {
  KCD_ASSIGN_OR_RETURN(const v1::Artifact artifact, AttachedArtifact(repro));
  const v1::LaunchPlan& plan = artifact.plan();
  KCD_ASSIGN_OR_RETURN(const client::Operands operands, OperandsOf(plan, repro.record));
  // No tensor's layout depends on the GPU's size.
  KCD_ASSIGN_OR_RETURN(const client::BoundPlan bound, client::Bind(plan, operands, 1));
  reference::Evidence evidence{.request = repro.record.request(),
                               .ignore_non_float = repro.record.launch().ignore_non_float(),
                               .check_all = repro.record.launch().check_all(),
                               .in_parallel = client::ForEachInParallel};
  for (int i = 0; i < plan.tensors_size(); ++i) {
    const v1::TensorOperand& operand = plan.tensors(i);
    const client::Layout& layout = bound.tensors[i].layout;
    reference::View view{*ParseDType(operand.dtype()), layout.sizes, layout.strides};
    if (!client::IsAllocatable(operand)) {
      KCD_ASSIGN_OR_RETURN(view.memory,
                           MemoryOf(repro, InputName(operand.name()), bound.tensors[i]));
      evidence.inputs[operand.name()] = view;
    }
    if (client::IsWritten(operand)) {
      KCD_ASSIGN_OR_RETURN(view.memory,
                           MemoryOf(repro, ResultName(operand.name()), bound.tensors[i]));
      evidence.results[operand.name()] = view;
    }
  }
  for (int i = 0; i < plan.scalars_size(); ++i) {
    const client::Word word = operands.words[plan.tensors_size() + i];
    const DType dtype = *ParseDType(plan.scalars(i).dtype());
    evidence.scalars[plan.scalars(i).name()] =
        IsFloat(dtype) ? expr::Convert({.f = std::bit_cast<double>(word)}, DType::kFloat64, dtype)
                       : expr::Number{.i = static_cast<int64_t>(word)};
  }
  reference::Tally tally(evidence);
  KCD_RETURN_IF_ERROR(tools::ToolsFor(evidence.request).Check(evidence, tally));
  const std::optional<std::string> wrong = tally.Verdict();
  if (!wrong) return std::nullopt;
  return MakeFailure(Failure::KIND_WRONG_RESULT, *wrong);
}

}  // namespace kcd::cli
