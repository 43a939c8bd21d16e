#include "tests/kernels/ptx/operations.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <map>
#include <stdexcept>

#include "absl/strings/str_split.h"

namespace kcd::test::ptx {
namespace {

using In = const uint64_t*;
__extension__ using Wide = __int128;

// Of each element of a pair.
struct NarrowFloat {
  int exponent_bits;
  int fraction_bits;

  static NarrowFloat Of(const Type& type) {
    if (type.name[0] == 'e') return {type.name[1] - '0', type.name[3] - '0'};
    return type.name[0] == 'b' ? NarrowFloat{8, 7} : NarrowFloat{5, 10};
  }
  int Bits() const { return 1 + exponent_bits + fraction_bits; }
  int Bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t Nan() const { return (uint64_t{1} << (Bits() - 1)) - 1; }
  // e4m3 has no infinity.
  uint64_t PastFinite() const {
    return exponent_bits == 4 ? Nan() : Nan() >> fraction_bits << fraction_bits;
  }

  double Decode(uint64_t bits) const {
    const uint64_t size = bits & Nan();
    const int exponent = std::max(static_cast<int>(size >> fraction_bits), 1);
    const uint64_t units = size - (static_cast<uint64_t>(exponent - 1) << fraction_bits);
    const double value = size < PastFinite() ? std::ldexp(units, exponent - Bias() - fraction_bits)
                         : size == PastFinite() && size != Nan() ? HUGE_VAL
                                                                 : std::nan("");
    return (bits >> (Bits() - 1) & 1) != 0 ? -value : value;
  }

  uint64_t Encode(double value, bool saturates) const {
    if (std::isnan(value)) return Nan();
    const double size = std::min(std::abs(value), 1e300);
    const int exponent = size == 0 ? 1 : std::max(std::ilogb(size) + Bias(), 1);
    const uint64_t bits = (static_cast<uint64_t>(exponent - 1) << fraction_bits) +
                          std::llrint(std::ldexp(size, Bias() + fraction_bits - exponent));
    return std::min(bits, PastFinite() - saturates) | uint64_t{std::signbit(value)} << (Bits() - 1);
  }
};

double Decode(const Type& type, uint64_t bits, bool flushes) {
  if (type.name == "f64") return std::bit_cast<double>(bits);
  if (type.name != "f32") return NarrowFloat::Of(type).Decode(bits);
  const auto value = std::bit_cast<float>(static_cast<uint32_t>(bits));
  return flushes && std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

// In the rounding mode that is set.
uint64_t Encode(const Type& type, long double value, bool saturates = false) {
  if (type.name == "f64") return std::bit_cast<uint64_t>(static_cast<double>(value));
  if (type.name == "f32") return std::bit_cast<uint32_t>(static_cast<float>(value));
  return NarrowFloat::Of(type).Encode(static_cast<double>(value), saturates);
}

Wide Whole(const Type& type, uint64_t bits) {
  const uint64_t value = type.Extend(bits);
  return type.IsSigned() ? Wide{static_cast<int64_t>(value)} : Wide{value};
}

Wide Clamp(const Type& type, Wide value) {
  const Wide past = Wide{1} << (type.bits - type.IsSigned());
  return std::clamp(value, type.IsSigned() ? -past : 0, past - 1);
}

Operation Rounding(const Opcode& opcode, Operation operation) {
  static const std::map<std::string, int> kModes = {
      {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}};
  for (const auto& [name, mode] : kModes) {
    if (!opcode.Has(name) && !opcode.Has(name + "i")) continue;
    return [operation, mode](In in) {
      std::fesetround(mode);
      const uint64_t result = operation(in);
      std::fesetround(FE_TONEAREST);
      return result;
    };
  }
  return operation;
}

Operation Convert(const Opcode& opcode) {
  const Type to = opcode.types.at(0);
  const Type from = opcode.types.at(1);
  const bool saturates = opcode.Has("sat");
  const bool stays_finite = opcode.Has("satfinite");
  const bool flushes = opcode.Has("ftz");
  if (to.name.ends_with("x2")) {
    const int half = to.bits / 2;
    const bool from_pair = from.name.ends_with("x2");
    return [=](In in) {
      const double high = Decode(from, from_pair ? in[0] >> from.bits / 2 : in[0], false);
      const double low = Decode(from, in[from_pair ? 0 : 1], false);
      return Encode(to, high, stays_finite) << half | Encode(to, low, stays_finite);
    };
  }
  if (!from.IsFloat()) {
    return [=](In in) {
      const Wide value = Whole(from, in[0]);
      if (to.IsFloat()) return Encode(to, static_cast<long double>(value));
      return to.Extend(static_cast<uint64_t>(saturates ? Clamp(to, value) : value));
    };
  }
  const bool to_whole = std::ranges::any_of(
      opcode.modifiers, [](const std::string& each) { return each.size() == 3 && each[2] == 'i'; });
  return [=](In in) -> uint64_t {
    double value = Decode(from, in[0], flushes);
    if (to_whole) value = std::nearbyint(value);
    if (to.IsFloat()) return Encode(to, saturates ? std::fmin(std::fmax(value, 0), 1) : value);
    if (std::isnan(value)) return to.bits == 64 || from.bits == 64 ? 1ULL << (to.bits - 1) : 0;
    return static_cast<uint64_t>(Clamp(to, static_cast<Wide>(std::clamp(value, -1e30, 1e30))));
  };
}

Operation Compare(const Opcode& opcode) {
  // The outcomes that give true, as bits: less, equal, greater and unordered.
  static const std::map<std::string, int> kOutcomes = {
      {"lt", 1},   {"eq", 2},   {"le", 3},  {"gt", 4},   {"ne", 5},   {"ge", 6},
      {"num", 7},  {"nan", 8},  {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12},
      {"neu", 13}, {"geu", 14}, {"lo", 1},  {"ls", 3},   {"hi", 4},   {"hs", 6}};
  if (opcode.Has("and") || opcode.Has("or") || opcode.Has("xor")) return {};
  return [wanted = kOutcomes.at(opcode.modifiers.at(0)), type = opcode.types.at(0),
          flushes = opcode.Has("ftz")](In in) -> uint64_t {
    const auto outcome = [](auto a, auto b) { return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8; };
    return (wanted &
            (type.IsFloat() ? outcome(Decode(type, in[0], flushes), Decode(type, in[1], flushes))
                            : outcome(Whole(type, in[0]), Whole(type, in[1])))) != 0;
  };
}

template <class F>
F Extreme(F a, F b, bool least) {
  if (a == b) return std::signbit(a) == least ? a : b;
  return least ? std::fmin(a, b) : std::fmax(a, b);
}

template <class F>
Operation OnFloats(const Opcode& opcode, const std::string& name) {
  static const std::map<std::string, F (*)(F, F, F)> kFunctions = {
      {"add", [](F a, F b, F) { return a + b; }},
      {"sub", [](F a, F b, F) { return a - b; }},
      {"mul", [](F a, F b, F) { return a * b; }},
      {"div", [](F a, F b, F) { return a / b; }},
      {"fma", [](F a, F b, F c) { return std::fma(a, b, c); }},
      {"neg", [](F a, F, F) { return -a; }},
      {"abs", [](F a, F, F) { return std::abs(a); }},
      {"copysign", [](F a, F b, F) { return std::copysign(b, a); }},
      {"min", [](F a, F b, F) { return Extreme(a, b, true); }},
      {"max", [](F a, F b, F) { return Extreme(a, b, false); }},
      {"rcp", [](F a, F, F) { return 1 / a; }},
      {"sqrt", [](F a, F, F) { return std::sqrt(a); }},
      {"rsqrt", [](F a, F, F) -> F { return 1 / std::sqrt(double{a}); }},
      {"ex2", [](F a, F, F) { return std::exp2(a); }},
      {"lg2", [](F a, F, F) { return std::log2(a); }},
      {"tanh", [](F a, F, F) { return std::tanh(a); }}};
  if (!kFunctions.contains(name)) return {};
  return [function = kFunctions.at(name), type = opcode.types.at(0), flushes = opcode.Has("ftz"),
          keeps_nan = opcode.Has("NaN"), saturates = opcode.Has("sat")](In in) {
    const auto at = [&](int i) { return static_cast<F>(Decode(type, in[i], flushes)); };
    F value = keeps_nan && std::isunordered(at(0), at(1)) ? std::numeric_limits<F>::quiet_NaN()
                                                          : function(at(0), at(1), at(2));
    if (saturates) value = std::fmin(std::fmax(value, F{0}), F{1});
    return Encode(type, flushes ? Decode(type, Encode(type, value), true) : value);
  };
}

uint64_t Permute(In in) {
  const uint64_t bytes = in[1] << 32 | static_cast<uint32_t>(in[0]);
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint64_t choice = in[2] >> 4 * i;
    const auto byte = static_cast<int8_t>(bytes >> 8 * (choice & 7));
    result |= uint64_t{static_cast<uint8_t>((choice & 8) != 0 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

Operation OnIntegers(const Opcode& opcode, const std::string& name) {
  using T = const Type&;
  // With the first three inputs as numbers of the type. A shift's count has 32 bits whatever that.
  static const std::map<std::string, Wide (*)(T, Wide, Wide, In)> kFunctions = {
      {"add", [](T, Wide a, Wide b, In) { return a + b; }},
      {"sub", [](T, Wide a, Wide b, In) { return a - b; }},
      {"div", [](T, Wide a, Wide b, In) { return b == 0 ? -1 : a / b; }},
      {"rem", [](T, Wide a, Wide b, In) { return b == 0 ? -1 : a % b; }},
      {"neg", [](T, Wide a, Wide, In) { return -a; }},
      {"abs", [](T, Wide a, Wide, In) { return a < 0 ? -a : a; }},
      {"min", [](T, Wide a, Wide b, In) { return std::min(a, b); }},
      {"max", [](T, Wide a, Wide b, In) { return std::max(a, b); }},
      {"and", [](T, Wide a, Wide b, In) { return a & b; }},
      {"or", [](T, Wide a, Wide b, In) { return a | b; }},
      {"xor", [](T, Wide a, Wide b, In) { return a ^ b; }},
      {"not", [](T, Wide a, Wide, In) { return ~a; }},
      {"exch", [](T, Wide, Wide b, In) { return b; }},
      {"cas", [](T, Wide a, Wide b, In in) { return a == b ? Wide{in[2]} : a; }},
      {"shl", [](T, Wide a, Wide, In in) { return a << std::min<uint32_t>(in[1], 64); }},
      {"shr", [](T, Wide a, Wide, In in) { return a >> std::min<uint32_t>(in[1], 64); }},
      {"popc", [](T, Wide a, Wide, In) -> Wide { return std::popcount<uint64_t>(a); }},
      {"clz",
       [](T type, Wide a, Wide, In) -> Wide { return type.bits - std::bit_width<uint64_t>(a); }},
      {"brev",
       [](T type, Wide a, Wide, In) {
         Wide reversed = 0;
         for (int i = 0; i < type.bits; ++i) reversed = reversed << 1 | (a >> i & 1);
         return reversed;
       }},
      {"prmt", [](T, Wide, Wide, In in) -> Wide { return Permute(in); }},
      {"bfe",
       [](T type, Wide a, Wide, In in) -> Wide {
         return Whole({type.name, static_cast<uint8_t>(in[2])}, a >> static_cast<uint8_t>(in[1]));
       }},
      {"bfi", [](T, Wide a, Wide b, In in) {
         const Wide field = ((Wide{1} << static_cast<uint8_t>(in[3])) - 1) << (in[2] & 0xff);
         return (b & ~field) | (a << (in[2] & 0xff) & field);
       }}};
  const Type type = opcode.types.at(0);
  if (name == "mul" || name == "mad") {
    return [type, shift = opcode.Has("hi") ? type.bits : 0, adds = name == "mad"](In in) {
      Wide product = 0;
      __builtin_mul_overflow(Whole(type, in[0]), Whole(type, in[1]), &product);
      return static_cast<uint64_t>(product >> shift) + (adds ? in[2] : 0);
    };
  }
  if (name == "bfind" && !type.IsSigned()) {
    return [type, from_top = opcode.Has("shiftamt")](In in) -> uint64_t {
      const auto width = static_cast<int>(std::bit_width(type.Extend(in[0])));
      return from_top && width > 0 ? type.bits - width : width - 1;
    };
  }
  if (name == "shf") {
    return [left = opcode.Has("l"), wraps = opcode.Has("wrap")](In in) {
      const uint32_t count = wraps ? in[2] & 31 : std::min<uint32_t>(in[2], 32);
      return (in[1] << 32 | static_cast<uint32_t>(in[0])) >> (left ? 32 - count : count);
    };
  }
  if (!kFunctions.contains(name) || opcode.Has("sat") || opcode.Has("relu")) return {};
  return [type, function = kFunctions.at(name)](In in) {
    return static_cast<uint64_t>(function(type, Whole(type, in[0]), Whole(type, in[1]), in));
  };
}

Operation WithCarry(const Opcode& opcode) {
  if (opcode.types[0].name != "u32") return {};
  return [name = opcode.name, shift = opcode.Has("hi") ? 32 : 0](In in) -> uint64_t {
    const auto word = [&](int i) { return in[i] & UINT32_MAX; };
    const uint64_t carry = name.ends_with('c') ? in[3] : 0;
    if (name.starts_with("mad")) return (word(0) * word(1) >> shift & UINT32_MAX) + word(2) + carry;
    return name.starts_with("add") ? word(0) + word(1) + carry : word(0) - word(1) - carry;
  };
}

Operation Find(const Opcode& opcode) {
  if (opcode.types.empty()) return {};
  if (opcode.carries) return WithCarry(opcode);
  if (opcode.name == "mov") return [](In in) { return in[0]; };
  if (opcode.name == "selp") return [](In in) { return in[(in[2] & 1) != 0 ? 0 : 1]; };
  if (opcode.name == "setp") return Compare(opcode);
  if (opcode.name == "cvt") return Convert(opcode);
  std::string name = opcode.name;
  if (name == "atom" || name == "red") {
    name = *std::find_if(opcode.modifiers.rbegin(), opcode.modifiers.rend(),
                         [](const std::string& each) { return each[0] != 'v' && each != "noftz"; });
  }
  const Type& type = opcode.types[0];
  if (type.name.ends_with("x2")) return {};
  if (!type.IsFloat()) return OnIntegers(opcode, name);
  return type.bits == 32 ? OnFloats<float>(opcode, name) : OnFloats<double>(opcode, name);
}

}  // namespace

uint64_t Type::Extend(uint64_t value) const {
  const int spare = 64 - bits;
  return IsSigned() ? static_cast<int64_t>(value << spare) >> spare : value << spare >> spare;
}

Opcode::Opcode(std::string_view text) {
  static const std::map<std::string, int> kBits = [] {
    std::map<std::string, int> all = {{"pred", 1},   {"bf16", 16},   {"bf16x2", 32},
                                      {"f16x2", 32}, {"e4m3x2", 16}, {"e5m2x2", 16}};
    for (const char kind : {'b', 's', 'u', 'f'}) {
      for (const int bits : {8, 16, 32, 64}) all[fmt::format("{}{}", kind, bits)] = bits;
    }
    return all;
  }();
  const std::vector<std::string> parts = absl::StrSplit(std::string(text), '.');
  name = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) {
    if (kBits.contains(parts[i])) {
      types.push_back({parts[i], kBits.at(parts[i])});
    } else {
      modifiers.push_back(parts[i]);
    }
  }
  shared = Has("shared");
  carries = Has("cc") || name == "addc" || name == "subc" || name == "madc";
}

bool Opcode::Has(std::string_view modifier) const {
  return std::ranges::find(modifiers, modifier) != modifiers.end();
}

Operation OperationOf(const Opcode& opcode) {
  if (Operation operation = Find(opcode)) return Rounding(opcode, std::move(operation));
  throw std::runtime_error(
      fmt::format("no meaning is known for {}.{}", opcode.name, fmt::join(opcode.modifiers, ".")));
}

}  // namespace kcd::test::ptx
