// Runs generated code on the CPU, through the real planner and the real binder: any for the host
// target, and a GPU's pointwise kernels, reductions and programs.
//
// A misaligned access or a touch past a tensor's end stops the process, as does a signed overflow
// in C++.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/host_program.h"
#include "kcd/v1/artifact.pb.h"
#include "kernels/expr/ops.h"
#include "tests/kernels/gpu_module.h"

namespace kcd::test {

using Sizes = std::vector<int64_t>;

struct HostTensor {
  // Zeros, which take no memory until they are written. Empty `strides` mean contiguous. The first
  // element lies `misalign` elements past a multiple of 16 bytes.
  static HostTensor Make(DType dtype, Sizes sizes, Sizes strides = {}, int misalign = 0);

  // Coordinates count from the last dimension, and broadcast.
  char* At(const Sizes& coordinates) const;
  expr::Number Get(const Sizes& coordinates) const;
  // Of the narrow floats it takes only bfloat16.
  void Set(const Sizes& coordinates, int value) const;
  // From the first element to the last.
  int64_t Extent() const;

  DType dtype = DType::kFloat32;
  Sizes sizes;
  Sizes strides;
  std::shared_ptr<char> data;
};

using HostTensors = std::map<std::string, HostTensor>;

// The first dimension moves fastest.
void ForEach(const Sizes& sizes, const std::function<void(const Sizes&)>& visit);

// Whole numbers below 61, gaps included. Of the narrow floats it takes only bfloat16.
HostTensor Filled(DType dtype, const Sizes& sizes, const Sizes& strides = {}, int misalign = 0);
// The same, perhaps transposed, padded, strided or misaligned.
HostTensor RandomView(std::mt19937_64& random, DType dtype, const Sizes& sizes);

// With `tensors` as its examples.
v1::CompileKernelRequest PointwiseRequest(const std::string& code,
                                          const std::vector<std::string>& outputs,
                                          const HostTensors& tensors);

class HostKernel {
 public:
  explicit HostKernel(v1::CompileKernelRequest request) : request_(std::move(request)) {}

  // Gives `tensors` and the new outputs. A fault is OUT_OF_RANGE. With `last_blocks`, only that
  // many run.
  absl::StatusOr<HostTensors> Run(HostTensors tensors,
                                  const std::map<std::string, double>& scalars = {},
                                  uint32_t last_blocks = UINT32_MAX);

  // How many have been compiled.
  size_t variants() const { return variants_.size(); }
  // Of the variant that ran last.
  std::string Setting(const std::string& name) const;
  uint64_t workspace_bytes() const { return workspace_bytes_; }

 private:
  struct Variant {
    v1::Artifact artifact;
    // One or the other.
    std::vector<SimulatedKernel> kernels;
    std::shared_ptr<const client::HostProgram> program;
  };

  absl::Status Compile(v1::CompileKernelRequest request);

  v1::CompileKernelRequest request_;
  std::vector<Variant> variants_;
  size_t last_ = 0;
  uint64_t workspace_bytes_ = 0;
};

}  // namespace kcd::test
