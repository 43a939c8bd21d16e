// What PTX's arithmetic means, by NVIDIA's manual. An approximate instruction is exact here.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace kcd::test::ptx {

struct Type {
  // As it is written: "s32", "bf16x2" or "pred".
  std::string name;
  int bits = 0;

  bool IsSigned() const { return name[0] == 's'; }
  bool IsFloat() const { return name[0] == 'f' || name[0] == 'e' || name.starts_with("bf"); }
  // The low bits of a register, extended as this type is.
  uint64_t Extend(uint64_t value) const;
};

// Such as `cvt.rn.f32.s64`.
struct Opcode {
  Opcode() = default;
  explicit Opcode(std::string_view text);

  bool Has(std::string_view modifier) const;

  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  // Whether it has `.shared`, whose addresses are offsets.
  bool shared = false;
  // If so, the carry is its operation's fourth input, and bit 32 of the result.
  bool carries = false;
};

// From the bits of its inputs to those of its result.
using Operation = std::function<uint64_t(const uint64_t* inputs)>;

// Throws std::runtime_error if there is none. An atomic's takes the old value and the operands.
Operation OperationOf(const Opcode& opcode);

}  // namespace kcd::test::ptx
