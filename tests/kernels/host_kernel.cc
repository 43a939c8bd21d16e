#include "tests/kernels/host_kernel.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <numeric>

#include "client/cpp/runtime/binder.h"
#include "daemon/worker/host_compiler.h"
#include "kernels/expr/interpreter.h"
#include "kernels/planner.h"
#include "tests/kernels/simulator.h"
#include "tests/support/scratch.h"

namespace kcd::test {
namespace {

constexpr int kSmCount = 132;

absl::StatusOr<client::Operands> Match(const v1::LaunchPlan& plan, const HostTensors& tensors,
                                       const std::map<std::string, double>& scalars) {
  std::vector<client::TensorArgument> tensor_args;
  for (const auto& [name, tensor] : tensors) {
    tensor_args.push_back({name, Name(tensor.dtype), reinterpret_cast<uint64_t>(tensor.data.get()),
                           tensor.sizes, tensor.strides});
  }
  std::vector<client::ScalarArgument> scalar_args;
  scalar_args.reserve(scalars.size());
  for (const auto& [name, value] : scalars) scalar_args.push_back({name, value});
  return client::MatchOperands(plan, tensor_args, scalar_args);
}

void WriteElement(char* place, DType dtype, int value) {
  auto bits = static_cast<uint64_t>(value);
  if (dtype == DType::kFloat64) bits = std::bit_cast<uint64_t>(static_cast<double>(value));
  if (dtype == DType::kFloat32) bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kBFloat16) bits = std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16;
  std::memcpy(place, &bits, SizeOf(dtype));
}

}  // namespace

HostTensor HostTensor::Make(DType dtype, Sizes sizes, Sizes strides, int misalign) {
  if (strides.empty()) strides = client::ContiguousStrides(sizes);
  HostTensor tensor{dtype, std::move(sizes), std::move(strides)};
  const size_t page = getpagesize();
  const size_t bytes = ((tensor.Extent() + misalign) * SizeOf(dtype) + 15) / 16 * 16;
  const size_t usable = (bytes + page - 1) / page * page;
  void* mapping = mmap(nullptr, usable + 2 * page, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapping) + page;
  if (mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  tensor.data.reset(start + usable - bytes + int64_t{misalign} * SizeOf(dtype),
                    [=](char*) { munmap(mapping, usable + 2 * page); });
  return tensor;
}

int64_t HostTensor::Extent() const { return *client::ExtentBytes({1, sizes, strides}); }

char* HostTensor::At(const Sizes& coordinates) const {
  int64_t offset = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1)
      offset += coordinates[coordinates.size() - sizes.size() + dim] * strides[dim];
  }
  return data.get() + offset * SizeOf(dtype);
}

expr::Number HostTensor::Get(const Sizes& coordinates) const {
  return expr::ReadElement(At(coordinates), dtype);
}

void HostTensor::Set(const Sizes& coordinates, int value) const {
  WriteElement(At(coordinates), dtype, value);
}

void ForEach(const Sizes& sizes, const std::function<void(const Sizes&)>& visit) {
  if (std::ranges::count(sizes, 0) != 0) return;
  Sizes at(sizes.size());
  for (bool more = true; more;) {
    visit(at);
    more = false;
    for (size_t dim = 0; dim < at.size() && !more; ++dim) {
      more = ++at[dim] < sizes[dim];
      if (!more) at[dim] = 0;
    }
  }
}

HostTensor Filled(DType dtype, const Sizes& sizes, const Sizes& strides, int misalign) {
  static uint32_t state = 1;
  HostTensor tensor = HostTensor::Make(dtype, sizes, strides, misalign);
  for (int64_t i = 0, end = tensor.Extent(); i < end; ++i) {
    state = state * 1664525 + 1013904223;
    WriteElement(tensor.data.get() + i * SizeOf(dtype), dtype,
                 static_cast<int>(state >> 16) % (dtype == DType::kBool ? 2 : 61));
  }
  return tensor;
}

HostTensor RandomView(std::mt19937_64& random, DType dtype, const Sizes& sizes) {
  const auto pick = [&](const Sizes& from) { return from[random() % from.size()]; };
  Sizes order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (random() % 2 == 0) std::ranges::rotate(order, order.begin() + std::ssize(order) / 2);
  Sizes strides(sizes.size());
  int64_t extent = pick({1, 1, 1, 2});
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = extent;
    extent *= sizes[order[i]] + pick({0, 0, 0, 3});
  }
  return Filled(dtype, sizes, strides, static_cast<int>(pick({0, 0, 0, 1})));
}

v1::CompileKernelRequest PointwiseRequest(const std::string& code,
                                          const std::vector<std::string>& outputs,
                                          const HostTensors& tensors) {
  v1::CompileKernelRequest request;
  request.set_target("sm_90a");
  request.mutable_pointwise()->set_code(code);
  request.mutable_pointwise()->mutable_outputs()->Assign(outputs.begin(), outputs.end());
  for (const auto& [name, tensor] : tensors) {
    v1::Tensor& spec = *request.add_tensors();
    spec.set_name(name);
    spec.set_dtype(std::string(Name(tensor.dtype)));
    spec.mutable_shape()->Assign(tensor.sizes.begin(), tensor.sizes.end());
    spec.mutable_strides()->Assign(tensor.strides.begin(), tensor.strides.end());
    spec.set_alignment(1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data.get()) | 16));
  }
  return request;
}

absl::Status HostKernel::Compile(v1::CompileKernelRequest request) {
  request.set_configuration(request_.configuration());
  KCD_ASSIGN_OR_RETURN(PlannedKernel planned, PlanKernel(request));
  // Blocks run one at a time here. Without clusters they take the same steps, in several launches.
  if (std::ranges::count(planned.knobs, "clusters", &Knob::name) != 0) {
    request.set_configuration(request.configuration() + " clusters=0");
    KCD_ASSIGN_OR_RETURN(planned, PlanKernel(request));
  }
  Variant variant{.artifact = std::move(planned.artifact)};
  if (variant.artifact.target().starts_with("host")) {
    for (v1::Module& module : *variant.artifact.mutable_modules()) {
      const ScratchFolder folder;
      const worker::Report report =
          worker::CompileForHost(KCD_CXX_COMPILER, module.inputs(), folder / "");
      if (!module.MergeFromString(report.compiled()) || report.has_rejected()) {
        return FailedPrecondition("{}\n{}", report.rejected(), module.inputs().source().text());
      }
    }
    KCD_ASSIGN_OR_RETURN(variant.program, client::HostProgram::Load(variant.artifact));
  } else {
    for (const v1::Step& step : variant.artifact.plan().steps()) {
      SimulatedKernel& kernel = variant.kernels.emplace_back();
      if (!step.has_launch()) continue;
      KCD_ASSIGN_OR_RETURN(kernel, KernelOf(variant.artifact, step.launch()));
    }
  }
  variants_.push_back(std::move(variant));
  return absl::OkStatus();
}

absl::StatusOr<HostTensors> HostKernel::Run(HostTensors tensors,
                                            const std::map<std::string, double>& scalars,
                                            uint32_t last_blocks) {
  if (variants_.empty()) KCD_RETURN_IF_ERROR(Compile(request_));
  KCD_ASSIGN_OR_RETURN(client::Operands operands,
                       Match(variants_[0].artifact.plan(), tensors, scalars));
  const size_t known = variants_.size();
  absl::StatusOr<client::BoundPlan> bound;
  for (last_ = 0; last_ <= known; ++last_) {
    if (last_ == known) {
      KCD_ASSIGN_OR_RETURN(const auto request,
                           client::RequestFor(variants_[0].artifact, operands, kSmCount));
      KCD_RETURN_IF_ERROR(Compile(request));
    }
    bound = client::Bind(variants_[last_].artifact.plan(), operands, kSmCount);
    if (bound.ok()) {
      if (absl::Status aligned = CheckPassedAlignment(*bound, operands.words); !aligned.ok())
        bound = aligned;
    }
    if (!absl::IsAborted(bound.status())) break;
  }
  KCD_RETURN_IF_ERROR(bound.status());

  const v1::LaunchPlan& plan = *bound->plan;
  workspace_bytes_ = bound->workspace_bytes;
  for (int i = 0; i < plan.tensors_size(); ++i) {
    if (bound->tensors[i].passed) continue;
    const client::Layout& layout = bound->tensors[i].layout;
    const HostTensor& output = tensors[plan.tensors(i).name()] =
        HostTensor::Make(*ParseDType(plan.tensors(i).dtype()), layout.sizes, layout.strides);
    // Few results have these bits, so an element that is skipped is noticed.
    if (last_blocks == UINT32_MAX)
      std::fill_n(output.data.get(), bound->tensors[i].extent_bytes, '\xfe');
    operands.words[i] = reinterpret_cast<uint64_t>(output.data.get());
  }
  KCD_RETURN_IF_ERROR(CheckWords(*bound, operands.words));
  if (const auto& program = variants_[last_].program) {
    KCD_RETURN_IF_ERROR(program->Run(*bound, operands.words, 0));
    return tensors;
  }

  uint32_t fault = 0;
  std::string parameters = bound->parameters;
  const HostTensor workspace =
      HostTensor::Make(DType::kUint8, {static_cast<int64_t>(bound->workspace_bytes)});
  std::fill_n(workspace.data.get(), bound->workspace_bytes, '\xfe');
  const client::Bases bases{operands.words, reinterpret_cast<uint64_t>(workspace.data.get()),
                            reinterpret_cast<uint64_t>(&fault)};
  PatchParameters(*bound, bases, parameters.data());
  for (const auto& step : bound->steps) {
    if (const auto* fill = std::get_if<client::BoundFill>(&step)) {
      std::fill_n(std::bit_cast<uint32_t*>(bases.Resolve(fill->place)), fill->words, fill->pattern);
      continue;
    }
    const auto& launch = std::get<client::BoundLaunch>(step);
    const uint32_t blocks = launch.grid[0];
    const SimulatedKernel& kernel = variants_[last_].kernels[launch.step];
    if (launch.shared_bytes > kDynamicSharedBytes)
      return FailedPrecondition("too much shared memory");
    std::vector<char> shared(launch.shared_bytes, '\xfe');
    const auto thread = [&](Machine& machine) {
      kernel.run(machine, &parameters[launch.parameters[0]], shared);
    };
    KCD_RETURN_IF_ERROR(Simulate(thread, {.blocks = {blocks, launch.grid[1]},
                                          .threads = launch.block[0],
                                          .first = blocks - std::min(blocks, last_blocks),
                                          .cooperative = kernel.cooperative}));
  }
  if (fault != 0) return absl::OutOfRangeError(plan.faults(static_cast<int>(fault) - 1));
  return tensors;
}

std::string HostKernel::Setting(const std::string& name) const {
  for (const v1::Setting& setting : variants_[last_].artifact.provenance().settings()) {
    if (setting.name() == name) return setting.value();
  }
  return "";
}

}  // namespace kcd::test
