#include "tests/kernels/ptx/interpreter.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace kcd::test::ptx {
namespace {

using Kind = Instruction::Kind;

constexpr uint64_t kRubbish = 0xdeadbeefdeadbeef;
constexpr unsigned kWarp = 32;

// One call of a function.
class Frame {
 public:
  Frame(const Program& program, const Function& function, std::span<char> shared, Machine& machine)
      : program_(program),
        function_(function),
        shared_(shared),
        machine_(machine),
        specials_{machine.thread.x, machine.block.x, machine.block.y, machine.grid.x,
                  machine.grid.y},
        registers_(function.registers, kRubbish),
        memory_(function.frame_bytes) {}

  std::span<char> Parameter(size_t i) {
    const auto [offset, bytes] = function_.parameters.at(i);
    return {memory_.data() + offset, bytes};
  }

  void Run() {
    for (size_t next = 0; next < function_.body.size();) {
      const Instruction& instruction = function_.body[next++];
      if ((Get(instruction.guard) & 1) == 0) continue;
      if (instruction.kind == Kind::kReturn) return;
      if (instruction.kind == Kind::kBranch) next = instruction.place;
      Execute(instruction);
    }
  }

 private:
  uint64_t Get(const Operand& operand) const {
    uint64_t value = operand.value;
    if (operand.kind == Operand::Kind::kRegister) value = registers_[value];
    if (operand.kind == Operand::Kind::kSpecial) value = specials_[value];
    if (operand.kind == Operand::Kind::kInFrame) value += std::bit_cast<uint64_t>(memory_.data());
    return (value + operand.offset) ^ uint64_t { operand.negated };
  }

  void Set(const Operand& operand, uint64_t value) {
    if (operand.kind == Operand::Kind::kRegister) registers_[operand.value] = value;
  }

  // Of the instruction's first input.
  char* Address(const Instruction& instruction, size_t bytes) const {
    const bool shared = instruction.opcode.shared;
    const uint64_t address = Get(instruction.inputs[0]) & (shared ? UINT32_MAX : UINT64_MAX);
    if (address % bytes != 0 || (shared && address + bytes > shared_.size())) {
      throw std::runtime_error(fmt::format("{} cannot reach {} bytes at {:#x}",
                                           instruction.opcode.name, bytes, address));
    }
    return shared ? shared_.data() + address : std::bit_cast<char*>(address);
  }

  void Access(const Instruction& instruction) {
    const auto& [kind, opcode, operation, guard, outputs, inputs, target, place] = instruction;
    const Type& type = opcode.types[0];
    const size_t bytes = type.bits / 8;
    const bool compares = kind == Kind::kAtomic && opcode.Has("cas");
    const size_t count = kind == Kind::kLoad ? outputs.size() : compares ? 1 : inputs.size() - 1;
    char* element = Address(instruction, bytes * count);
    for (size_t i = 0; i < count; ++i, element += bytes) {
      uint64_t old = 0;
      if (kind != Kind::kStore) std::memcpy(&old, element, bytes);
      if (kind != Kind::kLoad) {
        const std::array operands = {old, Get(inputs[i + 1]), Get(inputs.back())};
        const uint64_t value = kind == Kind::kStore ? operands[1] : operation(operands.data());
        std::memcpy(element, &value, bytes);
      }
      if (!outputs.empty()) Set(outputs[i], type.Extend(old));
    }
  }

  void Shuffle(const Instruction& instruction) {
    const auto& inputs = instruction.inputs;
    const bool crosses = instruction.opcode.Has("bfly");
    if (static_cast<uint32_t>(Get(inputs[2])) != kWarp - 1 ||
        static_cast<uint32_t>(Get(inputs[3])) != UINT32_MAX ||
        (!crosses && !instruction.opcode.Has("idx"))) {
      throw std::runtime_error("only a whole warp's shuffles by index or by xor are known");
    }
    const uint64_t lane = (Get(inputs[1]) ^ (crosses ? specials_[0] : 0)) % kWarp;
    Set(instruction.outputs[0], machine_.shuffle(Get(inputs[0]), static_cast<int>(lane)));
    if (instruction.outputs.size() > 1) Set(instruction.outputs[1], 1);
  }

  void Call(const Instruction& instruction) {
    Frame callee(program_, program_.functions.at(instruction.target), shared_, machine_);
    size_t next = instruction.outputs.size();
    for (const Operand& argument : instruction.inputs) {
      const std::span<char> parameter = callee.Parameter(next++);
      std::memcpy(parameter.data(), std::bit_cast<char*>(Get(argument)), parameter.size());
    }
    callee.Run();
    for (const Operand& result : instruction.outputs) {
      std::ranges::copy(callee.Parameter(0), std::bit_cast<char*>(Get(result)));
    }
  }

  void Execute(const Instruction& instruction) {
    const auto& [kind, opcode, operation, guard, outputs, inputs, target, place] = instruction;
    const uint64_t window = opcode.shared ? std::bit_cast<uint64_t>(shared_.data()) : 0;
    switch (kind) {
      case Kind::kCompute: {
        std::array<uint64_t, 4> values = {0, 0, 0, carry_};
        for (size_t i = 0; i < inputs.size(); ++i) values.at(i) = Get(inputs[i]);
        const uint64_t result = operation(values.data());
        if (opcode.carries && opcode.Has("cc")) carry_ = result >> 32 & 1;
        return Set(outputs[0], result);
      }
      case Kind::kPack: {
        const Type piece = {"b", opcode.types[0].bits / static_cast<int>(inputs.size())};
        uint64_t whole = 0;
        for (size_t i = 0; i < inputs.size(); ++i)
          whole |= piece.Extend(Get(inputs[i])) << i * piece.bits;
        return Set(outputs[0], whole);
      }
      case Kind::kUnpack: {
        const uint64_t whole = Get(inputs[0]);
        for (size_t i = 0; i < outputs.size(); ++i)
          Set(outputs[i], whole >> i * opcode.types[0].bits / outputs.size());
        return;
      }
      case Kind::kLoad:
      case Kind::kStore:
      case Kind::kAtomic:
        return Access(instruction);
      case Kind::kToGeneric:
        return Set(outputs[0], opcode.types[0].Extend(Get(inputs[0])) + window);
      case Kind::kFromGeneric:
        return Set(outputs[0], Get(inputs[0]) - window);
      case Kind::kShuffle:
        return Shuffle(instruction);
      case Kind::kBarrier:
        return machine_.synchronise();
      case Kind::kCall:
        return Call(instruction);
      case Kind::kBranch:
      case Kind::kReturn:
      case Kind::kNothing:
        return;
    }
  }

  const Program& program_;
  const Function& function_;
  std::span<char> shared_;
  Machine& machine_;
  std::array<uint64_t, 5> specials_;
  std::vector<uint64_t> registers_;
  std::vector<char> memory_;
  uint64_t carry_ = 0;
};

}  // namespace

void RunThread(const Program& program, const std::string& kernel, const void* parameter,
               std::span<char> shared, Machine& machine) {
  Frame frame(program, program.functions.at(kernel), shared, machine);
  std::memcpy(frame.Parameter(0).data(), parameter, frame.Parameter(0).size());
  frame.Run();
}

}  // namespace kcd::test::ptx
