#include "kernels/plan/plan_builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/plan/device_headers.h"
#include "proto/support/values.h"

namespace kcd {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

}  // namespace

PlanTensor Advanced(PlanTensor tensor, SymInt elements) {
  const SymInt bytes = elements * SizeOf(tensor.dtype);
  tensor.byte_offset = tensor.byte_offset + bytes;
  while (bytes.example() % tensor.example_alignment != 0) tensor.example_alignment /= 2;
  return tensor;
}

std::vector<SymInt> DenseStrides(std::span<const SymInt> sizes, std::span<const int> order) {
  std::vector<SymInt> strides(sizes.size());
  SymInt stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    if (i > 0) stride = stride * Max(sizes[order[i]], 1);
  }
  return strides;
}

std::vector<int> StrideOrder(std::span<const int64_t> strides) {
  std::vector<int> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return std::pair(strides[b], a) < std::pair(strides[a], b); });
  return order;
}

PlanBuilder::PlanBuilder(Target target, Knobs knobs)
    : target_(target), knobs_(std::move(knobs)), values_(plan()) {
  result_.artifact.set_plan_version(1);
  result_.artifact.set_target(target.Name());
}

PlanTensor PlanBuilder::Input(const TensorSpec& spec) {
  PlanTensor tensor = AddTensor(spec.name, spec.dtype, spec.shape.size(),
                                v1::TensorOperand::ACCESS_READ, spec.alignment);
  for (uint32_t dim = 0; dim < spec.shape.size(); ++dim) {
    tensor.sizes.push_back(values_.Leaf(v1::Value::OP_SIZE, tensor.index, dim, spec.shape[dim]));
    tensor.strides.push_back(
        values_.Leaf(v1::Value::OP_STRIDE, tensor.index, dim, spec.strides[dim]));
  }
  return tensor;
}

PlanScalar PlanBuilder::Scalar(const ScalarSpec& spec) {
  const auto index = static_cast<uint32_t>(plan().scalars_size());
  v1::ScalarOperand& operand = *plan().add_scalars();
  operand.set_name(spec.name);
  operand.set_dtype(std::string(Name(spec.dtype)));
  if (spec.value) operand.set_default_value(*spec.value);
  return {index, spec.name, spec.dtype};
}

absl::StatusOr<PlanTensor> PlanBuilder::Output(const std::string& name, DType dtype,
                                               std::span<const SymInt> sizes,
                                               std::span<const SymInt> strides,
                                               const TensorSpec* described) {
  std::vector<SymInt> allocated(strides.begin(), strides.end());
  std::vector<int64_t> example = Examples(strides);
  if (described != nullptr) {
    if (described->shape != Examples(sizes)) {
      return InvalidArgument("tensor `{}` has shape {}, but that output's is {}; make them equal",
                             name, ShapeText(described->shape), ShapeText(Examples(sizes)));
    }
    dtype = described->dtype;
    if (described->strides != example) {
      example = described->strides;
      allocated = DenseStrides(sizes, StrideOrder(example));
    }
  }
  PlanTensor tensor = AddTensor(name, dtype, sizes.size(), v1::TensorOperand::ACCESS_WRITE,
                                described ? described->alignment : 16);
  tensor.sizes.assign(sizes.begin(), sizes.end());
  // These must precede the leaves below, which fall back on them.
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    Operand(tensor).add_sizes(Index(sizes[dim]));
    Operand(tensor).add_strides(Index(allocated[dim]));
  }
  for (uint32_t dim = 0; dim < sizes.size(); ++dim) {
    tensor.strides.push_back(values_.Leaf(v1::Value::OP_STRIDE, tensor.index, dim, example[dim]));
  }
  return tensor;
}

void PlanBuilder::WriteInPlace(const PlanTensor& input) {
  Operand(input).set_access(v1::TensorOperand::ACCESS_READ_WRITE);
}

void PlanBuilder::AllowInPlace(const PlanTensor& output, const PlanTensor& input) {
  Operand(output).add_may_replace(input.index);
}

bool PlanBuilder::Aligned(const PlanTensor& tensor, uint32_t bytes) {
  if (tensor.example_alignment < bytes) return false;
  if (tensor.byte_offset % bytes != 0) return false;
  if (tensor.in_workspace) return true;
  Operand(tensor).set_alignment(std::max(Operand(tensor).alignment(), bytes));
  return true;
}

SymInt PlanBuilder::SmCount() { return values_.Leaf(v1::Value::OP_SM_COUNT, 0, 0, kUsualSmCount); }

absl::Status PlanBuilder::Require(SymBool condition, const std::string& message,
                                  std::initializer_list<SymInt> args) {
  if (!condition.example()) {
    return absl::InvalidArgumentError(FormatGuardMessage(message, Examples(args)));
  }
  values_.Guard(condition, v1::Guard::KIND_INVALID, message, args);
  return absl::OkStatus();
}

v1::Address PlanBuilder::AddressOf(const PlanTensor& tensor, SymInt byte_offset) {
  v1::Address address;
  if (tensor.in_workspace) {
    address.set_workspace(true);
  } else {
    address.set_tensor(tensor.index);
  }
  address.set_offset(Index(tensor.byte_offset + byte_offset));
  return address;
}

SymInt PlanBuilder::ReserveWorkspace(SymInt bytes) {
  return std::exchange(workspace_bytes_, workspace_bytes_ + CeilDiv(bytes, kWorkspaceAlignment) *
                                                                kWorkspaceAlignment);
}

v1::Address PlanBuilder::Workspace(SymInt bytes) {
  v1::Address address;
  address.set_workspace(true);
  address.set_offset(Index(ReserveWorkspace(bytes)));
  return address;
}

v1::Address PlanBuilder::FaultWord() {
  v1::Address address;
  address.set_fault_word(true);
  address.set_offset(Index(0));
  return address;
}

uint32_t PlanBuilder::AddFault(const std::string& message) {
  plan().add_faults(message);
  return plan().faults_size();
}

uint32_t PlanBuilder::AddModule(const std::string& name, const std::string& source,
                                std::span<const v1::SourceFile> generated,
                                std::span<const std::string> options) {
  const std::string file_name = name + (target_.IsHost() ? ".cc" : ".cu");
  int namesakes = 0;
  for (int i = 0; i < result_.artifact.modules_size(); ++i) {
    const v1::SourceFile& known = result_.artifact.modules(i).inputs().source();
    if (known.name() != file_name) continue;
    if (known.text() == source) return i;
    ++namesakes;
  }
  v1::Module& module = *result_.artifact.add_modules();
  module.set_name(namesakes == 0 ? name : fmt::format("{}_{}", name, namesakes + 1));
  v1::ModuleInputs& inputs = *module.mutable_inputs();
  inputs.mutable_source()->set_name(file_name);
  inputs.mutable_source()->set_text(source);
  for (const v1::SourceFile& file : generated) *inputs.add_headers() = file;
  AddDeviceHeaders(inputs);
  inputs.set_generated(!target_.IsHost());
  // --Ofast-compile is left out, since it puts arrays on the stack and breaks wgmma's pipeline.
  // Precompiled headers would save under a tenth, and need files that a worker may not write.
  for (const char* option : {"--std=c++20", "--minimal", "--device-as-default-execution-space"}) {
    if (!target_.IsHost()) inputs.add_options(option);
  }
  for (const std::string& option : options) inputs.add_options(option);
  return result_.artifact.modules_size() - 1;
}

void PlanBuilder::Assemble(uint32_t module, v1::Assembly assembly) {
  if (from_source_) return;
  v1::ModuleInputs& inputs =
      *result_.artifact.mutable_modules(static_cast<int>(module))->mutable_inputs();
  *inputs.mutable_assembly() = std::move(assembly);
  AddDeviceHeaders(inputs);
}

void PlanBuilder::Fill(const v1::Address& address, SymInt words, uint32_t pattern) {
  v1::Fill& fill = *plan().add_steps()->mutable_fill();
  *fill.mutable_address() = address;
  fill.set_words(Index(words));
  fill.set_pattern(pattern);
}

void PlanBuilder::Launch(const LaunchSpec& spec) {
  v1::Launch& launch = *plan().add_steps()->mutable_launch();
  launch.set_module(spec.module);
  launch.set_symbol(spec.symbol);
  for (const SymInt size : spec.grid) launch.add_grid(Index(size));
  for (const SymInt size : spec.block) launch.add_block(Index(size));
  for (const SymInt size : spec.cluster) launch.add_cluster(Index(size));
  launch.set_shared_bytes(Index(spec.shared_bytes));
  for (const v1::Parameter& parameter : spec.parameters) *launch.add_parameters() = parameter;
  launch.set_may_start_early(spec.may_start_early);
}

void PlanBuilder::Setting(const std::string& name, const std::string& value) {
  v1::Setting& setting = *result_.artifact.mutable_provenance()->add_settings();
  setting.set_name(prefix_ + name);
  setting.set_value(value);
}

absl::StatusOr<PlannedKernel> PlanBuilder::Finish() && {
  KCD_RETURN_IF_ERROR(knobs_.Check());
  result_.knobs = knobs_.declared();
  plan().set_workspace_bytes(Index(workspace_bytes_));
  if (values_.overflowed()) {
    return InvalidArgument("the tensors' sizes are too large together for 64-bit offsets");
  }
  if (values_.guards_device()) {
    return absl::InternalError("the planner branched on the count of multiprocessors");
  }
  return std::move(result_);
}

v1::TensorOperand& PlanBuilder::Operand(const PlanTensor& tensor) {
  return *plan().mutable_tensors(static_cast<int>(tensor.index));
}

PlanTensor PlanBuilder::AddTensor(const std::string& name, DType dtype, size_t rank,
                                  v1::TensorOperand::Access access, uint32_t example_alignment) {
  const auto index = static_cast<uint32_t>(plan().tensors_size());
  v1::TensorOperand& operand = *plan().add_tensors();
  operand.set_name(name);
  operand.set_dtype(std::string(Name(dtype)));
  operand.set_rank(rank);
  operand.set_access(access);
  operand.set_alignment(SizeOf(dtype));
  return {.index = index, .name = name, .dtype = dtype, .example_alignment = example_alignment};
}

}  // namespace kcd
