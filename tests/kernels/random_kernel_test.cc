// Random code over random layouts and dimensions, against the interpreter. The cases tagged [gpu]
// are run by tests/gpu/test_properties.py.

#include <rapidcheck.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iostream>
#include <limits>
#include <numeric>

#include "kernels/expr/compiler.h"
#include "kernels/expr/interpreter.h"
#include "tests/kernels/gpu_kernel.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using enum DType;
using expr::Fold;
using expr::NodeId;
using expr::Number;

// Every operation is rounded exactly, and no float is summed, so there is one right result. Those
// on floats that end a host kernel's loop (fmod, % and //) are among them.
constexpr std::array kElementwise = {"{0} + {1}",
                                     "{0} * {1} - 7",
                                     "where({0} < {1}, {0}, {2})",
                                     "maximum({0}, {1})",
                                     "{0} % (abs({1}) % 9 + 2)",
                                     "fmod({0} * 1.5, 7.25)",
                                     "{0} // 2.5",
                                     "{0} / 3 + {1}",
                                     "cast({0}, int16) ^ 5",
                                     "{0} + index(0)",
                                     "{0} - index(-1)",
                                     "cast(cast({0}, bfloat16), float64)"};
constexpr std::array kFolding = {"amax({0}) + 1",
                                 "amin({0}) + 1",
                                 "sum(cast({0}, int32), broadcast=True)",
                                 "argmax({0}, broadcast=True)",
                                 "argmin({0}, broadcast=True)",
                                 "prod(cast({0}, int64) | 1, broadcast=True)",
                                 "any({0} > 99) + 1",
                                 "all({0} < {1} + 70) + 1"};

enum class Where : uint8_t { kHost, kSimulatedGpu, kGpu };

// A few elements, the last often among them, get values that no other has. Otherwise a kernel could
// skip most of a long row and still find its extremes.
void PlantExtremes(std::mt19937_64& random, const HostTensor& tensor) {
  for (const int value : {-70, 110, -90, 120}) {
    Sizes at = tensor.sizes;
    const bool last = random() % 4 == 0;
    for (int64_t& place : at) place = last ? place - 1 : static_cast<int64_t>(random() % place);
    tensor.Set(at, value);
  }
}

struct Case {
  Case(uint64_t seed, bool reduces, Where where) : random(seed), where(where) {
    // A GPU has other schedules for long rows, and for inputs that lie across each other.
    const uint64_t kind = where == Where::kHost ? 0 : random() % 4;
    const bool crossed = kind == 3;
    if (crossed) {
      sizes = {Pick(Sizes{2, 5, 17}), Pick(Sizes{17, 40, 70}), Pick(Sizes{17, 40})};
    } else if (kind == 2) {
      sizes = {Pick(Sizes{1, 2}), Pick(Sizes{4100, 20000, 20003}), Pick(Sizes{1, 1, 2})};
    } else {
      do {
        sizes.resize(1 + random() % 3);
        for (int64_t& size : sizes) size = Pick(Sizes{1, 2, 5, 17, 40, 70, 600});
      } while (std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies()) > 3000);
    }
    Sizes part(sizes.begin() + static_cast<int>(random() % 2), sizes.end());
    for (int64_t& size : part) size = Pick(Sizes{size, size, size, 1});
    constexpr std::array kTypes = {kUint8, kInt32, kInt64, kBFloat16, kFloat32, kFloat64};
    reduced.resize(sizes.size());
    if (crossed) {
      tensors["x"] = Filled(Pick(kTypes), sizes);
      tensors["y"] = Filled(Pick(kTypes), sizes, {sizes[1] * sizes[2], 1, sizes[1]});
      reduced[0] = reduces;
    } else {
      tensors["x"] = RandomView(random, Pick(kTypes), sizes);
      tensors["y"] = RandomView(random, Pick(kTypes), part);
      for (size_t i = 0; reduces && i < 2; ++i) reduced[random() % sizes.size()] = true;
      if (reduces && kind == 2) reduced[1] = true;
    }
    for (const auto& [name, tensor] : tensors) PlantExtremes(random, tensor);

    std::vector<std::string> names = {"x", "y"};
    for (int line = 0; line < 9; ++line) {
      const std::array args = {random() % 2 == 0 ? names.back() : Pick(names), Pick(names),
                               Pick(names)};
      const char* form = reduces && line % 3 == 1 ? Pick(kFolding) : Pick(kElementwise);
      names.push_back(fmt::format("v{}", line));
      code += fmt::format("{} = {}\n", names.back(),
                          fmt::format(fmt::runtime(form), args[0], args[1], args[2]));
    }
  }

  template <class Items>
  typename Items::value_type Pick(const Items& items) {
    return items[random() % items.size()];
  }

  v1::CompileKernelRequest Request() const {
    v1::CompileKernelRequest request = PointwiseRequest(code, outputs, tensors);
    if (where != Where::kSimulatedGpu) request.set_target(where == Where::kHost ? "host" : "");
    if (std::ranges::count(reduced, true) == 0) return request;
    v1::Reduction& reduction = *request.mutable_reduction();
    reduction.set_code(code);
    reduction.mutable_outputs()->Assign(outputs.begin(), outputs.end());
    reduction.set_keepdim(true);
    for (int dim = 0; dim < std::ssize(sizes); ++dim) {
      if (reduced[dim]) reduction.add_dims(dim);
    }
    return request;
  }

  std::mt19937_64 random;
  Where where;
  Sizes sizes;
  std::vector<bool> reduced;
  HostTensors tensors;
  std::string code;
  std::vector<std::string> outputs = {"v4", "v6", "v7", "v8"};
};

// Goes through a case element by element. Its variables are the coordinates, x, y, and the folds.
class Oracle {
 public:
  explicit Oracle(const Case& given) : case_(given) {
    scope_.coordinates.emplace();
    for (int dim = 0; dim < std::ssize(given.sizes); ++dim) {
      scope_.coordinates->push_back(graph_.Variable(dim, kInt64));
      row_.push_back(given.reduced[dim] ? given.sizes[dim] : 1);
      rows_.push_back(given.reduced[dim] ? 1 : given.sizes[dim]);
    }
    for (const auto& [name, tensor] : given.tensors) {
      const int number = name == "x" ? kX : kY;
      scope_.tensors.push_back({name, number, tensor.dtype, static_cast<int>(tensor.sizes.size()),
                                graph_.Variable(number, tensor.dtype)});
    }
    const auto fold = [this](Fold kind, NodeId input) {
      folds_.emplace_back(kind, input);
      return graph_.Variable(kY + static_cast<int>(folds_.size()),
                             expr::Info(kind).gives_position ? kInt64 : graph_[input].dtype);
    };
    scope_.reducer = {.fold = fold,
                      .require_elements = [] {},
                      .count = graph_.Int(kInt64, 0),
                      .dims = given.reduced};
    const expr::Program program = Must(expr::Parse({"code", given.code}));
    const auto assigned =
        Must(expr::Compiler(graph_, scope_).CompileAssignments(program, given.outputs));
    for (const std::string& name : given.outputs) {
      const expr::TypedNode& value = assigned.at(name);
      outputs_.push_back(graph_.Cast(value.dtype, value.node));
    }
  }

  int CountWrong(const HostTensors& results) {
    int wrong = 0;
    ForEach(rows_, [&](const Sizes& head) {
      folded_.clear();
      for (const auto& [kind, input] : folds_) folded_.push_back(FoldRow(head, kind, input));
      ForRow(head, [&](const Sizes& at, int64_t) {
        const std::vector<Number> expected = Interpret(outputs_, at);
        for (size_t i = 0; i < expected.size(); ++i) {
          const Number got = results.at(case_.outputs[i]).Get(at);
          wrong += got.i != expected[i].i || got.f != expected[i].f;
        }
      });
    });
    return wrong;
  }

 private:
  static constexpr int kX = 8;
  static constexpr int kY = 9;

  // With each element's place in the row, by PyTorch's count.
  void ForRow(const Sizes& head, const std::function<void(const Sizes&, int64_t)>& visit) const {
    ForEach(row_, [&](Sizes at) {
      int64_t position = 0;
      for (size_t dim = 0; dim < at.size(); ++dim) {
        position = position * row_[dim] + at[dim];
        at[dim] += head[dim];
      }
      visit(at, position);
    });
  }

  std::vector<Number> Interpret(std::span<const NodeId> nodes, const Sizes& at) const {
    const auto leaf = [&](const expr::Node& node) {
      if (node.operand < kX) return Number{.i = at[node.operand]};
      if (node.operand > kY) return folded_[node.operand - kY - 1];
      return case_.tensors.at(node.operand == kX ? "x" : "y").Get(at);
    };
    return expr::Interpret(graph_, nodes, {leaf});
  }

  Number FoldRow(const Sizes& head, Fold kind, NodeId input) const {
    std::map<int64_t, Number> values;
    ForRow(head, [&](const Sizes& at, int64_t position) {
      values[position] = Interpret({&input, 1}, at)[0];
    });
    Number total = values[0];
    for (int64_t position = 1; position < std::ssize(values); ++position) {
      total = expr::Evaluate(expr::Info(kind).combine, graph_[input].dtype,
                             std::array{total, values[position]});
    }
    if (!expr::Info(kind).gives_position) return total;
    int64_t first = 0;
    while (values.at(first).i != total.i || values.at(first).f != total.f) ++first;
    return {.i = first};
  }

  const Case& case_;
  expr::Graph graph_;
  expr::Scope scope_;
  // The sizes of a row, and of the set of rows.
  Sizes row_;
  Sizes rows_;
  std::vector<std::pair<Fold, NodeId>> folds_;
  std::vector<Number> folded_;
  std::vector<NodeId> outputs_;
};

// Each case costs a compile, so there are fewer than RapidCheck's hundred.
bool HoldsForRandomCases(Where where, bool reduces, int count) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  params.maxSuccess = count;
  const auto property = [=] {
    const Case given(*rc::gen::noShrink(rc::gen::resize(100, rc::gen::arbitrary<uint64_t>())),
                     reduces, where);
    RC_LOG() << given.Request().DebugString();
    const HostTensors results =
        Must(where == Where::kGpu ? RunOnGpu(given.Request(), given.tensors)
                                  : HostKernel(given.Request()).Run(given.tensors));
    RC_ASSERT(Oracle(given).CountWrong(results) == 0);
  };
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), params);
  if (result.is<rc::detail::SuccessResult>()) return true;
  rc::detail::printResultMessage(result, std::cerr);
  return false;
}

TEST_CASE("A random pointwise kernel gives the interpreter's values on any layouts") {
  CHECK(HoldsForRandomCases(Where::kHost, false, 12));
}

TEST_CASE("A random reduction gives the interpreter's values over any dimensions") {
  CHECK(HoldsForRandomCases(Where::kHost, true, 20));
}

TEST_CASE("A GPU's schedule for a random reduction gives the interpreter's values on the CPU") {
  CHECK(HoldsForRandomCases(Where::kSimulatedGpu, true, 20));
}

TEST_CASE("A GPU's schedule sums a long row's squares about its maximum, beside exponentials") {
  constexpr int64_t kLength = 70001;
  const HostTensors tensors = {{"x", HostTensor::Make(kFloat32, {2, kLength})}};
  double expected = 0;
  for (int i = 0; i < kLength; ++i) {
    for (const int row : {0, 1}) tensors.at("x").Set({row, i}, 10'000'000 + i % 61);
    expected += (i % 61 - 60) * (i % 61 - 60);
  }
  const float least = -std::numeric_limits<float>::infinity();
  std::memcpy(tensors.at("x").At({0, 5}), &least, sizeof(least));
  v1::CompileKernelRequest request = PointwiseRequest("", {}, tensors);
  v1::Reduction& reduction = *request.mutable_reduction();
  reduction.set_code("d = x - amax(x); a = sum(d * d); b = sum(exp(x - amin(x)))");
  for (const char* name : {"a", "b"}) reduction.add_outputs(name);
  reduction.add_dims(1);
  const HostTensors results = Must(HostKernel(request).Run(tensors));
  CHECK(std::abs(results.at("a").Get({1}).f / expected - 1) < 1e-6);
  CHECK(std::isinf(results.at("a").Get({0}).f));
  CHECK(std::isnan(results.at("b").Get({0}).f));
}

TEST_CASE("A random pointwise kernel gives the interpreter's values on a GPU", "[.][gpu]") {
  CHECK(HoldsForRandomCases(Where::kGpu, false, 12));
}

TEST_CASE("A random reduction gives the interpreter's values on a GPU", "[.][gpu]") {
  CHECK(HoldsForRandomCases(Where::kGpu, true, 20));
}

}  // namespace
}  // namespace kcd::test
