#include "tests/kernels/gpu_kernel.h"

#include <algorithm>

#include "client/cli/support/device_memory.h"
#include "client/cpp/connection/connection.h"
#include "client/cpp/runtime/kernel.h"

namespace kcd::test {
namespace {

int64_t Bytes(const HostTensor& tensor) { return tensor.Extent() * SizeOf(tensor.dtype); }

absl::StatusOr<uint64_t> CopyToGpu(const HostTensor& tensor, cli::DeviceMemory& memory) {
  const char* data = tensor.data.get();
  KCD_ASSIGN_OR_RETURN(const uint64_t address,
                       memory.Allocate(Bytes(tensor), reinterpret_cast<uintptr_t>(data) % 16));
  KCD_RETURN_IF_ERROR(memory.Write(address, {data, data + Bytes(tensor)}));
  return address;
}

}  // namespace

absl::StatusOr<HostTensors> RunOnGpu(v1::CompileKernelRequest request, HostTensors tensors) {
  KCD_ASSIGN_OR_RETURN(const client::Device* device, client::FindDevice(0));
  const client::ScopedContext context(*device);
  KCD_RETURN_IF_ERROR(context.status());
  cli::DeviceMemory memory(*device);

  static const auto kConnection = client::Connection::Create(client::Options::FromEnvironment());
  KCD_RETURN_IF_ERROR(kConnection.status());
  KCD_ASSIGN_OR_RETURN(const auto kernel,
                       client::Kernel::Compile(std::move(request), CompilerOn(*kConnection), {}));
  const v1::LaunchPlan& plan = kernel->artifact().plan();

  std::vector<client::TensorArgument> arguments;
  for (const auto& [name, tensor] : tensors) {
    KCD_ASSIGN_OR_RETURN(const uint64_t address, CopyToGpu(tensor, memory));
    arguments.push_back({name, Name(tensor.dtype), address, tensor.sizes, tensor.strides});
  }
  KCD_ASSIGN_OR_RETURN(client::Operands operands, client::MatchOperands(plan, arguments, {}));
  KCD_ASSIGN_OR_RETURN(const auto binding, kernel->Bind(0, operands, {}));

  std::map<const HostTensor*, uint64_t> outputs;
  for (int i = 0; i < plan.tensors_size(); ++i) {
    const client::BoundPlan::Tensor& bound = binding->bound().tensors[i];
    if (bound.passed) continue;
    const HostTensor& output = tensors[plan.tensors(i).name()] = HostTensor::Make(
        *ParseDType(plan.tensors(i).dtype()), bound.layout.sizes, bound.layout.strides);
    // Few results have these bits, so an element that the kernel skips is noticed.
    std::fill_n(output.data.get(), Bytes(output), '\xfe');
    KCD_ASSIGN_OR_RETURN(operands.words[i], CopyToGpu(output, memory));
    outputs[&output] = operands.words[i];
  }
  KCD_RETURN_IF_ERROR(binding->Launch(operands.words, 0, nullptr));
  KCD_RETURN_IF_ERROR(client::WaitAndTakeFaults());
  for (const auto& [output, address] : outputs) {
    KCD_ASSIGN_OR_RETURN(const std::string bytes, memory.Read(address, Bytes(*output)));
    bytes.copy(output->data.get(), bytes.size());
  }
  return tensors;
}

}  // namespace kcd::test
