// The functions that move elements about: views, joins, gathers and scatters. Each means what
// PyTorch's does.

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/program/call.h"
#include "kernels/program/scatter.h"

namespace kcd::program {
namespace {

using enum Takes;
using Result = absl::StatusOr<TypedNode>;

constexpr Parameter kInput = {"input", kTensor};

Result Moved(Call& c, const std::function<Array(const Array&)>& map) {
  return c.Moved(c.Value("input"), map);
}

absl::StatusOr<Shape> Checked(Shape shape) {
  KCD_RETURN_IF_ERROR(CheckShape(shape));
  for (SymInt& size : shape) size = Known(size);
  return shape;
}

Result ReshapeCall(Call& c) {
  const Shape from = c.Input().shape;
  Shape shape = c.Integers("shape");
  const auto open = std::ranges::find_if(shape, [](SymInt size) { return size.Is(-1); });
  if (open != shape.end()) {
    *open = 1;
    KCD_RETURN_IF_ERROR(CheckShape(shape));
    if (Product(shape) == 0) return InvalidArgument("cannot tell what -1 is beside a size of 0");
    // Sizes that both shapes have cancel, so that equal views of one tensor are seen to be equal.
    Shape rest = from;
    SymInt divisor = 1;
    for (const SymInt size : shape) {
      const auto same = std::ranges::find_if(rest, [&](SymInt own) { return own.Is(size); });
      if (same == rest.end()) divisor = divisor * size;
      if (same != rest.end()) rest.erase(same);
    }
    *open = Product(rest) / divisor;
  }
  KCD_ASSIGN_OR_RETURN(shape, Checked(shape));
  if (!Same(Product(shape), Product(from))) {
    return InvalidArgument("cannot make the shape {} of {}, which has {} elements",
                           Text(c.Integers("shape")), Text(from), Product(from).example());
  }
  return Moved(c, [&](const Array& x) { return Reshape(x, shape); });
}

Result ExpandCall(Call& c) {
  const Shape from = c.Input().shape;
  Shape shape = c.Integers("shape");
  for (size_t back = 1; back <= std::min(from.size(), shape.size()); ++back) {
    if (shape[shape.size() - back].Is(-1)) shape[shape.size() - back] = from[from.size() - back];
  }
  KCD_ASSIGN_OR_RETURN(shape, Checked(shape));
  const absl::StatusOr<Shape> both = CheckedBroadcast(shape, from);
  if (!both.ok() || !Same(*both, shape)) {
    return InvalidArgument("cannot make the shape {} of {}; only a size of 1 can grow", Text(shape),
                           Text(from));
  }
  return Moved(c, [&](const Array& x) { return Array{x.graph, x.node, shape}; });
}

Result PermuteCall(Call& c) {
  if (std::ssize(c.Dims("dims")) != c.Input().rank()) {
    return InvalidArgument("needs each of its tensor's {} dimensions once", c.Input().rank());
  }
  return Moved(c, [&](const Array& x) { return Permute(x, c.Dims("dims")); });
}

Result TransposeCall(Call& c) {
  std::vector<int> order = AllDimensions(c.Input().shape.size());
  std::swap(order[c.Dim("dim0")], order[c.Dim("dim1")]);
  return Moved(c, [&](const Array& x) { return Permute(x, order); });
}

Result SqueezeCall(Call& c) {
  const int dim = c.Dim("dim");
  const Shape shape = c.Input().shape;
  // PyTorch would keep the dimension, and a tensor's rank must not depend on its sizes.
  if (!shape[dim].Is(1))
    return InvalidArgument("needs size 1 in dimension {} of {}", dim, Text(shape));
  return Moved(c, [&](const Array& x) { return Squeeze(x, {&dim, 1}); });
}

Result SliceCall(Call& c) {
  const int dim = c.Dim("dim");
  const SymInt size = c.Input().shape[dim];
  const auto bound = [&](SymInt given) {
    if (given < 0) return given + size < 0 ? SymInt(0) : given + size;
    return given <= size ? given : size;
  };
  const SymInt step = c.Integer("step", 1);
  if (step < 1) return InvalidArgument("needs a `step` of at least 1; to go backwards, use flip");
  const SymInt start = bound(c.Integer("start", 0));
  const SymInt end = bound(c.Integer("end", size));
  const SymInt count = end <= start ? 0 : Known(CeilDiv(end - start, step));
  return Moved(c, [&](const Array& x) { return Slice(x, dim, start, count, step); });
}

Result SelectCall(Call& c) {
  const int dim = c.Dim("dim");
  const SymInt size = c.Input().shape[dim];
  const SymInt given = c.Integer("index");
  const SymInt index = given < 0 ? given + size : given;
  if (index < 0 || index >= size) {
    return InvalidArgument("is given index {} for a dimension of size {}", given.example(),
                           size.example());
  }
  return Moved(c, [&](const Array& x) { return Squeeze(Slice(x, dim, index, 1), {&dim, 1}); });
}

Result FlipCall(Call& c) {
  return Moved(c, [&](Array x) {
    for (const int dim : c.Dims("dims")) x = Flip(x, dim);
    return x;
  });
}

Result RollCall(Call& c) {
  const int dim = c.Dim("dim");
  const SymInt size = c.Input().shape[dim];
  const SymInt shift = Known(c.Integer("shift") % size);
  return Moved(c, [&](const Array& x) {
    const SymInt rest = Known(size - shift);
    return x.With(Join(std::array{Slice(x, dim, rest, shift), Slice(x, dim, 0, rest)}, dim).node);
  });
}

// Copies of each element along `dim` if `inside`, and else of the whole of that dimension.
Result Repeat(Call& c, const TypedNode& value, int dim, SymInt count, bool inside) {
  Shape copies = c.ArrayOf(value).shape;
  Shape shape = copies;
  copies.insert(copies.begin() + dim + inside, count);
  KCD_ASSIGN_OR_RETURN(copies, Checked(copies));
  shape[dim] = Known(shape[dim] * count);
  return c.Moved(value, [&](const Array& x) {
    return LaidOut(Reshape({x.graph, Unsqueeze(x, dim + inside).node, copies}, shape),
                   inside ? MemoryFormatOf(x) : AllDimensions(shape.size()));
  });
}

Result RepeatCall(Call& c) {
  const Shape& counts = c.Integers("repeats");
  Shape shape = c.Input().shape;
  if (counts.size() < shape.size()) {
    return InvalidArgument("needs a count for each of its tensor's {} dimensions", shape.size());
  }
  shape.insert(shape.begin(), counts.size() - shape.size(), 1);
  KCD_ASSIGN_OR_RETURN(TypedNode value,
                       Moved(c, [&](const Array& x) { return Reshape(x, shape); }));
  for (int dim = 0; dim < std::ssize(counts); ++dim) {
    if (counts[dim].Is(1)) continue;
    KCD_ASSIGN_OR_RETURN(value, Repeat(c, value, dim, counts[dim], /*inside=*/false));
  }
  return value;
}

Result Concatenate(Call& c, std::vector<TypedNode> values, int dim) {
  const auto has_first_dtype = [&](const TypedNode& each) { return each.dtype == values[0].dtype; };
  const DType dtype = std::ranges::all_of(values, has_first_dtype) ? values[0].dtype
                                                                   : c.builder().CommonType(values);
  const Shape first = c.ArrayOf(values[0]).shape;
  std::vector<Array> parts;
  std::vector<Array> faults;
  Shape shape = first;
  shape[dim] = 0;
  bool exact = true;
  for (const TypedNode& value : values) {
    const Array part = c.ArrayOf(value);
    if (part.shape.size() != first.size() ||
        !Same(Kept(part.shape, {&dim, 1}), Kept(first, {&dim, 1}))) {
      return InvalidArgument("cannot join the shapes {} and {} along dimension {}", Text(first),
                             Text(part.shape), dim);
    }
    shape[dim] = shape[dim] + part.shape[dim];
    const TypedNode converted = c.builder().Converted(value, dtype);
    parts.push_back(part.With(converted.node));
    faults.push_back(part.With(converted.faults));
    exact = exact && converted.exact;
  }
  KCD_RETURN_IF_ERROR(CheckShape(shape));
  const Array joined = Join(parts, dim);
  TypedNode result = c.Result(joined, dtype, Join(faults, dim).node);
  result.exact = exact;
  return result;
}

Result StackCall(Call& c) {
  const int dim = c.Dim("dim");
  const Shape first = c.ArrayOf(c.Values("tensors")[0]).shape;
  std::vector<TypedNode> values;
  for (const TypedNode& value : c.Values("tensors")) {
    if (!Same(c.ArrayOf(value).shape, first)) {
      return InvalidArgument("needs equal shapes, not {} and {}", Text(first),
                             Text(c.ArrayOf(value).shape));
    }
    values.push_back(c.Moved(value, [&](const Array& x) { return Unsqueeze(x, dim); }));
  }
  return Concatenate(c, std::move(values), dim);
}

Result PadCall(Call& c) {
  const Shape& widths = c.Integers("pad");
  TypedNode value = c.Value("input");
  const int rank = c.Input().rank();
  if (widths.size() % 2 != 0 || std::ssize(widths) > int64_t{2} * rank) {
    return InvalidArgument("needs two widths for each of at most {} last dimensions", rank);
  }
  TypedNode fill = c.Has("value") ? c.Value("value") : c.builder().Int(0);
  if (c.ArrayOf(fill).rank() > 0) return InvalidArgument("needs one number for `value`");
  fill = c.builder().Cast(c.builder().Fitted(fill, value.dtype), value.dtype);
  for (size_t i = 0; i < widths.size(); i += 2) {
    const int dim = rank - 1 - static_cast<int>(i / 2);
    const SymInt size = c.ArrayOf(value).shape[dim];
    // A negative width cuts elements off.
    const auto added = [](SymInt width) { return width > 0 ? Known(width) : 0; };
    const SymInt start = added(0 - widths[i]);
    const SymInt kept = size - start - added(0 - widths[i + 1]);
    if (kept < 0)
      return InvalidArgument("cuts more off dimension {} than its {}", dim, size.example());
    const auto border = [&](SymInt width) {
      Array part = c.ArrayOf(value).With(fill.node);
      part.shape[dim] = added(width);
      return c.Result(part, fill.dtype, fill.faults);
    };
    const TypedNode middle =
        c.Moved(value, [&](const Array& x) { return Slice(x, dim, start, Known(kept)); });
    const bool exact = value.exact;
    KCD_ASSIGN_OR_RETURN(value,
                         Concatenate(c, {border(widths[i]), middle, border(widths[i + 1])}, dim));
    value.exact = exact;
  }
  return value;
}

// Which elements of a tensor some indices name.
struct Picks {
  // Of the elements that are picked.
  Shape shape;
  std::vector<Coordinate> from;
  NodeId faults = -1;
};

Result Gathered(Call& c, const TypedNode& value, const Picks& picks) {
  KCD_RETURN_IF_ERROR(CheckShape(picks.shape));
  TypedNode result =
      c.Moved(value, [&](const Array& x) { return Gather(x, picks.shape, picks.from); });
  result.faults = c.builder().Join(result.faults, picks.faults);
  return result;
}

// The first elements of a value, as many as `shape` has in each dimension but `whole`.
TypedNode Corner(Call& c, const TypedNode& value, const Shape& shape, int whole) {
  return c.Moved(value, [&](Array x) {
    for (int dim = 0; dim < x.rank(); ++dim) {
      if (dim != whole) x = Slice(x, dim, 0, shape[dim]);
    }
    return x;
  });
}

// As `gather` has them, in the input's Corner.
absl::StatusOr<Picks> PicksAlong(Call& c, std::string_view what) {
  const int dim = c.Dim("dim");
  const Shape source = c.Input().shape;
  Picks picks{c.ArrayOf(c.Value("index")).shape, {}, c.builder().NoFaults()};
  for (int at = 0; at < std::ssize(source); ++at) {
    if (picks.shape.size() != source.size() ||
        (at != dim && static_cast<bool>(picks.shape[at] > source[at]))) {
      return InvalidArgument(
          "is given an index of shape {} for a tensor of shape {}; it needs as many dimensions, "
          "none larger but for `dim`",
          Text(picks.shape), Text(source));
    }
    picks.from.push_back({.dim = at == dim ? -1 : at});
  }
  KCD_ASSIGN_OR_RETURN(picks.from[dim].index, c.Indices(c.Value("index"), source[dim],
                                                        /*wraps=*/false, what, picks.faults));
  return picks;
}

// The dimensions from `first` on, one for each index, give way to the indices' broadcast shape.
absl::StatusOr<Picks> PicksAt(Call& c, const Shape& source, int first,
                              std::span<const TypedNode> indices, bool wraps,
                              std::string_view name) {
  Shape together;
  for (const TypedNode& index : indices) {
    KCD_ASSIGN_OR_RETURN(together, CheckedBroadcast(together, c.ArrayOf(index).shape));
  }
  const int end = first + static_cast<int>(indices.size());
  Picks picks{{source.begin(), source.begin() + first},
              std::vector<Coordinate>(source.size()),
              c.builder().NoFaults()};
  picks.shape.insert(picks.shape.end(), together.begin(), together.end());
  picks.shape.insert(picks.shape.end(), source.begin() + end, source.end());
  for (int dim = 0; dim < std::ssize(source); ++dim) {
    Coordinate& from = picks.from[dim];
    if (dim < first) from.dim = dim;
    if (dim >= end) from.dim = dim + static_cast<int>(picks.shape.size() - source.size());
    if (dim < first || dim >= end) continue;
    const TypedNode index = c.Moved(indices[dim - first], [&](const Array& x) {
      Shape placed = x.shape;
      placed.resize(placed.size() + source.size() - end, 1);
      return Reshape(x, placed);
    });
    KCD_ASSIGN_OR_RETURN(from.index,
                         c.Indices(index, source[dim], wraps,
                                   fmt::format("dimension {} of {}", dim, name), picks.faults));
  }
  return picks;
}

Result GatherCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Picks picks, PicksAlong(c, "`gather`'s dimension"));
  return Gathered(c, Corner(c, c.Value("input"), picks.shape, c.Dim("dim")), picks);
}

Result IndexSelectCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Picks picks,
                       PicksAt(c, c.Input().shape, c.Dim("dim"), c.Values("index"),
                               /*wraps=*/false, "`index_select`'s tensor"));
  return Gathered(c, c.Value("input"), picks);
}

// The input plus `terms` at the places of `picks`, which lie in its first `corner` elements.
Result Added(Call& c, const TypedNode& terms, const Picks& picks, const Shape& corner) {
  const TypedNode& input = c.Value("input");
  if (terms.dtype != input.dtype || input.dtype == DType::kBool) {
    return InvalidArgument("needs numbers of one dtype, not {} and {}", Name(input.dtype),
                           Name(terms.dtype));
  }
  const Array x = c.Input();
  const DType wide = SizeOf(x.dtype()) < 4 ? DType::kInt32 : x.dtype();
  Array sums = Scatter(c.ArrayOf(terms).As(wide), corner, picks.from);
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (!Same(corner[dim], x.shape[dim]))
      sums = Pad(sums, dim, 0, Known(x.shape[dim] - corner[dim]), sums.Constant(0));
  }
  const NodeId faults =
      c.AnyFault(c.ArrayOf(terms).With(c.builder().Join(terms.faults, picks.faults)));
  return c.Result(x + sums.As(x.dtype()), input.dtype, c.builder().Join(input.faults, faults));
}

Result ScatterAddCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Picks picks, PicksAlong(c, "`scatter_add`'s dimension"));
  const Shape given = c.ArrayOf(c.Value("src")).shape;
  if (!std::ranges::equal(picks.shape, given,
                          [](SymInt a, SymInt b) { return static_cast<bool>(a <= b); })) {
    return InvalidArgument(
        "is given an index of shape {} for a `src` of shape {}; it needs as many "
        "dimensions, and none larger",
        Text(picks.shape), Text(given));
  }
  Shape corner = picks.shape;
  corner[c.Dim("dim")] = c.Input().shape[c.Dim("dim")];
  return Added(c, Corner(c, c.Value("src"), picks.shape, -1), picks, corner);
}

Result IndexAddCall(Call& c) {
  const Shape shape = c.Input().shape;
  KCD_ASSIGN_OR_RETURN(const Picks picks, PicksAt(c, shape, c.Dim("dim"), c.Values("index"),
                                                  /*wraps=*/false, "`index_add`'s tensor"));
  if (const Shape given = c.ArrayOf(c.Value("source")).shape; !Same(given, picks.shape)) {
    return InvalidArgument("needs a `source` of shape {}, not {}", Text(picks.shape), Text(given));
  }
  return Added(c, c.Value("source"), picks, shape);
}

// Each call in the code gives a tensor of its own, as in PyTorch.
Result DetachCall(Call& c) {
  const int number = static_cast<int>(c.builder().offset()) + 1;
  return Moved(c, [&](const Array& x) { return IsFloat(x.dtype()) ? Leaf(x, number) : x; });
}

Result SizeCall(Call& c) {
  const Array size = c.graph().Integer(c.Input().shape[c.Dim("dim")]);
  return c.builder().Leaf(size.node, DType::kInt64, expr::OperandKind::kPythonNumber);
}

Result ArangeCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Shape shape, Checked({c.Integer("end")}));
  return c.Result(Arange(c.graph(), shape[0]), DType::kInt64, c.builder().NoFaults());
}

}  // namespace

Result LookUp(Call& call, std::string_view name, const TypedNode& table,
              std::span<const TypedNode> indices) {
  if (const int rank = call.ArrayOf(table).rank(); std::ssize(indices) > rank) {
    return InvalidArgument("has {} dimensions, but is given {} indices", rank, indices.size());
  }
  KCD_ASSIGN_OR_RETURN(const Picks picks, PicksAt(call, call.ArrayOf(table).shape, 0, indices,
                                                  /*wraps=*/true, fmt::format("`{}`", name)));
  return Gathered(call, table, picks);
}

void AddViews(FunctionTable& t) {
  const auto add = [&](std::string_view name, std::vector<Parameter> parameters, size_t required,
                       Result (*body)(Call&)) {
    t[name] = {expr::TensorRole::kMoves, std::move(parameters), required, body};
  };
  add("size", {kInput, {"dim", kDim}}, 2, SizeCall);
  t["size"].role = expr::TensorRole::kMeasures;
  add("arange", {{"end", kInteger}}, 1, ArangeCall);
  add("reshape", {kInput, {"shape", kIntegers}}, 2, ReshapeCall);
  add("expand", {kInput, {"shape", kIntegers}}, 2, ExpandCall);
  add("permute", {kInput, {"dims", kDims}}, 2, PermuteCall);
  add("transpose", {kInput, {"dim0", kDim}, {"dim1", kDim}}, 3, TransposeCall);
  add("squeeze", {kInput, {"dim", kDim}}, 2, SqueezeCall);
  add("unsqueeze", {kInput, {"dim", kNewDim}}, 2,
      [](Call& c) { return Moved(c, [&](const Array& x) { return Unsqueeze(x, c.Dim("dim")); }); });
  add("slice", {kInput, {"dim", kDim}, {"start", kInteger}, {"end", kInteger}, {"step", kInteger}},
      2, SliceCall);
  add("select", {kInput, {"dim", kDim}, {"index", kInteger}}, 3, SelectCall);
  add("flip", {kInput, {"dims", kDims}}, 2, FlipCall);
  add("roll", {kInput, {"shift", kInteger}, {"dim", kDim}}, 3, RollCall);
  add("repeat", {kInput, {"repeats", kIntegers}}, 2, RepeatCall);
  add("repeat_interleave", {kInput, {"repeats", kInteger}, {"dim", kDim}}, 3, [](Call& c) {
    return Repeat(c, c.Value("input"), c.Dim("dim"), c.Integer("repeats"), /*inside=*/true);
  });
  add("pad", {kInput, {"pad", kIntegers}, {"value", kNumber}}, 2, PadCall);
  add("cat", {{"tensors", kTensors}, {"dim", kDim}}, 1, [](Call& c) -> Result {
    if (c.ArrayOf(c.Values("tensors")[0]).rank() == 0) {
      return InvalidArgument("cannot join 0-d tensors; use stack");
    }
    return Concatenate(c, c.Values("tensors"), c.Dim("dim"));
  });
  add("stack", {{"tensors", kTensors}, {"dim", kNewDim}}, 1, StackCall);
  add("gather", {kInput, {"dim", kDim}, {"index", kTensor}}, 3, GatherCall);
  add("index_select", {kInput, {"dim", kDim}, {"index", kTensor}}, 3, IndexSelectCall);
  add("scatter_add", {kInput, {"dim", kDim}, {"index", kTensor}, {"src", kTensor}}, 4,
      ScatterAddCall);
  add("index_add", {kInput, {"dim", kDim}, {"index", kTensor}, {"source", kTensor}}, 4,
      IndexAddCall);
  t["scatter_add"].role = t["index_add"].role = expr::TensorRole::kSums;
  add("contiguous", {kInput}, 1, [](Call& c) {
    return Moved(c, [](const Array& x) { return LaidOut(x, AllDimensions(x.shape.size())); });
  });
  add("detach", {kInput}, 1, DetachCall);
}

}  // namespace kcd::program
