#include "kernels/program/products.h"

#include <algorithm>
#include <array>

#include "kernels/program/call.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using Result = absl::StatusOr<TypedNode>;

// Null unless the node is a view that takes no indices.
const Definition* ViewAt(const TensorGraph& graph, NodeId node) {
  const Definition* definition = graph.DefinitionOf(node);
  const bool is_view = definition && !definition->is_stored && definition->args.size() == 1 &&
                       (definition->As<Reshaped>() || definition->As<Indexed>());
  return is_view ? definition : nullptr;
}

Array Transposed(const Array& x) {
  std::vector<int> order = AllDimensions(x.shape.size());
  std::swap(order.rbegin()[0], order.rbegin()[1]);
  return Permute(x, order);
}

// A variable of its own, which can be stored if it is no view of memory that suits the kernel.
Array Operand(const Array& x, DType dtype) {
  return WithGradient(CastBeforeViews(x, dtype), {}, nullptr);
}

Shape Followed(Shape shape, std::initializer_list<SymInt> more) {
  shape.insert(shape.end(), more);
  return shape;
}

// As torch.matmul. The result is in the dtype that `dtype` is computed in.
absl::StatusOr<Array> Matmul(Array a, Array b, DType dtype) {
  if (a.rank() == 0 || b.rank() == 0) return InvalidArgument("needs tensors with dimensions");
  const SymInt terms = a.shape.back();
  if (!Same(terms, b.shape[std::max(b.rank() - 2, 0)])) {
    return InvalidArgument("cannot multiply shapes {} and {}, whose inner sizes differ",
                           Text(a.shape), Text(b.shape));
  }
  const auto batch_of = [](const Array& x) {
    return Shape(x.shape.begin(), x.shape.end() - std::min(x.rank(), 2));
  };
  KCD_ASSIGN_OR_RETURN(const Shape batch, CheckedBroadcast(batch_of(a), batch_of(b)));
  Shape shape = batch;
  if (a.rank() > 1) shape.push_back(a.shape.rbegin()[1]);
  if (b.rank() > 1) shape.push_back(b.shape.back());
  KCD_RETURN_IF_ERROR(CheckShape(shape));
  if (a.rank() == 1) a = Unsqueeze(a, 0);
  b = b.rank() == 1 ? Unsqueeze(b, 0) : Transposed(b);

  // With one matrix on the right, the batch is only more rows.
  const bool is_flat = b.rank() == 2;
  const SymInt count = is_flat ? 1 : Known(Product(batch));
  const auto in_three = [&](Array x, bool is_spread) {
    const SymInt side = x.shape.rbegin()[1];
    if (!is_spread) return Reshape(x, {1, side, terms});
    x.shape = Followed(batch, {side, terms});
    return Reshape(x, {count, is_flat ? Known(Product(batch) * side) : side, terms});
  };
  const Array product = Multiply(in_three(a, true), in_three(b, !is_flat), dtype);
  return LaidOut(Reshape(product.As(expr::ComputeType(dtype)), shape), AllDimensions(shape.size()));
}

Result ProductCall(Call& c, std::string_view other, bool turns) {
  const TypedNode& a = c.Value("input");
  const TypedNode& b = c.Value(other);
  const DType dtype = a.dtype;
  if (!IsFloat(dtype) || SizeOf(dtype) == 1 || b.dtype != dtype) {
    return InvalidArgument("needs floats of one dtype of 16 bits or more, not {} and {}; cast them",
                           Name(dtype), Name(b.dtype));
  }
  Array right = c.ArrayOf(b);
  if (turns && right.rank() != 2)
    return InvalidArgument("needs a matrix for `weight`, not shape {}", Text(right.shape));
  KCD_ASSIGN_OR_RETURN(const Array product,
                       Matmul(c.Input(), turns ? Transposed(right) : right, dtype));
  const NodeId faults = c.builder().Join(c.AnyFault(c.FaultsOf(a)), c.AnyFault(c.FaultsOf(b)));
  TypedNode result = c.Result(product, dtype, faults);
  result.exact = expr::IsStorageOnly(dtype);
  return result;
}

}  // namespace

Array CastBeforeViews(const Array& x, DType dtype) {
  const Definition* view = ViewAt(*x.graph, x.node);
  if (view == nullptr || x.dtype() == dtype) return x.As(dtype);
  return x.With(x.graph
                    ->Define({.form = view->form,
                              .shape = view->shape,
                              .dtype = dtype,
                              .args = {CastBeforeViews(view->args[0], dtype)},
                              .layout = view->layout})
                    .node);
}

NodeId Viewed(const TensorGraph& graph, NodeId node, bool in_order) {
  while (const Definition* view = ViewAt(graph, node)) {
    const Array& source = view->args[0];
    if (in_order && view->As<Indexed>() && Bare(source.With(node)).node == node) break;
    if (in_order && !Same(Product(source.graph->ShapeOf(source.node)), Product(view->shape))) break;
    node = source.node;
  }
  return node;
}

Array Multiply(const Array& left, const Array& right, DType dtype) {
  TensorGraph& graph = *left.graph;
  const Shape shape = {left.shape[0], left.shape[1], right.shape[1]};
  const Rule rule = [=](const Array& g, const Array&, size_t i) {
    return i == 0 ? Multiply(g, Transposed(right), dtype)
                  : Multiply(Transposed(g), Transposed(left), dtype);
  };
  const auto is_short = [](SymInt size) { return size.Is(0) || size.Is(1); };
  if (graph.multiplies() && SizeOf(dtype) == 2 && !IsEmpty(shape) &&
      std::ranges::none_of(std::array{shape[1], shape[2], left.shape[2]}, is_short)) {
    return graph.Define({.form = Multiplied{},
                         .shape = shape,
                         .dtype = dtype,
                         .args = {Operand(left, dtype), Operand(right, dtype)},
                         .sources = {left, right},
                         .rule = rule,
                         .layout = DenseLayout(shape, AllDimensions(3))});
  }
  const auto term = [&](const Array& x, int dim) {
    return Unsqueeze(x.As(dtype).As(expr::ComputeType(dtype)), dim);
  };
  const Array sums = Sum(term(left, 2) * term(right, 1), std::array{3});
  return WithGradient(Reshape(sums, shape).As(dtype), {left, right}, rule);
}

void AddProducts(FunctionTable& t) {
  using enum Takes;
  t["matmul"] = {
      expr::TensorRole::kComputes, {{"input", kTensor}, {"other", kTensor}}, 2, [](Call& c) {
        return ProductCall(c, "other", false);
      }};
  t["linear"] = {
      expr::TensorRole::kComputes, {{"input", kTensor}, {"weight", kTensor}}, 2, [](Call& c) {
        return ProductCall(c, "weight", true);
      }};
}

}  // namespace kcd::program
