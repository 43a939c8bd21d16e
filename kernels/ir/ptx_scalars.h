// Writes the nodes of a kernel's graph as PTX. What C++ has an operator for is one instruction, and
// all else is a routine made of the C++ that expr::Emitter writes.

#pragma once

#include "kernels/ir/kernel.h"
#include "kernels/ir/ptx_writer.h"
#include "kernels/plan/parameter_struct.h"

namespace kcd::ir {

// Where a kernel's struct of parameters lies.
struct PtxParameters {
  const ParameterStruct& members;
  // The name of a parameter, or a register with an address in one.
  std::string base;
  uint32_t offset = 0;
};

// An address in brackets, without them.
struct PtxAddress {
  Operand base;
  int64_t offset = 0;

  std::string Text() const { return fmt::format("[{}+{}]", base.text, offset); }
};

class PtxScalars {
 public:
  PtxScalars(const Kernel& kernel, PtxParameters parameters, PtxWriter& out)
      : kernel_(kernel), graph_(kernel.graph), parameters_(std::move(parameters)), out_(out) {}

  // Computes the node, unless that was done in a scope that is still open.
  Operand Of(NodeId node);
  void Bind(NodeId variable, Operand value) { names_.Add(variable, std::move(value)); }
  void Scope(const std::function<void()>& write) { names_.Scope(write); }

  // For an operation on int32s or int64s that takes one instruction.
  Operand Apply(expr::Op op, const Operand& a, const Operand& b);
  Operand Member(std::string_view name, DType dtype);

  // The address `elements` of `dtype` further on.
  PtxAddress Advance(const PtxAddress& address, const Operand& elements, DType dtype);
  // `space` is "global", "shared" or "param". A load that `is_pure` may be left out where an equal
  // one came before.
  Operand Load(std::string_view space, const std::string& address, DType dtype, bool is_pure);
  void Store(std::string_view space, const std::string& address, const Operand& value);
  // The word that has two float32s, rounded to a narrow float, in its low bits.
  Operand NarrowPair(DType dtype, const Operand& low, const Operand& high);
  // Says that a bfloat16 is the high half of `word`. Widening it then takes one instruction, where
  // ptxas would shift it down and up.
  void NoteHighHalf(const Operand& element, const Operand& word) { words_[element.text] = word; }
  // Between a value and its bits as memory holds them, which differ for a bool.
  Operand FromBits(const Operand& bits, DType dtype);
  Operand ToBits(const Operand& value);

 private:
  Operand Compute(NodeId id);
  Operand Leaf(NodeId id);
  // Nothing unless the operation takes one instruction, or none.
  std::optional<Operand> Instruction(expr::Op op, DType dtype, std::span<const Operand> args);
  std::optional<Operand> Cast(const Operand& value, DType dtype);
  Operand AsRoutine(NodeId id, std::span<const Operand> args);

  const Kernel& kernel_;
  const expr::Graph& graph_;
  PtxParameters parameters_;
  PtxWriter& out_;
  Names<NodeId> names_;
  // By the register of the high half.
  std::map<std::string, Operand> words_;
};

}  // namespace kcd::ir
