// PTX, read into a form that can be run. It knows what kcd and NVRTC write for fused kernels, and
// throws std::runtime_error at anything else.

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/kernels/ptx/operations.h"

namespace kcd::test::ptx {

struct Operand {
  enum class Kind : uint8_t {
    kConstant,
    kRegister,
    // The address of a parameter or a local variable, as an offset in the function's frame.
    kInFrame,
    // A constant that says which of %tid.x, %ctaid.x, %ctaid.y, %nctaid.x and %nctaid.y it is.
    kSpecial,
  };
  Kind kind = Kind::kConstant;
  uint64_t value = 0;
  // What is added to an address.
  int64_t offset = 0;
  // For a predicate.
  bool negated = false;
};

struct Instruction {
  enum class Kind : uint8_t {
    kCompute,
    kPack,
    kUnpack,
    kLoad,
    kStore,
    kAtomic,
    kToGeneric,
    kFromGeneric,
    kShuffle,
    kBarrier,
    kBranch,
    kCall,
    kReturn,
    kNothing,
  };
  Kind kind = Kind::kCompute;
  Opcode opcode;
  // For kCompute and kAtomic.
  Operation operation;
  Operand guard = {.value = 1};
  // A vector's elements stand side by side. An address is the first of the inputs.
  std::vector<Operand> outputs;
  std::vector<Operand> inputs;
  // A label or a function.
  std::string target;
  // Where that label stands.
  size_t place = 0;
};

struct Function {
  struct Variable {
    size_t offset = 0;
    size_t bytes = 0;
  };
  // The result comes first, if there is one.
  std::vector<Variable> parameters;
  size_t frame_bytes = 0;
  size_t registers = 0;
  std::vector<Instruction> body;
};

// Instructions hold the addresses of its tables, so it can be moved but not copied.
struct Program {
  // `text` is as JoinPtx gives it.
  explicit Program(std::string_view text);
  Program(Program&&) = default;

  std::map<std::string, Function> functions;
  std::map<std::string, std::string> tables;
};

}  // namespace kcd::test::ptx
