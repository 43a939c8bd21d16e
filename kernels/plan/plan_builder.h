// Collects what one planner decides: operands, guards, modules and steps.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/plan/operands.h"
#include "kernels/plan/planned_kernel.h"
#include "kernels/plan/sym_int.h"
#include "proto/support/target.h"

namespace kcd {

// That of an H100 SXM or an H200. A request does not say which GPU will run it, so this chooses
// among variants, and PlanBuilder::SmCount only sizes their launches. A sum whose order follows
// from this count has the same bits on all the GPUs of one target.
inline constexpr int kUsualSmCount = 132;

struct PlanTensor {
  uint32_t index;
  std::string name;
  DType dtype;
  std::vector<SymInt> sizes;
  // Strides count elements.
  std::vector<SymInt> strides;
  // The alignment of the example's address. A kernel may rely on more than the element's size only
  // after PlanBuilder::Aligned.
  uint32_t example_alignment;
  // The tensor lies in the workspace, and `index` means nothing.
  bool in_workspace = false;
  // From the start of the operand, or of the workspace, to the first element.
  SymInt byte_offset;
  // In the workspace, it has gaps so that each row starts on 16 bytes.
  bool has_padded_rows = false;

  int rank() const { return static_cast<int>(sizes.size()); }
};

// The same tensor from `elements` further on.
PlanTensor Advanced(PlanTensor tensor, SymInt elements);

struct PlanScalar {
  uint32_t index;
  std::string name;
  DType dtype;
};

struct LaunchSpec {
  uint32_t module;
  std::string symbol;
  std::vector<SymInt> grid;
  std::vector<SymInt> block;
  std::vector<SymInt> cluster;
  SymInt shared_bytes;
  std::vector<v1::Parameter> parameters;
  bool may_start_early = false;
};

// The strides of a tensor with no gaps whose dimensions lie in `order`, outermost first.
std::vector<SymInt> DenseStrides(std::span<const SymInt> sizes, std::span<const int> order);

// A tensor's dimensions from the largest stride to the smallest. Ties keep their order.
std::vector<int> StrideOrder(std::span<const int64_t> strides);

class PlanBuilder {
 public:
  explicit PlanBuilder(Target target, Knobs knobs = {});

  const Target& target() const { return target_; }

  // Operands. A launch takes them all, and returns the written tensors in this order.

  PlanTensor Input(const TensorSpec& spec);
  PlanScalar Scalar(const ScalarSpec& spec);
  // A tensor that a launch allocates with `strides`, unless the caller passes it. The result's
  // strides are those in effect, either way. `described` is the request's tensor of this name, or
  // null. If there is one, its shape must match, and its dtype and layout replace those given.
  absl::StatusOr<PlanTensor> Output(const std::string& name, DType dtype,
                                    std::span<const SymInt> sizes, std::span<const SymInt> strides,
                                    const TensorSpec* described);
  // Makes an input an output too.
  void WriteInPlace(const PlanTensor& input);
  // Lets a launch pass one and the same tensor for both.
  void AllowInPlace(const PlanTensor& output, const PlanTensor& input);
  // Whether the example's address is a multiple of `bytes`. If so, every launch's will be too.
  bool Aligned(const PlanTensor& tensor, uint32_t bytes);

  // Values.

  SymInt SmCount();
  // The value that an integer scalar has at launch.
  SymInt ValueOf(const PlanScalar& scalar, int64_t example) {
    return values_.Leaf(v1::Value::OP_SCALAR, scalar.index, 0, example);
  }
  uint32_t Index(SymInt value) { return values_.Index(value); }
  // States a condition that every kernel for this request needs. It fails now if the example breaks
  // it, and else guards every launch. Each "{}" in `message` stands for the next of `args`.
  absl::Status Require(SymBool condition, const std::string& message,
                       std::initializer_list<SymInt> args = {});

  // Tuning.

  // Declares a knob, and gives the request's value for it or else the first of `values`, which is
  // the default. Every value must give a right kernel, or be refused. The list may depend on
  // earlier choices. Knobs that come first are tried first, so declare those that matter most
  // early.
  int Choose(const std::string& name, const std::vector<int>& values) {
    return knobs_.Choose(prefix_ + name, values);
  }
  // As Choose, for a knob that all the kernels of a plan share.
  int ChooseForAll(const std::string& name, const std::vector<int>& values) {
    return knobs_.Choose(name, values);
  }
  // Later knobs and settings get `prefix` before their names, to tell a plan's kernels apart.
  void SetPrefix(std::string prefix) { prefix_ = std::move(prefix); }
  // Refuses knob values that do not go together. Planning may carry on, and Finish fails.
  void RefuseConfiguration(std::string_view reason) { knobs_.Refuse(reason); }

  // Addresses.

  v1::Address AddressOf(const PlanTensor& tensor, SymInt byte_offset = 0);
  // A new, 256-byte aligned part of the workspace: its offset, or its address.
  SymInt ReserveWorkspace(SymInt bytes);
  v1::Address Workspace(SymInt bytes);
  v1::Address FaultWord();
  bool HasFaults() const { return !result_.artifact.plan().faults().empty(); }
  // Returns what a kernel stores in the fault word to report `message`. Codes count up from 1.
  uint32_t AddFault(const std::string& message);

  // Steps.

  // The module gets the embedded device headers that it includes, directly or not, and the
  // `generated` ones. `options` follow those that all of kcd's GPU kernels share. A module that
  // comes again is stored once, and another of the same name is numbered.
  uint32_t AddModule(const std::string& name, const std::string& source,
                     std::span<const v1::SourceFile> generated = {},
                     std::span<const std::string> options = {});
  // Has a module made of `assembly`, which means the same as its source, unless the request's
  // configuration asks for that.
  void Assemble(uint32_t module, v1::Assembly assembly);
  void Fill(const v1::Address& address, SymInt words, uint32_t pattern);
  void Launch(const LaunchSpec& spec);
  int StepCount() const { return result_.artifact.plan().steps_size(); }
  bool LastStepIsLaunch() const {
    const auto& steps = result_.artifact.plan().steps();
    return !steps.empty() && steps.rbegin()->has_launch();
  }

  // Settings and warnings are shown to people, and change nothing in a launch.

  void Setting(const std::string& name, const std::string& value);
  void Warn(std::string message) { result_.warnings.push_back(std::move(message)); }

  absl::StatusOr<PlannedKernel> Finish() &&;

 private:
  v1::LaunchPlan& plan() { return *result_.artifact.mutable_plan(); }
  v1::TensorOperand& Operand(const PlanTensor& tensor);
  PlanTensor AddTensor(const std::string& name, DType dtype, size_t rank,
                       v1::TensorOperand::Access access, uint32_t example_alignment);

  Target target_;
  Knobs knobs_;
  bool from_source_ = knobs_.TakeSwitch("from_source");
  std::string prefix_;
  PlannedKernel result_;
  ValueProgram values_;
  SymInt workspace_bytes_;
};

}  // namespace kcd
