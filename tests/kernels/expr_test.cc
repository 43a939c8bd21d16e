#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/file.h"
#include "kernels/expr/compiler.h"
#include "kernels/expr/derivative.h"
#include "kernels/expr/emitter.h"
#include "kernels/expr/functions.h"
#include "kernels/expr/interpreter.h"
#include "tests/support/test.h"

namespace kcd::expr {
namespace {

using enum DType;
using test::Failure;
using test::Has;
using test::Must;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A variable of each dtype, two indices, two scalars, and tables whose elements are 100 + offset.
class Lab {
 public:
  Lab() {
    for (const auto& [name, dtype] : std::vector<std::pair<std::string, DType>>{{"x", kFloat32},
                                                                                {"y", kFloat32},
                                                                                {"a", kFloat64},
                                                                                {"b", kFloat64},
                                                                                {"bf", kBFloat16},
                                                                                {"hf", kFloat16},
                                                                                {"f8", kFloat8E4M3},
                                                                                {"flag", kBool},
                                                                                {"u8", kUint8},
                                                                                {"i8", kInt8},
                                                                                {"i32", kInt32},
                                                                                {"i", kInt64},
                                                                                {"j", kInt64}}) {
      scope.variables.push_back({name, graph.Variable(Count(), dtype), dtype});
    }
    for (const char* name : {"q_idx", "kv_idx"}) {
      scope.variables.push_back({name, graph.Variable(Count(), kInt32, {0, (1 << 30) - 1})});
    }
    const auto small = [] { return TableLayout{.small = true}; };
    scope.tensors = {{"table", 0, kInt32, 1, {}, small},
                     {"grid", 1, kInt32, 2},
                     {"single", 2, kFloat64, 0},
                     {"nothing", 3, kInt32, 1, {}, [] { return TableLayout{.empty = true}; }}};
    scope.scalars = {{"n", 0, kInt32}, {"eps", 1, kFloat32}};
  }

  absl::StatusOr<TypedNode> Compile(const std::string& code) {
    KCD_ASSIGN_OR_RETURN(const Program program, Parse({"code", code}));
    return compiler.CompileExpression(program);
  }

  // Names that are not given are 0. Every dimension has size 4, and tables are contiguous.
  using Given = std::map<std::string, double>;
  double Read(NodeId node, Given given) const {
    const auto leaf = [&](const Node& of) -> Number {
      if (of.op == Op::kSize) return {.i = 4};
      if (of.op == Op::kStride) return {.i = of.dim + 1 < scope.tensors[of.operand].rank ? 4 : 1};
      const double value = given[of.op == Op::kScalar ? scope.scalars[of.operand].name
                                                      : scope.variables[of.operand].name];
      return Convert({.f = value}, kFloat64, of.dtype);
    };
    const auto load = [&](int tensor, int64_t offset) {
      REQUIRE(Range{0, std::array{3, 15, 0, -1}[tensor]}.Contains(offset));
      return Convert({.i = 100 + offset}, kInt64, scope.tensors[tensor].dtype);
    };
    return Convert(Interpret(graph, {&node, 1}, {leaf, load})[0], graph[node].dtype, kFloat64).f;
  }

  double Run(const std::string& code, const Given& given = {}) {
    INFO(code);
    return Read(Must(Compile(code)).node, given);
  }

  // The message of the first fault, or "".
  std::string FaultOf(const std::string& code, const Given& given = {}) {
    const auto bits = static_cast<uint32_t>(Read(Must(Compile(code)).faults, given));
    return bits == 0 ? "" : compiler.faults().at(std::countr_zero(bits)).message;
  }

  std::string Error(const std::string& code) {
    INFO(code.substr(0, 100));
    return Failure(Compile(code));
  }

  double Slope(const std::string& code, const std::string& name, const Given& given) {
    const NodeId root = Must(Compile(code)).node;
    const NodeId of = std::ranges::find(scope.variables, name, &Scope::Variable::name)->node;
    return Read(Gradients(graph, root, graph.Float(kFloat32, 2), {&of, 1})[0], given) / 2;
  }

  std::string Emit(const std::string& code) {
    const NodeId node = Must(Compile(code)).node;
    Emitter emitter(graph);
    for (const auto& variable : scope.variables) emitter.Bind(variable.node, "given");
    return emitter.Emit({&node, 1});
  }

  Graph graph;
  Scope scope;
  Compiler compiler{graph, scope};

 private:
  int Count() const { return static_cast<int>(scope.variables.size()); }
};

std::string Repeat(const std::string& part, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += part;
  return text;
}

TEST_CASE("Operators bind and round as Python's do") {
  const std::vector<std::pair<std::string, double>> cases = {
      {"2 + 3 * 4", 14},
      {"10 - 3 - 2", 5},
      {"-2 ** 2", -4},
      {"2 ** -1", 0.5},
      {"2 ** 3 ** 2", 512},
      {"2 ** -1 * 4", 2},
      {"7 / 2", 3.5},
      {"-7 // 2", -4},
      {"-7 % 3", 2},
      {"7 % -3", -2},
      {"-7.5 // 2", -4},
      {"1 // 0.1", 9},
      {"1 << 2 + 1", 8},
      {"1 | 6 ^ 3 & 5", 7},
      {"~5", -6},
      {"1 < 2 < 2", 0},
      {"3 > 2 >= 2 != 1", 1},
      {"(3 > 2) > 1", 0},
      {"not 1 == 2", 1},
      {"1 | 2 == 3", 1},
      {"0 or 5", 5},
      {"2 and 5", 5},
      {"True or False and False", 1},
      {"1 if 0 else 2 if 0 else 3", 3},
      {"True + True", 2},
      {"0xff + 0b11 + 0o7 + 1_000", 1265},
      {".5e1 + 1. + 25E-2", 6.25},
      {"1e999", kInfinity},
      {"float('-inf')", -kInfinity},
      {"round(2.5)", 2},
      {"lambda = 3; lambda if lambda else 0", 3},
      {"pi", std::numbers::pi},
      {"t = 2; t *= t + 1; t -= 1; t", 5}};
  for (const auto& [code, value] : cases) {
    INFO(code);
    CHECK(Lab().Run(code) == value);
  }
}

TEST_CASE("Code as people save it reads like clean code") {
  CHECK(Lab().Run("\ufeff# café\r\n\tt = (1 +  # one\r\n 2)\r\r  u = t \\\r\n*\u00a02;\n\nu\n") ==
        6);
  CHECK(Must(Parse({"code", " # nothing\n"})).empty());
}

TEST_CASE("Types promote as in eager PyTorch") {
  const std::vector<std::pair<std::string, DType>> cases = {{"bf * 2.5", kBFloat16},
                                                            {"bf + hf", kFloat32},
                                                            {"bf + i", kBFloat16},
                                                            {"u8 + i8", kInt16},
                                                            {"u8 + n", kUint8},
                                                            {"i * eps", kFloat32},
                                                            {"i / j", kFloat32},
                                                            {"exp(i8)", kFloat32},
                                                            {"x + single", kFloat32},
                                                            {"i + single", kFloat64},
                                                            {"flag + flag", kBool},
                                                            {"flag * 2", kInt64},
                                                            {"where(flag, 1, 2.5)", kFloat32},
                                                            {"floor(i8)", kInt8},
                                                            {"table[0] + u8", kUint8},
                                                            {"table[i] + u8", kInt32},
                                                            {"q_idx", kInt64},
                                                            {"silu(hf)", kFloat16},
                                                            {"x < i", kBool},
                                                            {"bf * item(x)", kBFloat16},
                                                            {"i * item(a)", kFloat32},
                                                            {"add(bf, i, alpha=0.5)", kBFloat16},
                                                            {"cast(x, bf16)", kBFloat16}};
  for (const auto& [code, dtype] : cases) {
    INFO(code);
    CHECK(Name(Must(Lab().Compile(code)).dtype) == Name(dtype));
  }
  CHECK(Lab().Run("add(x, u8, alpha=2)", {{"u8", 200}}) == 400);
}

TEST_CASE("A 16-bit float is rounded for a comparison or a cast, and not before") {
  Lab lab;
  CHECK(lab.Run("bf == 3.14", {{"bf", 3.14}}) == 1);
  CHECK(lab.Run("bf + 1 - bf", {{"bf", 256}}) == 1);
  CHECK(lab.Run("bf + 1 == bf", {{"bf", 256}}) == 1);
  CHECK(lab.Run("cast(bf + 1, int32)", {{"bf", 256}}) == 256);
  CHECK(lab.Run("cast(x, float16)", {{"x", 65520}}) == kInfinity);
  CHECK(lab.Run("cast(dtype=bfloat16, input=x) - 256", {{"x", 257}}) == 0);
  CHECK(lab.Run("cast(x, bfloat16, rounding='now') - 256", {{"x", 257}}) == 0);
  CHECK(lab.Run("cast(x, bfloat16, rounding='late') - 256", {{"x", 257}}) == 1);
  CHECK(lab.Run("cast(x, bfloat16, rounding='late') == 256", {{"x", 257}}) == 1);
}

TEST_CASE("A 16-bit float that one use rounds is rounded for all") {
  Lab lab;
  const Lab::Given given = {{"bf", 256}};
  CHECK(lab.Run("(bf + 1) - cast(bf + 1, float32)", given) == 0);
  CHECK(lab.Run("t = bf + 1; t - 256 if t > 0 else 0", given) == 0);
  // Nothing is lost by these, so they leave the rest wide.
  CHECK(lab.Run("bf + 1 - 256 if abs(clamp(-bf, max=0.5)) > 0 else 0", given) == 1);
  CHECK(lab.Run("cast(bf, float32) * 0 + (bf + 1 - 256)", given) == 1);
  // As in eager, a bound or a fill is rounded, even if float16 lacks it.
  CHECK(lab.Run("clamp(abs(hf), min=1e-12) * 1e12") == 0);
  CHECK(lab.Run("where(flag, hf, -1e9) + 1e9 == -inf") == 1);
  // A mod's distances lose no bits to a 16-bit slope.
  CHECK(lab.Run("x + bf * i", {{"bf", 1}, {"i", 257}}) == 257);
}

TEST_CASE("Roundings are chosen for the longest programs, and for long parallel chains") {
  CHECK(Lab().Run("t = bf\n" + Repeat("t = t + 1 if t > 0 else t\n", 3000) + "t == 256",
                  {{"bf", 1}}) == 1);
  std::string code = "a = bf + 0.3; b = cast(cast(a, float32), bfloat16)\n";
  code += Repeat("a = a * 1.3; b = cast(cast(b * 1.3, float32), bfloat16)\n", 20);
  CHECK(Lab().Run(code + "a - b", {{"bf", 1}}) == 0);
}

TEST_CASE("Indices mean int64, and are computed in 32 bits where that is the same") {
  Lab lab;
  CHECK_THAT(lab.Emit("(q_idx - kv_idx < n) & ((q_idx - kv_idx) % 7 == table[q_idx // 3])"),
             !Has("int64"));
  CHECK(lab.Run("q_idx * kv_idx", {{"q_idx", 1 << 20}, {"kv_idx", 1 << 20}}) == 0x1p40);
  const Node& node = lab.graph[Must(lab.Compile("q_idx % 10 - 3")).node];
  CHECK(node.range == Range{-3, 6});
  CHECK(node.depends_on == lab.graph[Must(lab.Compile("q_idx")).node].depends_on);
}

TEST_CASE("Arithmetic on scalars is Python's, in float32 where that rounds alike") {
  CHECK_THAT(Lab().Emit("x * (1 - eps)"), !Has("double"));
  CHECK(Lab().Run("x + (eps + 1 - 1)", {{"eps", 0x1p-40}}) == 0x1p-40);
}

TEST_CASE("Names and comments never reach the generated code") {
  CHECK(Lab().Emit("first = x * 2 # */ int\nfirst + y") == Lab().Emit("other=x*2;other+y"));
}

TEST_CASE("An index wraps once, and past that is reported and clamped") {
  Lab lab;
  for (const double i : {-4, -1, 0, 3}) {
    CHECK(lab.Run("grid[i][-1]", {{"i", i}}) == 103 + 4 * (i < 0 ? i + 4 : i));
    CHECK(lab.FaultOf("grid[i, -1] + table[i32]", {{"i", i}, {"i32", i}}).empty());
  }
  for (const double i : {-0x1p63, -0x1p32, -5.0, 4.0, 0x1p32, 0x1p63}) {
    CHECK(lab.Run("table[i]", {{"i", i}}) == (i < 0 ? 100 : 103));
    CHECK_THAT(lab.FaultOf("table[i]", {{"i", i}}), Has("out of range for dimension 0 of `table`"));
    CHECK_THAT(lab.FaultOf("grid[0, i32]", {{"i32", i}}), Has("dimension 1 of `grid`"));
  }
  lab.scope.clamp_indices = true;
  CHECK(lab.graph.IsZero(Must(lab.Compile("table[i]")).faults));
  CHECK_THAT(lab.FaultOf("nothing[0]"), Has("`nothing` is looked up, but is empty"));
}

TEST_CASE("A fault counts only where it can reach the result") {
  const Lab::Given given = {{"i", 9}};
  for (const char* code :
       {"table[i] if i < 4 else 0", "where(j == 0, 0, i // j)", "i < 4 and table[i] > 0",
        "(table[i] > 0) & (i < 4)", "(i % j == 0) | (j == 0)", "t = i // j; i", "j and i // j"}) {
    INFO(code);
    CHECK(Lab().FaultOf(code, given).empty());
  }
  for (const char* code : {"table[i] if i > 4 else 0", "where(table[i] > 0, 1, 1)", "i // j * 0",
                           "(table[i] < 0) & (i // j > 0)", "(i > 4) & (table[i] < 0)",
                           "silu(table[i // j])", "i ** (n - 1)", "clamp(u8, max=n + 300)"}) {
    INFO(code);
    CHECK(!Lab().FaultOf(code, given).empty());
  }
  CHECK(Lab().FaultOf("\n1 + i // j") == "code, line 2, column 7: an integer is divided by zero");
  Lab lab;
  CHECK(lab.graph.IsZero(Must(lab.Compile("i // (q_idx + 1) + x // y")).faults));
}

TEST_CASE("More checks than a mask has bits are all still reported") {
  std::string code = "0";
  for (int k = 0; k < 40; ++k) code += fmt::format(" + i // (j - {})", k);
  for (int k = 0; k < 40; ++k) CHECK(!Lab().FaultOf(code, {{"j", k}}).empty());
  CHECK(Lab().FaultOf(code, {{"j", 40}}).empty());
}

TEST_CASE("An error shows the place, the line and the nearest name") {
  CHECK(Lab().Error("t = 1\r\n\tt + kv_indx") ==
        "code, line 2, column 6: unknown name `kv_indx`; did you mean `kv_idx`?\n"
        "   t + kv_indx\n"
        "       ^");
  CHECK(Lab().Error(Repeat("x + ", 5000) + "$" + Repeat("é", 5000)).size() < 400);
}

TEST_CASE("A mistake is told with its cure") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "no expression"},
      {"t = x", "end in a bare expression"},
      {"x\n+ y", "never used"},
      {"(x + 1", "never closed"},
      {"x +", "expected a value"},
      {"x y", "expected an operator"},
      {"x if y", "expected `else`"},
      {"x && y", "write `and`"},
      {"torch.exp(x)", "`exp(x)`"},
      {"return x", "no `return`"},
      {"lambda b, h: b", "its colon"},
      {"table[1:2]", "no slices"},
      {"table[0] = 1", "plain name"},
      {"x \u2212 1", "use ASCII alone"},
      {"1.0f", "no suffix"},
      {"010", "start with 0"},
      {"0x", "not a number"},
      {"99999999999999999999", "does not fit"},
      {"10 ** 20", "more than an int64"},
      {"1 << 64", "more than an int64"},
      {"sigmod(x)", "did you mean `sigmoid`"},
      {"exp(x, y)", "too many"},
      {"pow(x)", "lacks its `exponent`"},
      {"clamp(x, low=1)", "no parameter `low`"},
      {"clamp(x, 1, min=1)", "twice"},
      {"clamp(x)", "needs `min`"},
      {"clamp(u8, 0, 300)", "does not fit uint8"},
      {"threshold(u8, 300.5, 1)", "does not fit uint8"},
      {"threshold(i8, 300, 1)", "does not fit int8"},
      {"add(i8, i8, alpha=300)", "does not fit int8"},
      {"add(i, j, alpha=2.0)", "float `alpha`"},
      {"sub(i, 1, alpha=eps)", "float `alpha`"},
      {"gelu(x, approximate='fast')", "\"tanh\""},
      {"cast(x, flaot32)", "float32"},
      {"cast(x, float16, rounding='up')", "\"late\""},
      {"exp('x')", "not text"},
      {"'x", "quote"},
      {"x < 1 & y > 2", "bracket the comparisons"},
      {"1 - flag", "cannot take a bool"},
      {"-flag", "cannot take a bool"},
      {"i ** -1", "negative power"},
      {"where(x, 1, 2)", "bool condition"},
      {"f8 * 2", "cast(x, float32)"},
      {"grid + 1", "grid[i, j]"},
      {"grid[i]", "has 2 dimensions"},
      {"table[i / 2]", "use `//`"},
      {"x[0]", "cannot be indexed"},
      {"index(0)", "no meaning here"},
      {std::string("x\0", 2), "no meaning here"}};
  for (const auto& [code, cure] : cases) CHECK_THAT(Lab().Error(code), Has(cure));
}

TEST_CASE("Code works up to the limits, and is refused past them") {
  CHECK(Lab().Run("x" + Repeat(" + y", kMaxOperations), {{"y", 1}}) == kMaxOperations);
  CHECK(Lab().Run(Repeat("i = i + 1\n", kMaxOperations) + "i") == kMaxOperations);
  CHECK(Lab().Run(Repeat("(", kMaxNesting) + "7" + Repeat(")", kMaxNesting)) == 7);
  CHECK_THAT(Lab().Error("x" + Repeat(" + y", kMaxOperations + 1)),
             Has("limit of 10000 operations"));
  CHECK_THAT(Lab().Error(Repeat("t = x\n", 1'000'000)), Has("limit of 10000 operations"));
  for (const char* opener : {"(", "-", "not ", "exp(", "table[", "x ** ", "x if y else "}) {
    CHECK_THAT(Lab().Error(Repeat(opener, 100'000)), Has("limit of 200 levels"));
  }
}

TEST_CASE("Every function takes any dtypes or refuses them with a message") {
  const std::vector<std::string> values = {"flag", "u8",   "i",  "bf",  "a",
                                           "f8",   "True", "-3", "eps", "None"};
  Lab lab;
  for (const std::string& name : FunctionNames()) {
    int accepted = 0;
    const auto attempt = [&](const std::string& args) {
      const absl::StatusOr<TypedNode> value = lab.Compile(fmt::format("{}({})", name, args));
      if (!value.ok()) return;
      ++accepted;
      if (lab.graph[value->node].dtype != ComputeType(value->dtype)) FAIL(name << ": " << args);
    };
    attempt("'1'");
    for (const std::string& first : values) {
      attempt(first);
      attempt(first + ", int8");
      for (const std::string& second : values) {
        attempt(fmt::format("{}, {}", first, second));
        attempt(fmt::format("{0}, {1}, {0}", first, second));
      }
    }
    INFO(name);
    CHECK(accepted > 0);
  }
}

TEST_CASE("The manual lists every function") {
  const std::string manual = Must(ReadFile(KCD_SOURCE_DIR "/docs/expressions.md", 1 << 20));
  for (const std::string& name : FunctionNames()) {
    INFO(name);
    CHECK((manual.find('`' + name + '`') != std::string::npos ||
           manual.find('`' + name + '(') != std::string::npos));
  }
}

TEST_CASE("Substitution folds what it makes constant") {
  Lab lab;
  const NodeId root = Must(lab.Compile("where(q_idx >= 8, x, y)")).node;
  const NodeId q_idx = lab.scope.variables[13].node;
  const NodeId late = lab.graph.Variable(20, kInt32, {8, 16});
  CHECK(lab.graph.Substitute({&root, 1}, {{q_idx, late}})[0] == lab.scope.variables[0].node);
}

TEST_CASE("Every derivative agrees with finite differences") {
  std::vector<std::string> codes = {"gelu(a, approximate='tanh')", "lerp(a, b, a * b)",
                                    "clamp(a, b, 1)", "a * a if a > b else exp(a) / b", "a ** 3"};
  for (const std::string& name : FunctionNames()) {
    for (const char* args : {"(a)", "(a, b)"}) {
      if (Lab().Compile(name + args).ok()) codes.push_back(name + args);
    }
  }
  constexpr double kStep = 1e-6;
  for (const std::string& code : codes) {
    Lab lab;
    int compared = 0;
    for (const auto& [a, b] : {std::pair{0.3, 0.8}, {-0.7, 0.4}, {2.6, -1.1}, {1.7, 0.6}}) {
      for (const char* name : {"a", "b"}) {
        Lab::Given above = {{"a", a}, {"b", b}};
        Lab::Given below = above;
        const double slope = lab.Slope(code, name, above);
        above[name] += kStep;
        below[name] -= kStep;
        const double expected = (lab.Run(code, above) - lab.Run(code, below)) / (2 * kStep);
        if (std::isnan(expected)) continue;
        INFO(code << " by " << name << " at " << a << ", " << b);
        CHECK(std::abs(slope - expected) < 1e-7);
        ++compared;
      }
    }
    CHECK(compared >= 4);
  }
}

TEST_CASE("Derivatives at kinks are PyTorch's, and a branch that is not taken gives zero") {
  const std::vector<std::pair<std::string, double>> at_zero = {
      {"abs(x)", 0},
      {"relu(x)", 0},
      {"clamp(x, 0, 1)", 1},
      {"clamp(x, -1, 0)", 1},
      {"clamp(y, min=x)", 0},
      {"hardtanh(x, 0, 1)", 0},
      {"maximum(x, y)", 0.5},
      {"minimum(x, x)", 1},
      {"leaky_relu(x, 0.25)", 0.25},
      {"x ** y", 0},
      {"y ** x", 0},
      {"where(x > 0, log(x), 3 * x)", 3},
      {"where(x > 0, sqrt(x) * sqrt(x), 0)", 0},
      {"softplus(x + 1000)", 1},
      {"mish(x + 1000)", 1},
      {"cast(x * 3, bfloat16)", 3},
      {"cast(x, int32) + y", 0}};
  for (const auto& [code, slope] : at_zero) {
    INFO(code);
    CHECK(Lab().Slope(code, "x", {}) == slope);
  }
}

}  // namespace
}  // namespace kcd::expr
