// The functions that reduce or scan over any dimensions, and `grad`.

#include "kernels/expr/reductions.h"

#include "kernels/program/call.h"
#include "kernels/program/gradient.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using enum Takes;
using expr::Op;
using Result = absl::StatusOr<TypedNode>;

// The value's own formula guards against overflow, and so would make a needlessly long gradient.
Array WithSpreadGradient(const Array& value, const Array& x, const std::vector<int>& dims,
                         const Array& correction, bool root) {
  return WithGradient(value, {x}, [=](const Array& g, const Array& result, size_t) {
    const Array zero = x.Constant(0);
    const Array freedom = Apply(Op::kMax, Count(x, dims) - correction, zero);
    const Array factor = root ? Where(Equal(result, zero), zero, g / result) : g + g;
    return factor / freedom * (x - Mean(x, dims));
  });
}

Result Reduce(std::string_view name, Call& c) {
  const Array x = c.Input();
  const std::vector<int> dims = c.ReducedDims();
  bool needs_elements = false;
  const expr::Scope::Reducer reducer = {
      .fold = [&](expr::Fold kind, NodeId input) { return Fold(kind, x.With(input), dims).node; },
      .require_elements = [&] { needs_elements = true; },
      .count = Count(x.With(c.graph().Integer(0).node), dims).node};
  std::vector<expr::Argument> args = {{.value = c.Value("input")}};
  TypedNode correction = c.builder().Int(1);
  if (c.Has("correction")) {
    correction = c.Value("correction");
    if (correction.kind != expr::OperandKind::kPythonNumber || correction.shape != 0) {
      return InvalidArgument("needs a number for `correction`, not a tensor");
    }
    args.push_back({.value = correction, .keyword = "correction"});
  }
  const TypedNode folded = expr::CallReduction(c.builder(), reducer, name, args);
  if (!c.builder().status().ok()) return folded;
  for (const int dim : dims) {
    if (!needs_elements || !x.shape[dim].Is(0)) continue;
    return InvalidArgument("has nothing to choose from, since dimension {} has size 0", dim);
  }

  Array value{x.graph, folded.node, Kept(x.shape, dims)};
  if (name == "var" || name == "std") {
    value = WithSpreadGradient(value, x, dims, c.ArrayOf(correction).As(x.dtype()), name == "std");
  }
  TypedNode result = c.Result(value, folded.dtype, folded.faults);
  result.exact = folded.exact;
  return c.Reduced(result);
}

Result CumulativeSum(Call& c) {
  const TypedNode& input = c.Value("input");
  const DType dtype = IsFloat(input.dtype) ? input.dtype : DType::kInt64;
  const Array x = c.Input().As(expr::ComputeType(dtype));
  if (c.Dims("dim").size() > 1) return InvalidArgument("needs one dimension for `dim`");
  if (c.Dims("dim").empty()) return c.Result(x, dtype, input.faults);
  const Array faults = Fold(expr::Fold::kAny, c.FaultsOf(input), c.Dims("dim"));
  return c.Result(LaidOut(Scan(x, c.Dim("dim")), AllDimensions(x.shape.size())), dtype,
                  faults.node);
}

Result KnownCall(Call& c) {
  const TypedNode& value = c.Value("input");
  const Array tensor = c.ArrayOf(c.Value("tensor"));
  const Definition* definition = c.graph().DefinitionOf(tensor.node);
  if (!definition || !definition->As<program::Input>() || definition->dtype != value.dtype ||
      !Same(definition->shape, c.Input().shape)) {
    return InvalidArgument(
        "needs one of the request's tensors for `tensor`, with the value's shape {} and its dtype, "
        "which is not a float of fewer than 32 bits",
        Text(c.Input().shape));
  }
  // A value that is only broadcast to that shape costs nothing to compute.
  if (const NodeId node = Bare(c.Input()).node;
      Same(c.graph().ShapeOf(node), tensor.shape) && !IsEmpty(tensor.shape)) {
    c.context().known[c.builder().offset()] = {node, tensor.node};
  }
  return value;
}

Result Grad(Call& c) {
  const TypedNode& of = c.Value("input");
  NodeId variable = of.node;
  if (expr::IsStorageOnly(of.dtype) && c.graph().nodes()[variable].op == Op::kCast) {
    variable = c.graph().nodes()[variable].arg[0];
  }
  const Definition* definition = c.graph().DefinitionOf(variable);
  const Array input = c.Input().With(variable);
  const bool is_input =
      definition && definition->As<program::Input>() && definition->dtype == of.dtype;
  if (!(is_input || (definition && definition->leaf != 0)) || !IsFloat(of.dtype) ||
      !Same(definition->shape, input.shape)) {
    return InvalidArgument(
        "needs one of the request's float tensors for `input`, or the result of a `detach`");
  }
  const std::vector<TypedNode>& outputs = c.Values("outputs");
  const std::vector<TypedNode>& given = c.Values("grad_outputs");
  if (c.Has("grad_outputs") && given.size() != outputs.size()) {
    return InvalidArgument("is given {} outputs, but {} gradients for them", outputs.size(),
                           given.size());
  }

  std::vector<Array> roots;
  std::vector<Array> seeds;
  // A fault anywhere in an output can have reached any element of the gradient.
  NodeId faults = c.builder().NoFaults();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Array root = c.ArrayOf(outputs[i]);
    const TypedNode seed = given.empty() ? c.builder().Float(1) : given[i];
    if (!IsFloat(outputs[i].dtype)) {
      return InvalidArgument("cannot differentiate {}; its outputs must be floats",
                             Name(outputs[i].dtype));
    }
    if (!Same(c.ArrayOf(seed).shape, root.shape)) {
      return InvalidArgument("needs a gradient of shape {} among `grad_outputs`, not {}",
                             Text(root.shape),
                             given.empty() ? "none" : Text(c.ArrayOf(seed).shape));
    }
    roots.push_back(root);
    seeds.push_back(c.ArrayOf(seed));
    const Array own = root.With(c.builder().Join(outputs[i].faults, seed.faults));
    faults = c.builder().Join(faults, c.AnyFault(own));
  }
  const Array gradient = Gradient(roots, seeds, input);
  return c.Result(LaidOut(gradient, c.graph().OrderOf(input)), of.dtype, faults);
}

}  // namespace

void AddReductions(FunctionTable& t) {
  for (const std::string_view name : expr::ReductionNames()) {
    t[name] = {expr::IsSum(name) ? expr::TensorRole::kSums : expr::TensorRole::kComputes,
               {{"input", kTensor}, {"dim", kDims}, {"keepdim", kInteger}},
               1,
               [name](Call& c) { return Reduce(name, c); }};
  }
  for (const std::string_view name : {"var", "std"}) {
    t[name].parameters.push_back({"correction", kNumber});
  }
  t["cumsum"] = {expr::TensorRole::kSums, {{"input", kTensor}, {"dim", kDims}}, 2, CumulativeSum};
  t["known"] = {
      expr::TensorRole::kMeasures, {{"input", kTensor}, {"tensor", kTensor}}, 2, KnownCall};
  t["grad"] = {expr::TensorRole::kDifferentiates,
               {{"outputs", kTensors}, {"input", kTensor}, {"grad_outputs", kTensors}},
               2,
               Grad};
}

}  // namespace kcd::program
