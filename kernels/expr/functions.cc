#include "kernels/expr/functions.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numbers>

#include "absl/strings/numbers.h"
#include "base/text.h"

namespace kcd::expr {
namespace {

using enum Op;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A TypedNode with operators, so that the definitions below read as formulas.
struct X {
  EagerBuilder* builder;
  TypedNode value;

  X With(TypedNode other) const { return {builder, other}; }
  X Int(int64_t number) const { return With(builder->Int(number)); }
  X Float(double number) const { return With(builder->Float(number)); }
};

X Do(Op op, X a) { return a.With(a.builder->Apply(op, {a.value})); }
X Do(Op op, X a, X b) { return a.With(a.builder->Apply(op, {a.value, b.value})); }
X Where(X c, X a, X b) { return c.With(c.builder->Where(c.value, a.value, b.value)); }
X Truth(X a) { return a.With(a.builder->Truth(a.value)); }
X operator-(X a) { return Do(kNeg, a); }
X operator+(X a, X b) { return Do(kAdd, a, b); }
X operator-(X a, X b) { return Do(kSub, a, b); }
X operator*(X a, X b) { return Do(kMul, a, b); }
X operator/(X a, X b) { return Do(kDiv, a, b); }
X operator+(X a, double b) { return a + a.Float(b); }
X operator*(X a, double b) { return a * a.Float(b); }
X IsNan(X a) { return Do(kNe, a, a); }
X Equals(X a, double b) { return Do(kEq, a, a.Float(b)); }
// An integer is never infinite, though it may round to infinity as a float.
X IsInfinite(X x) { return IsFloat(x.value.dtype) ? Equals(Do(kAbs, x), kInfinity) : IsNan(x); }
X IsPositive(X a) { return Do(kLt, a.Int(0), a); }
// Unlike clamp, an activation passes no gradient at a bound.
X Hardtanh(X a, X min, X max) { return Do(kClampMax, max, Do(kClampMin, min, a)); }
X Relu6(X a) { return Hardtanh(a, a.Int(0), a.Int(6)); }

// The arguments of one call, in the order of the function's parameters.
struct Call {
  EagerBuilder& builder;
  std::vector<Argument> args;

  bool Has(size_t i) const { return args[i].value || args[i].text; }
  X Refuse(std::string_view complaint) const { return {&builder, builder.Refuse(complaint)}; }
  X operator[](size_t i) const {
    return args[i].value ? X{&builder, *args[i].value}
                         : Refuse("needs a number here, not text or None");
  }
  X Or(size_t i, double fallback) const {
    return Has(i) ? (*this)[i] : X{&builder, builder.Float(fallback)};
  }
  // Returns 1 if argument `i` is the word `first`, 2 if it is `second`, and 0 if it is not given.
  int Choice(size_t i, std::string_view first, std::string_view second) const {
    if (!Has(i)) return 0;
    if (args[i].text == first) return 1;
    if (args[i].text != second) Refuse(fmt::format(R"(takes "{}" or "{}")", first, second));
    return 2;
  }
};

struct Function {
  std::vector<std::string_view> parameters;
  size_t required = 0;
  std::function<X(const Call&)> body;
};

// A function of floats, whose formula is worked in the compute type with nothing rounded on the
// way. The first `promoted` arguments decide the result's dtype, and are converted to it.
Function Formula(std::vector<std::string_view> parameters, size_t promoted,
                 X (*body)(const Call&)) {
  return {std::move(parameters), promoted, [=](const Call& call) {
            EagerBuilder& builder = call.builder;
            std::vector<TypedNode> values(promoted);
            for (size_t i = 0; i < promoted; ++i) values[i] = call[i].value;
            const DType dtype = builder.CommonType(values, true);
            Call inner = call;
            TypedNode result{
                .dtype = dtype, .kind = OperandKind::kPythonNumber, .faults = builder.NoFaults()};
            for (size_t i = 0; i < promoted; ++i) {
              inner.args[i].value = builder.Converted(values[i], dtype);
            }
            for (Argument& arg : inner.args) {
              if (!arg.value) continue;
              result.kind = Dominant(result.kind, arg.value->kind);
              result.faults = builder.Join(result.faults, arg.value->faults);
              arg.value = builder.Leaf(arg.value->node, ComputeType(dtype), OperandKind::kTensor);
            }
            result.node = builder.graph().Cast(ComputeType(dtype), body(inner).value.node);
            return X{&builder, result};
          }};
}

X Gelu(const Call& c) {
  const X x = c[0];
  // 1 + erf(u) and 1 + tanh(u) would cancel for negative u. erfc(-u) and 2 sigmoid(2u) do not.
  if (c.Choice(1, "none", "tanh") != 2) {
    const X half = x * 0.5;
    return half * Do(kErfc, x * (-std::numbers::sqrt2 / 2));
  }
  const double scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Do(kSigmoid, x * (x * x * (0.044715 * scale) + scale));
}

X Elu(X x, X alpha, X exponent) {
  const X positive = IsPositive(x);
  return Where(positive, x, alpha * Do(kExpm1, exponent));
}

X LeakyRelu(const Call& c) {
  const X leak = c[0] * c.Or(1, 0.01);
  return Where(IsPositive(c[0]), c[0], leak);
}

X Softplus(X x) { return Do(kLog1p, Do(kExp, x)); }

// log(1 + exp(-|x|)), which never overflows.
X SoftplusTail(X x) { return Softplus(-Do(kAbs, x)); }

// A parameter of hardtanh or threshold, which eager converts to an integer input's dtype where
// clamp would promote the input.
X Parameter(const Call& c, size_t i) {
  const TypedNode input = c[0].value;
  const X given = c[i];
  if (!IsInteger(input.dtype) || input.kind == OperandKind::kPythonNumber ||
      given.value.kind == OperandKind::kTensor) {
    return given;
  }
  const TypedNode whole = c.builder.AsNumber(c.builder.Cast(given.value, DType::kInt64));
  return given.With(c.builder.Fitted(whole, input.dtype));
}

X Sign(const Call& c) {
  const X x = c[0];
  if (x.value.dtype == DType::kBool) return x;
  const auto count = [&](X test) {
    TypedNode value = c.builder.Cast(test.value, x.value.dtype);
    value.kind = x.value.kind;
    return x.With(value);
  };
  const X positive = count(IsPositive(x));
  X sign = positive - count(Do(kLt, x, x.Int(0)));
  sign.value.exact = IsStorageOnly(sign.value.dtype);
  return sign;
}

// x + a * b or x - a * b, for float32 or float64. Eager fuses the two steps, so its product may
// overflow by as much as the sum takes back.
X WithProduct(Op op, X x, X a, X b) {
  const X plain = Do(op, x, a * b);
  const X is_finite = Do(kLt, Do(kAbs, plain), plain.Float(kInfinity));
  return Where(is_finite, plain, Do(op, x * 0.5, a * (b * 0.5)) * 2.0);
}

// input + alpha * other, or the difference. The product is worked in the dtype of the result, in
// which it is less likely to wrap.
X WithAlpha(Op op, const Call& c) {
  EagerBuilder& builder = c.builder;
  const X plain = Do(op, c[0], c[1]);
  if (!c.Has(2)) return plain;
  const DType dtype = plain.value.dtype;
  X alpha = c[2];
  if (alpha.value.kind == OperandKind::kZeroDimTensor) alpha.value = builder.AsNumber(alpha.value);
  if (!IsFloat(dtype) && IsFloat(alpha.value.dtype)) {
    return c.Refuse("of integers cannot take a float `alpha`; cast a tensor to a float");
  }
  const auto term = [&](TypedNode value) {
    value = builder.Retyped(value, ComputeType(dtype));
    value.kind = plain.value.kind;
    return plain.With(value);
  };
  const X x = term(builder.Converted(c[0].value, dtype));
  const X other = term(builder.Converted(c[1].value, dtype));
  if (dtype == DType::kBool) return Do(op, x, other * Truth(alpha));
  if (!IsFloat(dtype)) {
    // Eager lets a negative `alpha` wrap in uint8.
    const X checked = dtype == DType::kUint8 ? Do(kAbs, alpha) : alpha;
    alpha.value.faults = builder.Fitted(checked.value, dtype).faults;
    return Do(op, x, other * alpha);
  }
  // A factor of at most 1 cannot overflow.
  const bool is_small = std::abs(builder.graph().ConstantValue(alpha.value.node).value_or(2)) <= 1;
  const X sum = is_small ? Do(op, x, alpha * other) : WithProduct(op, x, alpha, other);
  return sum.With(sum.value.dtype == ComputeType(dtype) ? builder.Retyped(sum.value, dtype)
                                                        : sum.value);
}

X Divide(const Call& c) {
  constexpr std::array kByMode = {kDiv, kTruncDiv, kFloorDiv};
  const Op op = kByMode[c.Choice(2, "trunc", "floor")];
  const X result = Do(op, c[0], c[1]);
  const DType dtype = result.value.dtype;
  if (op != kTruncDiv || !IsStorageOnly(dtype) || c[1].value.kind != OperandKind::kTensor) {
    return result;
  }
  // Eager rounds the quotient of two 16-bit tensors first, which can carry it to the next integer.
  const X dividend = result.With(c.builder.Cast(c[0].value, dtype));
  return Do(kTrunc, dividend / result.With(c.builder.Cast(c[1].value, dtype)));
}

X Cast(const Call& c) {
  if (!c.args[1].text) return c.Refuse("needs a dtype, as in cast(x, float32)");
  const absl::StatusOr<DType> dtype = ParseDType(*c.args[1].text);
  const X x = c[0];
  if (!dtype.ok()) return x.With(c.builder.Fail(Message(dtype.status())));
  const bool is_16_bit = *dtype == DType::kFloat16 || *dtype == DType::kBFloat16;
  const bool late = c.Choice(2, "now", "late") == 2 && is_16_bit;
  return x.With(
      c.builder.Retyped(c.builder.Cast(x.value, late ? DType::kFloat32 : *dtype), *dtype));
}

X PythonFloat(const Call& c) {
  double number = 0;
  if (!c.args[0].text || !absl::SimpleAtod(std::string(*c.args[0].text), &number)) {
    return c.Refuse(R"(takes only text, as in float("-inf"); write cast(x, float32))");
  }
  return {&c.builder, c.builder.Float(number)};
}

X ClampCall(const Call& c) {
  if (!c.Has(1) && !c.Has(2)) return c.Refuse("needs `min`, `max` or both");
  if (!c.Has(1)) return Do(kClampMax, c[0], c[2]);
  if (!c.Has(2)) return Do(kClampMin, c[0], c[1]);
  // All three promote together, or a bound could wrap in the dtype of the first two. A Python
  // number is left as it is, to be checked against the dtype that it meets.
  std::array args = {c[0].value, c[1].value, c[2].value};
  TypedNode& tensor = args[args[0].kind == OperandKind::kPythonNumber ? 1 : 0];
  if (tensor.kind != OperandKind::kPythonNumber) {
    const OperandKind kind = DominantKind(args);
    tensor = c.builder.Converted(tensor, c.builder.CommonType(args));
    tensor.kind = kind;
  }
  return Do(kClampMax, Do(kClampMin, c[0].With(args[0]), c[0].With(args[1])), c[2]);
}

X Logical(Op op, const Call& c) {
  const X a = Truth(c[0]);
  return Do(op, a, Truth(c[1]));
}

using Table = std::map<std::string_view, Function>;

void AddArithmetic(Table& t) {
  for (const OpInfo& info : AllOps()) {
    const Op op = info.op;
    if (info.is_structural) continue;
    if (info.arity == 1) t[info.name] = {{"input"}, 1, [=](const Call& c) { return Do(op, c[0]); }};
    if (info.arity == 2) {
      t[info.name] = {{"input", op == kPow ? "exponent" : "other"}, 2, [=](const Call& c) {
                        return Do(op, c[0], c[1]);
                      }};
    }
  }
  t["add"] = {{"input", "other", "alpha"}, 2, [](const Call& c) { return WithAlpha(kAdd, c); }};
  t["sub"] = {{"input", "other", "alpha"}, 2, [](const Call& c) { return WithAlpha(kSub, c); }};
  t["div"] = {{"input", "other", "rounding_mode"}, 2, Divide};
  t["min"] = t["minimum"];
  t["max"] = t["maximum"];
  t["clamp"] = t["clip"] = {{"input", "min", "max"}, 1, ClampCall};
  t["clamp_min"].parameters[1] = "min";
  t["clamp_max"].parameters[1] = "max";
  t["clone"] = {{"input"}, 1, [](const Call& c) { return c[0]; }};
  t["sign"] = {{"input"}, 1, Sign};
  t["square"] = {{"input"}, 1, [](const Call& c) { return Do(kPow, c[0], c[0].Int(2)); }};
  t["reciprocal"] = {{"input"}, 1, [](const Call& c) { return c[0].Int(1) / c[0]; }};
  t["frac"] = {{"input"}, 1, [](const Call& c) { return c[0] - Do(kTrunc, c[0]); }};
  t["cast"] = {{"input", "dtype", "rounding"}, 2, Cast};
  t["item"] = {
      {"input"}, 1, [](const Call& c) { return c[0].With(c.builder.AsNumber(c[0].value)); }};
  t["float"] = {{"text"}, 1, PythonFloat};
  t["lerp"] = Formula({"input", "end", "weight"}, 3, [](const Call& c) {
    const X span = c[1] - c[0];
    const X from_start = c[0] + c[2] * span;
    const X from_end = WithProduct(kAdd, c[1], c[2] + -1.0, span);
    return Where(Do(kLt, Do(kAbs, c[2]), span.Float(0.5)), from_start, from_end);
  });
  t["logaddexp"] = Formula({"input", "other"}, 2, [](const Call& c) {
    const X equal = Do(kEq, c[0], c[1]);  // Equal infinities have no difference.
    const X tail = SoftplusTail(Where(equal, equal.Float(0), c[0] - c[1]));
    return Do(kMax, c[0], c[1]) + tail;
  });
}

void AddTests(Table& t) {
  t["where"] = {
      {"condition", "input", "other"}, 3, [](const Call& c) { return Where(c[0], c[1], c[2]); }};
  t["gt"] = {{"input", "other"}, 2, [](const Call& c) { return Do(kLt, c[1], c[0]); }};
  t["ge"] = {{"input", "other"}, 2, [](const Call& c) { return Do(kLe, c[1], c[0]); }};
  t["logical_and"] = {{"input", "other"}, 2, [](const Call& c) { return Logical(kAnd, c); }};
  t["logical_or"] = {{"input", "other"}, 2, [](const Call& c) { return Logical(kOr, c); }};
  t["logical_xor"] = {{"input", "other"}, 2, [](const Call& c) { return Logical(kXor, c); }};
  t["logical_not"] = {{"input"}, 1, [](const Call& c) { return Do(kNot, Truth(c[0])); }};
  t["isnan"] = {{"input"}, 1, [](const Call& c) { return IsNan(c[0]); }};
  t["isinf"] = {{"input"}, 1, [](const Call& c) { return IsInfinite(c[0]); }};
  t["isfinite"] = {{"input"}, 1, [](const Call& c) {
                     const X nan = IsNan(c[0]);
                     return Do(kNot, Do(kOr, nan, IsInfinite(c[0])));
                   }};
}

void AddActivations(Table& t) {
  t["relu"] = {{"input"}, 1, [](const Call& c) { return Do(kClampMin, c[0].Int(0), c[0]); }};
  t["relu6"] = {{"input"}, 1, [](const Call& c) { return Relu6(c[0]); }};
  t["hardtanh"] = {{"input", "min_val", "max_val"}, 1, [](const Call& c) {
                     const X min = c.Has(1) ? Parameter(c, 1) : c[0].Int(-1);
                     return Hardtanh(c[0], min, c.Has(2) ? Parameter(c, 2) : c[0].Int(1));
                   }};
  t["silu"] = Formula({"input"}, 1, [](const Call& c) { return c[0] * Do(kSigmoid, c[0]); });
  t["gelu"] = Formula({"input", "approximate"}, 1, Gelu);
  t["leaky_relu"] = Formula({"input", "negative_slope"}, 1, LeakyRelu);
  t["prelu"] = Formula({"input", "weight"}, 2, LeakyRelu);
  t["threshold"] = {{"input", "threshold", "value"}, 3, [](const Call& c) {
                      const X below = Do(kLe, c[0], Parameter(c, 1));
                      return Where(below, Parameter(c, 2), c[0]);
                    }};
  t["hardshrink"] = {{"input", "lambd"}, 1, [](const Call& c) {
                       const X small = Do(kLe, Do(kAbs, c[0]), c.Or(1, 0.5));
                       return Where(small, small.Int(0), c[0]);
                     }};
  t["softshrink"] = Formula({"input", "lambd"}, 1, [](const Call& c) {
    const X bound = c.Or(1, 0.5);
    return c[0] - Do(kClampMax, Do(kClampMin, c[0], -bound), bound);
  });
  t["tanhshrink"] = Formula({"input"}, 1, [](const Call& c) { return c[0] - Do(kTanh, c[0]); });
  t["elu"] = Formula({"input", "alpha", "scale", "input_scale"}, 1, [](const Call& c) {
    const X unscaled = Elu(c[0], c.Or(1, 1), c.Has(3) ? c[0] * c[3] : c[0]);
    return c.Has(2) ? unscaled * c[2] : unscaled;
  });
  t["celu"] = Formula({"input", "alpha"}, 1, [](const Call& c) {
    const X alpha = c.Or(1, 1);
    return Elu(c[0], alpha, c[0] / alpha);
  });
  t["selu"] = Formula({"input"}, 1, [](const Call& c) {
    return Elu(c[0], c[0].Float(1.6732632423543772), c[0]) * 1.0507009873554805;
  });
  t["softplus"] = Formula({"input", "beta", "threshold"}, 1, [](const Call& c) {
    const X scaled = c[0] * c.Or(1, 1);
    const X linear = Do(kLt, c.Or(2, 20), scaled);
    const X curve = Softplus(scaled);
    return Where(linear, c[0], curve / c.Or(1, 1));
  });
  t["mish"] = Formula({"input"}, 1, [](const Call& c) {
    // Past 20 the tanh is 1, and an infinite exponential would make the gradient NaN.
    return c[0] * Do(kTanh, Softplus(Do(kClampMax, c[0], c[0].Int(20))));
  });
  t["logsigmoid"] = Formula({"input"}, 1, [](const Call& c) {
    const X tail = SoftplusTail(c[0]);
    return Do(kMin, c[0], tail.Int(0)) - tail;
  });
  t["softsign"] = {
      {"input"}, 1, [](const Call& c) { return c[0] / (Do(kAbs, c[0]) + c[0].Int(1)); }};
  t["hardsigmoid"] =
      Formula({"input"}, 1, [](const Call& c) { return Relu6(c[0] + 3.0) * (1.0 / 6); });
  t["hardswish"] =
      Formula({"input"}, 1, [](const Call& c) { return c[0] * Relu6(c[0] + 3.0) * (1.0 / 6); });
}

const Table& Functions() {
  static const Table table = [] {
    Table all;
    AddArithmetic(all);
    AddTests(all);
    AddActivations(all);
    return all;
  }();
  return table;
}

// Puts the arguments in the order of the parameters, or says what is wrong with them.
std::optional<std::string> Match(std::span<const std::string_view> parameters, size_t required,
                                 std::span<const Argument> args, std::vector<Argument>& matched) {
  std::vector<bool> given(parameters.size());
  matched.resize(parameters.size());
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string_view keyword = args[i].keyword;
    if (keyword.empty() && i > 0 && !args[i - 1].keyword.empty()) {
      return "is given a positional argument after a named one";
    }
    const size_t at =
        keyword.empty() ? i : std::ranges::find(parameters, keyword) - parameters.begin();
    if (at >= parameters.size()) {
      return keyword.empty() ? "is given too many arguments"
                             : "has no parameter " + Quoted(keyword);
    }
    if (given[at]) return fmt::format("is given `{}` twice", keyword);
    given[at] = true;
    matched[at] = args[i];
  }
  for (size_t i = 0; i < required; ++i) {
    if (!given[i]) return fmt::format("lacks its `{}`", parameters[i]);
  }
  return std::nullopt;
}

}  // namespace

TypedNode ApplyOperator(EagerBuilder& builder, std::string_view spelling,
                        std::span<const TypedNode> args) {
  static const std::map<std::string_view, Op> binary = {
      {"+", kAdd},  {"-", kSub}, {"*", kMul}, {"/", kDiv}, {"//", kFloorDiv},  {"%", kMod},
      {"**", kPow}, {"&", kAnd}, {"|", kOr},  {"^", kXor}, {"<<", kShiftLeft}, {">>", kShiftRight},
      {"==", kEq},  {"!=", kNe}, {"<", kLt},  {"<=", kLe},
  };
  const TypedNode a = args.front();
  const TypedNode b = args.back();
  if (args.size() == 1) {
    if (spelling == "+") return a;
    if (spelling == "not") return builder.Apply(kNot, {builder.Truth(a)});
    return builder.Apply(spelling == "-" ? kNeg : kNot, {a});
  }
  if (spelling == "if") return builder.Where(builder.Truth(a), args[1], b);
  if (spelling == "and" || spelling == "or") {
    const bool is_and = spelling == "and";
    if (a.dtype == DType::kBool && b.dtype == DType::kBool) {
      return builder.Apply(is_and ? kAnd : kOr, {a, b});
    }
    return builder.Where(builder.Truth(a), is_and ? b : a, is_and ? a : b);
  }
  if (spelling == ">" || spelling == ">=")
    return builder.Apply(spelling == ">" ? kLt : kLe, {b, a});
  return builder.Apply(binary.at(spelling), {a, b});
}

std::optional<std::vector<Argument>> MatchArguments(EagerBuilder& builder, std::string_view name,
                                                    std::span<const std::string_view> parameters,
                                                    size_t required,
                                                    std::span<const Argument> args) {
  std::vector<Argument> matched;
  const std::optional<std::string> complaint = Match(parameters, required, args, matched);
  if (!complaint) return matched;
  builder.Refuse(
      fmt::format("{}; call it as {}({})", *complaint, name, fmt::join(parameters, ", ")));
  return std::nullopt;
}

TypedNode CallFunction(EagerBuilder& builder, std::string_view name, std::span<const Argument> args,
                       std::span<const std::string> other_names) {
  const auto found = Functions().find(name);
  if (found == Functions().end()) {
    std::vector<std::string> names = FunctionNames();
    names.insert(names.end(), other_names.begin(), other_names.end());
    const std::string guess = DidYouMean(name, names);
    return builder.Fail(fmt::format("unknown function {}{}", Quoted(name),
                                    guess.empty() ? "; docs/expressions.md lists them" : guess));
  }
  const Function& function = found->second;
  if (std::ranges::any_of(args, [](const Argument& arg) { return arg.items.has_value(); })) {
    return builder.Refuse("needs a number here, not a list");
  }
  auto matched = MatchArguments(builder, name, function.parameters, function.required, args);
  return matched ? function.body({builder, *std::move(matched)}).value : builder.Float(0);
}

std::vector<std::string> FunctionNames() {
  std::vector<std::string> names;
  for (const auto& [name, function] : Functions()) names.emplace_back(name);
  return names;
}

}  // namespace kcd::expr
