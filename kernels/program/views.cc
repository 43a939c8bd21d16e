#include "kernels/program/views.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "kernels/program/scatter.h"

namespace kcd::program {
namespace {

using expr::Op;

// Whether every element is the same, so that no index map changes the node.
bool IsUniform(const Array& x) { return x.graph->ShapeOf(x.node).empty(); }

expr::Range RangeOf(const Array& x) { return x.graph->nodes()[x.node].range; }

Indexed Identity(int rank) {
  Indexed indexed;
  for (int dim = 0; dim < rank; ++dim) indexed.dims.push_back({.dim = dim});
  return indexed;
}

// `indices` follow `x` among the arguments.
Definition IndexMap(const Array& x, Shape shape, Indexed form, Rule rule,
                    std::span<const Array> indices = {}) {
  const std::vector<SymInt> strides = x.graph->LayoutOf(x);
  std::vector<SymInt> layout(shape.size());
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (form.dims[dim].dim >= 0) layout[form.dims[dim].dim] = strides[dim];
  }
  std::vector<Array> args = {x};
  args.insert(args.end(), indices.begin(), indices.end());
  return {std::move(form), std::move(shape), x.dtype(), std::move(args), {x},
          std::move(rule), std::move(layout)};
}

Array Mapped(Definition definition) {
  const Array x = definition.args[0];
  if (IsUniform(x)) return {x.graph, x.node, definition.shape};
  return x.graph->Define(std::move(definition), RangeOf(x));
}

// That of a view, if eager could take one, and else that of a contiguous copy.
std::vector<SymInt> ReshapedLayout(const Array& x, const Shape& shape) {
  const std::vector<int64_t> strides = Examples(x.graph->LayoutOf(x));
  std::vector<SymInt> layout(shape.size());
  if (IsEmpty(shape)) return layout;
  // A run is neighbouring dimensions of `x` that step through memory as one.
  int from = x.rank();
  int64_t run_stride = 0;
  int64_t run_size = 1;
  int64_t taken = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    const int64_t size = shape[dim].example();
    if (taken == run_size) taken = run_size = 1;
    while (run_size < taken * size) {
      if (x.shape[--from].Is(1)) continue;
      if (run_size == 1) run_stride = strides[from];
      if (strides[from] != run_stride * run_size)
        return DenseLayout(shape, AllDimensions(shape.size()));
      run_size *= x.shape[from].example();
    }
    layout[dim] = run_stride * taken;
    taken *= size;
  }
  return layout;
}

// The gradient of a slice of something whose size along `dim` is `size`.
Array Unslice(Array g, int dim, SymInt start, SymInt step, SymInt size) {
  const Array zero = g.Constant(0);
  if (step > 1) {
    // Each element takes its place in a run of `step`. The runs of slices that interleave then
    // coincide, and one split of the frame serves them all. What passes the end is a gap.
    const SymInt place = Known(start % step);
    Shape spread = g.shape;
    spread[dim] = spread[dim] * step;
    g = Reshape(Pad(Unsqueeze(g, dim + 1), dim + 1, place, Known(step - 1 - place), zero), spread);
    start = start - place;
    if (start + spread[dim] > size) g = Slice(g, dim, 0, Known(size - start));
  }
  return Pad(g, dim, Known(start), Known(size - start - g.shape[dim]), zero);
}

Array ProductGradient(const Array& g, const Array& x, std::span<const int> dims) {
  const Array zero = x.Constant(0);
  const Array one = x.Constant(1);
  const Array is_zero = Equal(x, zero);
  const Array factor = Where(is_zero, one, x);
  // With a zero among the others, the product of those is still their zero times the rest.
  const Array others_zero = Sum(is_zero.As(x.dtype()), dims) - is_zero.As(x.dtype());
  const Array zeros = Where(is_zero, x, zero);
  const Array of_zeros = Where(Equal(others_zero, one), Sum(zeros, dims) - zeros, zero);
  const Array rest = Fold(expr::Fold::kProd, factor, dims) / factor;
  return g * Where(Equal(others_zero, zero), rest, rest * of_zeros);
}

Array FoldGradient(const Folded& fold, const Array& x, const Array& g, const Array& result) {
  using enum expr::Fold;
  switch (fold.kind) {
    case kSum:
      return x.With(g.node);
    case kProd:
      return ProductGradient(g, x, fold.dims);
    case kMax:
    case kMin: {
      // Equal extremes share it.
      const Array chosen = Equal(x, result).As(x.dtype());
      return g / Sum(chosen, fold.dims) * chosen;
    }
    case kAny:
    case kAll:
    case kArgMax:
    case kArgMin:
      break;
  }
  throw std::logic_error("a fold that gives no float was differentiated");
}

bool IsBroadcastAlong(const Array& x, int dim) {
  const Shape& own = x.graph->ShapeOf(x.node);
  const int at = dim - (x.rank() - static_cast<int>(own.size()));
  return at < 0 || own[at].Is(1);
}

// The sum of `where(arange(n) == k, a, 0)` along n, where k and a do not vary along it, has one
// term at most. It is in the gradient of every loss that picks a class.
std::optional<Array> SumOfOneHot(const Array& x, int dim) {
  const expr::Graph& nodes = x.graph->nodes();
  const expr::Node choice = nodes[x.node];
  if (choice.op != Op::kSelect || !nodes.IsZero(choice.arg[2])) return std::nullopt;
  const expr::Node test = nodes[choice.arg[0]];
  if (test.op != Op::kEq || !IsBroadcastAlong(x.With(choice.arg[1]), dim)) return std::nullopt;
  const Shape shape = Kept(x.shape, {&dim, 1});
  for (const int side : {0, 1}) {
    const Array pick{x.graph, test.arg[1 - side], shape};
    NodeId place = test.arg[side];
    while (nodes[place].op == Op::kCast && nodes[place].dtype == DType::kInt64)
      place = nodes[place].arg[0];
    if (place != Coordinates(*x.graph, x.shape[dim], 0, x.rank() - dim).node ||
        !IsBroadcastAlong(x.With(pick.node), dim)) {
      continue;
    }
    const Array is_inside =
        Apply(Op::kAnd, Apply(Op::kLe, pick.Constant(0), pick),
              Apply(Op::kLt, pick, x.graph->Integer(x.shape[dim]).As(pick.dtype())));
    return Where(is_inside, pick.With(choice.arg[1]), x.Constant(0));
  }
  return std::nullopt;
}

// A sum along `dim` as elementwise work, if its terms are made of one-hot and broadcast values.
std::optional<Array> SumInClosedForm(const Array& x, int dim, int depth = 0) {
  if (IsBroadcastAlong(x, dim)) {
    return Array{x.graph, x.node, Kept(x.shape, {&dim, 1})} * Count(x, {&dim, 1});
  }
  const expr::Node node = x.graph->nodes()[x.node];
  if (node.op != Op::kAdd || depth > 2) return SumOfOneHot(x, dim);
  const std::optional<Array> left = SumInClosedForm(x.With(node.arg[0]), dim, depth + 1);
  const std::optional<Array> right = SumInClosedForm(x.With(node.arg[1]), dim, depth + 1);
  return left && right ? std::optional(*left + *right) : std::nullopt;
}

Definition Unchanged(const Array& value) {
  return IndexMap(value, value.shape, Identity(value.rank()),
                  [](const Array& g, const Array&, size_t) { return g; });
}

}  // namespace

Array Arange(TensorGraph& graph, SymInt count) {
  const DType dtype = IndexType(count);
  if (count.Is(1)) return {&graph, graph.nodes().Int(dtype, 0), {count}};
  return graph.Define({.form = Iota{}, .shape = {count}, .dtype = dtype}, {.min = 0});
}

Array Coordinates(TensorGraph& graph, SymInt count, int dim, int rank) {
  Shape shape(rank, 1);
  shape[dim] = count;
  return Reshape(Arange(graph, count), shape);
}

Array Count(const Array& x, std::span<const int> dims) {
  SymInt count = 1;
  for (const int dim : dims) count = count * x.shape[dim];
  return x.graph->Integer(count).As(x.dtype());
}

Array Reshape(const Array& x, const Shape& shape) {
  // Broadcasting adds leading dimensions of size 1 by itself.
  if (shape.size() >= x.shape.size() && Same(std::span(shape).last(x.shape.size()), x.shape) &&
      !IsEmpty(shape)) {
    return {x.graph, x.node, shape};
  }
  const Rule rule = [from = x.shape](const Array& g, const Array&, size_t) {
    return Reshape(g, from);
  };
  return Mapped({Reshaped{}, shape, x.dtype(), {x}, {x}, rule, ReshapedLayout(x, shape)});
}

Array Unsqueeze(const Array& x, int dim) {
  Shape shape = x.shape;
  shape.insert(shape.begin() + dim, 1);
  return Reshape(x, shape);
}

Array Squeeze(const Array& x, std::span<const int> dims) {
  Shape shape = x.shape;
  for (size_t i = dims.size(); i-- > 0;) shape.erase(shape.begin() + dims[i]);
  return Reshape(x, shape);
}

Array Permute(const Array& x, std::span<const int> order) {
  if (std::ranges::is_sorted(order)) return x;
  Indexed form = Identity(x.rank());
  Shape shape;
  std::vector<int> inverse(order.size());
  for (int dim = 0; dim < x.rank(); ++dim) {
    form.dims[order[dim]].dim = inverse[order[dim]] = dim;
    shape.push_back(x.shape[order[dim]]);
  }
  return Mapped(IndexMap(x, shape, form, [inverse](const Array& g, const Array&, size_t) {
    return Permute(g, inverse);
  }));
}

Array Slice(const Array& x, int dim, SymInt start, SymInt count, SymInt step) {
  if (Same(count, x.shape[dim])) return x;
  if (count.Is(0) || count.Is(1)) step = 1;
  Indexed form = Identity(x.rank());
  form.dims[dim].start = start;
  form.dims[dim].step = step;
  Shape shape = x.shape;
  shape[dim] = count;
  const SymInt size = x.shape[dim];
  return Mapped(IndexMap(x, shape, form, [=](const Array& g, const Array&, size_t) {
    return Unslice(g, dim, start, step, size);
  }));
}

Array Flip(const Array& x, int dim) {
  if (x.shape[dim].Is(0) || x.shape[dim].Is(1)) return x;
  const Array place = Coordinates(*x.graph, x.shape[dim], dim, x.rank());
  const Array index = x.graph->Integer(x.shape[dim] - 1).As(place.dtype()) - place;
  Indexed form = Identity(x.rank());
  form.dims[dim] = {.arg = 1};
  Definition definition =
      IndexMap(x, x.shape, form, [=](const Array& g, const Array&, size_t) { return Flip(g, dim); },
               {&index, 1});
  definition.layout = x.graph->LayoutOf(x);
  return Mapped(std::move(definition));
}

Array Join(std::span<const Array> parts, int dim) {
  TensorGraph& graph = *parts[0].graph;
  std::vector<Array> args;
  std::vector<SymInt> starts;
  Shape shape = parts[0].shape;
  shape[dim] = 0;
  expr::Range range = RangeOf(parts[0]);
  for (const Array& part : parts) {
    if (part.shape[dim].Is(0)) continue;
    args.push_back(part);
    starts.push_back(std::exchange(shape[dim], shape[dim] + part.shape[dim]));
    range = {std::min(range.min, RangeOf(part).min), std::max(range.max, RangeOf(part).max)};
  }
  if (args.empty()) return parts[0];
  const auto is_first = [&](const Array& part) { return part.node == args[0].node; };
  if (args.size() == 1 || (IsUniform(args[0]) && std::ranges::all_of(args, is_first))) {
    return {&graph, args[0].node, shape};
  }
  const Rule rule = [=](const Array& g, const Array&, size_t i) {
    return Slice(g, dim, starts[i], args[i].shape[dim]);
  };
  const auto varied = std::ranges::find_if_not(args, IsUniform);
  std::vector<SymInt> layout =
      DenseLayout(shape, MemoryFormatOf(varied == args.end() ? args[0] : *varied));
  return graph.Define({Joined{dim}, shape, args[0].dtype(), args, args, rule, std::move(layout)},
                      range);
}

Array Pad(const Array& x, int dim, SymInt before, SymInt after, const Array& fill) {
  std::array parts = {x.With(fill.node), x, x.With(fill.node)};
  parts[0].shape[dim] = before;
  parts[2].shape[dim] = after;
  return Join(parts, dim);
}

Indexed IndexedBy(const std::vector<Coordinate>& from, std::vector<Array>& args) {
  Indexed form;
  for (const Coordinate& coordinate : from) {
    form.dims.push_back(
        {.dim = coordinate.dim, .arg = coordinate.index ? static_cast<int>(args.size()) : -1});
    if (coordinate.index) args.push_back(*coordinate.index);
  }
  return form;
}

Array Gather(const Array& x, const Shape& shape, const std::vector<Coordinate>& from) {
  Definition definition{.shape = shape, .dtype = x.dtype(), .args = {x}, .sources = {x}};
  definition.form = IndexedBy(from, definition.args);
  definition.rule = [from, source = x.shape](const Array& g, const Array&, size_t) {
    return Scatter(g, source, from);
  };
  return Mapped(std::move(definition));
}

Array Scan(const Array& x, int dim, bool from_end) {
  if (x.shape[dim].Is(1) || IsEmpty(x.shape) || x.graph->nodes().IsZero(x.node)) return x;
  const Folded form{expr::Fold::kSum,
                    {dim},
                    from_end ? fused::Folded::Form::kSuffix : fused::Folded::Form::kPrefix};
  const Rule rule = [=](const Array& g, const Array&, size_t) { return Scan(g, dim, !from_end); };
  return x.graph->Define({form, x.shape, x.dtype(), {x}, {x}, rule, x.graph->LayoutOf(x)});
}

Array Fold(expr::Fold kind, const Array& x, std::span<const int> dims) {
  const Shape shape = Kept(x.shape, dims);
  expr::Graph& nodes = x.graph->nodes();
  if (kind == expr::Fold::kAny && nodes.IsZero(x.node)) return {x.graph, x.node, shape};
  Folded form{kind};
  Array terms = x;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (std::ranges::count(dims, dim) == 0 || x.shape[dim].Is(1)) continue;
    if (kind == expr::Fold::kAny && !x.shape[dim].Is(0) && IsBroadcastAlong(x, dim)) {
      terms.shape[dim] = 1;
      continue;
    }
    form.dims.push_back(dim);
  }
  const bool gives_position = expr::Info(kind).gives_position;
  if (form.dims.empty()) return gives_position ? x.With(nodes.Int(DType::kInt64, 0)) : terms;
  const Rule rule = [form, x](const Array& g, const Array& result, size_t) {
    return FoldGradient(form, x, g, result);
  };
  if (kind == expr::Fold::kSum && form.dims.size() == 1 && !IsEmpty(x.shape)) {
    if (const auto value = SumInClosedForm(x, form.dims[0])) return WithGradient(*value, {x}, rule);
  }
  const DType dtype = gives_position ? DType::kInt64 : x.dtype();
  return x.graph->Define({form, shape, dtype, {terms}, {x}, rule, x.graph->LayoutOf(x)});
}

Array Sum(const Array& x, std::span<const int> dims) { return Fold(expr::Fold::kSum, x, dims); }

Array Mean(const Array& x, std::span<const int> dims) { return Sum(x, dims) / Count(x, dims); }

Array SumTo(const Array& x, const Shape& shape) {
  const int extra = x.rank() - static_cast<int>(shape.size());
  std::vector<int> dims;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim < extra || shape[dim - extra].Is(1)) dims.push_back(dim);
  }
  return Reshape(Sum(x, dims), shape);
}

Array WithGradient(const Array& value, std::vector<Array> sources, Rule rule) {
  Definition definition = IndexMap(value, value.shape, Identity(value.rank()), std::move(rule));
  definition.sources = std::move(sources);
  return value.graph->Define(std::move(definition), RangeOf(value));
}

Array Bare(Array value) {
  while (const Definition* definition = value.graph->DefinitionOf(value.node)) {
    const Indexed* indexed = definition->As<Indexed>();
    if (!indexed || !Same(definition->shape, definition->args[0].shape)) break;
    for (int dim = 0; dim < std::ssize(indexed->dims); ++dim) {
      if (indexed->dims[dim].dim != dim) return value;
    }
    value.node = definition->args[0].node;
  }
  return value;
}

Array Stored(const Array& value) {
  Definition definition = Unchanged(value);
  definition.is_stored = true;
  return Mapped(std::move(definition));
}

Array Leaf(const Array& value, int number) {
  Definition definition = Unchanged(value);
  definition.sources.clear();
  definition.leaf = number;
  return value.graph->Define(std::move(definition));
}

Array LaidOut(const Array& value, std::span<const int> order) {
  Definition definition = Unchanged(value);
  definition.layout = DenseLayout(value.shape, order);
  return Mapped(std::move(definition));
}

std::vector<int> MemoryFormatOf(const Array& x) {
  std::vector<int> order = AllDimensions(x.shape.size());
  if (x.rank() != 4 && x.rank() != 5) return order;
  std::vector<int> channels_last = order;
  std::ranges::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  return x.graph->OrderOf(x) == channels_last ? channels_last : order;
}

}  // namespace kcd::program
