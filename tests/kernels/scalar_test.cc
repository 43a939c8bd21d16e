// The simplifier, the emitter and the scalar device headers, each against the interpreter.

#include <dlfcn.h>
#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "kernels/expr/emitter.h"
#include "kernels/expr/interpreter.h"
#include "kernels/plan/device_headers.h"
#include "tests/kernels/host_kernel.h"
#include "tests/support/nvrtc.h"
#include "tests/support/test.h"

namespace kcd::expr {
namespace {

using enum DType;
using test::Has;
using test::Must;

constexpr std::array kComputed = {kBool, kUint8, kInt8, kInt16, kInt32, kInt64, kFloat32, kFloat64};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool IsMinOrMax(Op op) {
  return op == Op::kMin || op == Op::kMax || op == Op::kClampMin || op == Op::kClampMax;
}

std::vector<Op> OpsOn(DType dtype) {
  std::vector<Op> ops;
  for (const OpInfo& info : AllOps()) {
    if (!info.is_structural && (info.domain & DomainOf(dtype)) != 0) ops.push_back(info.op);
  }
  return ops;
}

// The edges of a dtype, and random values of every magnitude.
std::vector<Number> Samples(DType dtype) {
  std::mt19937_64 random(static_cast<uint64_t>(dtype));
  std::vector<Number> samples;
  if (!IsFloat(dtype)) {
    const Range all = RangeOf(dtype);
    std::vector<int64_t> values = {0, 1, 2, 3, 7, 8, 31, 32, 63, 64, -1, -2, -7, all.min, all.max};
    while (values.size() < 60) values.push_back(static_cast<int64_t>(random()) >> random() % 64);
    for (const int64_t i : values) samples.push_back(Convert({.i = i}, kInt64, dtype));
    return samples;
  }
  std::vector<double> values = {0,      0.1,   0.5,    1,        1.5,       2,
                                2.5,    37,    80,     148,      65504,     65520,
                                0x1p31, 1e-40, 3.4e38, 0x1p-149, kInfinity, std::nan("")};
  std::uniform_real_distribution<double> unit(-1, 1);
  while (values.size() < 50)
    values.push_back(std::exp2(unit(random) * (values.size() % 2 != 0 ? 127 : 8)));
  for (const double f : values) {
    for (const double sign : {1, -1}) samples.push_back(Convert({.f = sign * f}, kFloat64, dtype));
  }
  return samples;
}

bool Identical(Number a, Number b) {
  return a.i == b.i &&
         (std::isnan(a.f) ? std::isnan(b.f) : a.f == b.f && std::signbit(a.f) == std::signbit(b.f));
}

bool WithinUlps(Number got, Number want, DType dtype, double ulps) {
  if (ulps == 0 || want.f == 0 || !std::isfinite(want.f)) return Identical(got, want);
  const int last_place = dtype == kFloat32 ? std::max(std::ilogb(want.f), -126) - 23
                                           : std::max(std::ilogb(want.f), -1022) - 52;
  return std::abs(got.f - want.f) <= std::ldexp(ulps, last_place);
}

// One generated function for each of `roots`, of the variables 0 and 1.
std::string Functions(const Graph& graph, std::span<const NodeId> roots,
                      const EmitOptions& options) {
  std::string source = Includes(graph) + R"(
    #ifdef __CUDACC__
    #define EXPORT extern "C" __global__
    #else
    #define EXPORT extern "C" [[gnu::visibility("default")]]
    #endif
    namespace kcd {
    struct Number { int64 i; double f; };
  )";
  for (const NodeId root : roots) {
    Emitter emitter(graph, options);
    for (const NodeId id : graph.Reachable({&root, 1})) {
      const Node& node = graph[id];
      if (node.op != Op::kVariable) continue;
      emitter.Bind(id, fmt::format("op::Cast<{}>(in[{}].{})", CType(node.dtype), node.operand,
                                   IsFloat(node.dtype) ? "f" : "i"));
    }
    const std::string body = emitter.Emit({&root, 1});
    source += fmt::format(
        "EXPORT void f{}(const Number* in, Number* out) {{\n{}  out->{}({});\n}}\n", root, body,
        IsFloat(graph[root].dtype) ? "f = op::Cast<double>" : "i = ", emitter.Ref(root));
  }
  return source + "}\n";
}

class HostFunctions {
 public:
  HostFunctions(const Graph& graph, std::vector<NodeId> roots, const EmitOptions& options = {}) {
    std::ranges::sort(roots);
    roots.erase(std::unique(roots.begin(), roots.end()), roots.end());
    void* library = Must(test::CompileForHost(Functions(graph, roots, options)));
    for (const NodeId root : roots) {
      functions_[root] =
          reinterpret_cast<Function>(dlsym(library, fmt::format("f{}", root).c_str()));
    }
  }

  Number operator()(NodeId root, Number a, Number b = {}) const {
    const std::array in = {a, b};
    Number out;
    functions_.at(root)(in.data(), &out);
    return out;
  }

 private:
  using Function = void (*)(const Number*, Number*);
  std::map<NodeId, Function> functions_;
};

std::vector<NodeId> EveryOperation(Graph& graph, std::span<const DType> dtypes) {
  std::vector<NodeId> nodes;
  for (const DType dtype : dtypes) {
    const std::array args = {graph.Variable(0, dtype), graph.Variable(1, dtype)};
    for (const Op op : OpsOn(dtype))
      nodes.push_back(graph.Apply(op, std::span(args).first(Info(op).arity)));
  }
  // The absolute value of a uint8 is itself.
  std::erase_if(nodes, [&](NodeId id) { return IsLeaf(graph[id].op); });
  return nodes;
}

std::vector<NodeId> EveryCast(Graph& graph) {
  std::vector<NodeId> nodes;
  for (int from = 0; from < kDTypeCount; ++from) {
    for (int to = 0; to < kDTypeCount; ++to) {
      if (from != to)
        nodes.push_back(
            graph.Cast(static_cast<DType>(to), graph.Variable(0, static_cast<DType>(from))));
    }
  }
  return nodes;
}

TEST_CASE("Each device operation gives what the interpreter does, in each exact form") {
  Graph graph;
  const std::vector<NodeId> nodes = EveryOperation(graph, kComputed);
  const int form = GENERATE(0, 1, 2);
  const HostFunctions device(graph, nodes, {.no_calls = form == 1, .outline = form == 2});
  for (const NodeId id : nodes) {
    const Op op = graph[id].op;
    const DType dtype = graph[graph[id].arg[0]].dtype;
    const bool rounded_exactly = !IsFloat(graph[id].dtype) || !IsLong(op) || Info(op).divides ||
                                 op == Op::kDiv || op == Op::kSqrt;
    const std::vector<Number> samples = Samples(dtype);
    std::string wrong;
    for (const Number a : samples) {
      for (const Number b : Info(op).arity == 2 ? std::span(samples) : std::span(&a, 1)) {
        const Number want = Evaluate(op, dtype, std::array{a, b});
        const Number got = device(id, a, b);
        // Of two zeros, either may be the larger.
        if (IsMinOrMax(op) && IsFloat(dtype) && got.f == want.f) continue;
        // exp(-x) overflows while the true result is still subnormal.
        if (op == Op::kSigmoid && got.f == 0 && want.f < (dtype == kFloat32 ? 0x1p-127 : 0x1p-1023))
          continue;
        if (WithinUlps(got, want, dtype, rounded_exactly ? 0 : 4)) continue;
        wrong = fmt::format("{} of {} ({} {}, {} {}) is {} {}, not {} {}", Info(op).name,
                            Name(dtype), a.i, a.f, b.i, b.f, got.i, got.f, want.i, want.f);
      }
    }
    INFO(wrong);
    CHECK(wrong.empty());
  }
}

TEST_CASE("Each device cast gives what the interpreter does") {
  Graph graph;
  const std::vector<NodeId> nodes = EveryCast(graph);
  const HostFunctions device(graph, nodes);
  for (const NodeId id : nodes) {
    const DType from = graph[graph.Reachable({&id, 1})[0]].dtype;
    const DType to = graph[id].dtype;
    std::vector<Number> samples = Samples(from);
    if (from == kFloat32 && IsStorageOnly(to)) {
      for (uint32_t code = 0; code < 1 << 20; code += 4) {
        for (const uint32_t bits : {code << 12, (code + 1) << 12, (code << 12) + 1}) {
          samples.push_back({.f = std::bit_cast<float>(bits)});
        }
      }
    }
    INFO(Name(from) << " to " << Name(to));
    CHECK(std::ranges::all_of(
        samples, [&](Number x) { return Identical(device(id, x), Convert(x, from, to)); }));
  }
}

TEST_CASE("Sine and cosine are within two units at every magnitude") {
  Graph graph;
  for (const Op op : {Op::kSin, Op::kCos}) {
    const NodeId node = graph.Apply(op, {graph.Variable(0, kFloat32)});
    const HostFunctions device(graph, {node});
    std::vector<float> angles;
    for (uint32_t bits = 0; bits < 0x7f800000; bits += 20011)
      angles.push_back(-std::bit_cast<float>(bits));
    for (int quarter = 1; quarter < 100'000; ++quarter)
      angles.push_back(static_cast<float>(quarter * M_PI_2));
    CHECK(std::ranges::all_of(angles, [&](float x) {
      return WithinUlps(device(node, {.f = x}), Evaluate(op, kFloat32, std::array{Number{.f = x}}),
                        kFloat32, 2);
    }));
  }
}

TEST_CASE("The approximate forms compute the same functions") {
  Graph graph;
  std::vector<NodeId> nodes = EveryOperation(graph, std::array{kFloat32});
  std::erase_if(nodes, [&](NodeId id) { return !Info(graph[id].op).has_approximate_form; });
  const HostFunctions device(graph, nodes, {.approximate = [](NodeId) { return true; }});
  for (const NodeId id : nodes) {
    for (const double x : {-kInfinity, -88.0, -3.0, 0.0, 0.25, 7.0, kInfinity}) {
      const std::array args = {Number{.f = x}, Number{.f = 3}};
      const Op op = graph[id].op;
      INFO(Info(op).name << " of " << x);
      CHECK(WithinUlps(device(id, args[0], args[1]),
                       Evaluate(op, kFloat32, std::span(args).first(Info(op).arity)), kFloat32,
                       4 + 2 * std::abs(x)));
    }
  }
}

test::Compiled CompileForGpu(const std::string& source, const std::string& target) {
  v1::ModuleInputs inputs;
  inputs.mutable_source()->set_name("scalar.cu");
  inputs.mutable_source()->set_text(source);
  inputs.add_options("--std=c++20");
  AddDeviceHeaders(inputs);
  return Must(test::CompileWithNvrtc(inputs, target));
}

TEST_CASE("Every operation and cast compiles for the oldest GPU without a warning") {
  Graph graph;
  std::vector<NodeId> nodes =
      EveryOperation(graph, std::array{kBool, kUint8, kInt64, kFloat32, kFloat64});
  for (const NodeId cast : EveryCast(graph)) {
    if (graph[graph[cast].arg[0]].op == Op::kVariable && IsFloat(graph[graph[cast].arg[0]].dtype))
      nodes.push_back(cast);
  }
  const EmitOptions options = {.outline = GENERATE(false, true)};
  CHECK_THAT(CompileForGpu(Functions(graph, nodes, options), "sm_75").log, !Has("warning"));
}

TEST_CASE("Each operation compiles alone, with only the headers that are named for it") {
  for (const OpInfo& info : AllOps()) {
    if (info.is_structural) continue;
    CAPTURE(info.name);
    Graph graph;
    std::vector<NodeId> nodes;
    for (const DType dtype : {kBool, kInt32, kFloat32, kFloat64}) {
      if ((info.domain & DomainOf(dtype)) == 0) continue;
      const std::array args = {graph.Variable(0, dtype), graph.Variable(1, dtype)};
      nodes.push_back(graph.Apply(info.op, std::span(args).first(info.arity)));
    }
    CHECK_THAT(CompileForGpu(Functions(graph, nodes, {}), "sm_90a").log, !Has("warning"));
  }
}

TEST_CASE("On request, no float32 or integer operation compiles to a call or uses the stack") {
  Graph graph;
  std::vector<NodeId> nodes = EveryOperation(graph, std::array{kInt32, kInt64, kFloat32});
  nodes.push_back(graph.Apply(Op::kMod, {graph.Variable(0, kInt64), graph.Int(kInt64, -1000)}));
  // The cubin names each routine that is called: the compiler's own, and those of kcd::op.
  const auto calls = [](const test::Compiled& compiled) {
    return compiled.image.find("__internal") != std::string::npos ||
           compiled.image.find("_ZN3kcd2op") != std::string::npos;
  };
  const bool approximate = GENERATE(false, true);
  const test::Compiled compiled = CompileForGpu(
      Functions(graph, nodes,
                {.approximate = [&](NodeId) { return approximate; }, .no_calls = true}),
      "sm_90a");
  CHECK(!calls(compiled));
  const std::string& log = compiled.log;
  size_t without_stack = 0;
  for (size_t at = 0; (at = log.find(" 0 bytes stack frame", at + 1)) != std::string::npos;)
    ++without_stack;
  CHECK(without_stack == nodes.size());
  for (const Op op : {Op::kDiv, Op::kSin}) {
    const NodeId node = *std::ranges::find(nodes, op, [&](NodeId id) { return graph[id].op; });
    CHECK(calls(CompileForGpu(Functions(graph, {&node, 1}, {}), "sm_90a")));
  }
}

// A graph of exactly rounded operations, with each node's value as worked out with no simplifying.
struct RandomGraph {
  RandomGraph(uint64_t seed, int size) : random(seed) {
    for (int number = 0; number < 2; ++number) {
      const DType dtype = Pick(std::array{kInt32, kInt64, kInt64, kUint8, kFloat32});
      inputs[number] = Pick(Samples(dtype));
      Range range;
      if (!IsFloat(dtype) && std::abs(static_cast<double>(inputs[number].i)) < 0x1p62) {
        range = {inputs[number].i - Pick(std::array{0, 1, 40}),
                 inputs[number].i + Pick(std::array{1, 9, 1 << 30})};
      }
      values.emplace_back(graph.Variable(number, dtype, range), inputs[number]);
    }
    while (std::ssize(values) < size) Grow();
  }

  template <class Items>
  typename Items::value_type Pick(const Items& items) {
    return items[random() % items.size()];
  }

  std::pair<NodeId, Number> Argument(DType dtype) {
    if (random() % 4 == 0) {
      const int64_t i =
          Pick(std::array<int64_t, 11>{0, 1, -1, 2, 3, 8, -5, 31, 40, 1 << 30, int64_t{1} << 40});
      return {graph.Int(dtype, i), Convert({.i = i}, kInt64, dtype)};
    }
    auto [node, value] = Pick(values);
    const DType via = random() % 4 == 0 ? static_cast<DType>(random() % kDTypeCount) : dtype;
    value = Convert(Convert(value, graph[node].dtype, via), via, dtype);
    return {graph.Cast(dtype, graph.Cast(via, node)), value};
  }

  void Grow() {
    const DType dtype = random() % 2 == 0 ? kInt64 : Pick(kComputed);
    std::vector<Op> ops = OpsOn(dtype);
    // The sign of a NaN, or of the larger of two zeros, is not defined.
    std::erase_if(ops, [&](Op op) {
      return IsFloat(dtype) &&
             ((Info(op).domain == kFloats && op != Op::kDiv) || IsMinOrMax(op) || op == Op::kPow);
    });
    ops.push_back(Op::kSelect);
    const Op op = Pick(ops);
    std::vector<NodeId> nodes;
    std::vector<Number> args;
    for (int i = 0; i < Info(op).arity; ++i) {
      const auto [node, value] = Argument(op == Op::kSelect && i == 0 ? kBool : dtype);
      nodes.push_back(node);
      args.push_back(value);
    }
    values.emplace_back(graph.Apply(op, nodes), Evaluate(op, dtype, args));
  }

  std::vector<NodeId> Nodes() const {
    std::vector<NodeId> nodes;
    nodes.reserve(values.size());
    for (const auto& [node, value] : values) nodes.push_back(node);
    return nodes;
  }

  std::mt19937_64 random;
  Graph graph;
  std::array<Number, 2> inputs;
  std::vector<std::pair<NodeId, Number>> values;
};

TEST_CASE("Simplifying changes no value, and every value is in its node's range") {
  const bool holds = rc::check([](uint64_t seed) {
    for (uint64_t offset = 0; offset < 10; ++offset) {
      const RandomGraph random(seed * 10 + offset, 60);
      const std::vector<NodeId> nodes = random.Nodes();
      const auto leaf = [&](const Node& node) { return random.inputs[node.operand]; };
      const std::vector<Number> results = Interpret(random.graph, nodes, {leaf});
      for (size_t i = 0; i < nodes.size(); ++i) {
        if (!Identical(results[i], random.values[i].second)) return false;
        if (!random.graph[nodes[i]].range.Contains(results[i].i)) return false;
      }
    }
    return true;
  });
  CHECK(holds);
}

TEST_CASE("The code for a random graph gives the graph's values") {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    const RandomGraph random(seed, 150);
    const std::vector<NodeId> nodes = random.Nodes();
    const HostFunctions device(random.graph, nodes, {.no_calls = seed % 2 == 0});
    for (const auto& [node, value] : random.values) {
      INFO("seed " << seed << ", node " << node);
      CHECK(Identical(device(node, random.inputs[0], random.inputs[1]), value));
    }
  }
}

}  // namespace
}  // namespace kcd::expr
