// The functions that slide a window over a tensor: pooling, and `unfold`.

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "kernels/expr/reductions.h"
#include "kernels/program/call.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using enum Takes;
using expr::Op;
using Result = absl::StatusOr<TypedNode>;

// A window of more places than this is folded as a dimension, and not place by place.
constexpr int64_t kMostUnrolled = 16;
constexpr int64_t kMostPlaces = int64_t{1} << 24;

Array And(const Array& a, const Array& b) { return Apply(Op::kAnd, a, b); }
Array Within(const Array& x, const Array& end) {
  return And(Apply(Op::kLe, x.Constant(0), x), Apply(Op::kLt, x, end));
}
Array Clamped(const Array& x, const Array& end) {
  return Apply(Op::kMax, Apply(Op::kMin, x, end - x.Constant(1)), x.Constant(0));
}

// One pooled dimension. Window number w has its place p at w * stride - padding + p * dilation.
struct Axis {
  int dim = 0;
  int64_t places = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  // Of the input, and of the result.
  SymInt size;
  SymInt windows;

  int64_t Extent() const { return (places - 1) * dilation + 1; }
  // The most windows that reach one element.
  int64_t Overlap() const { return (Extent() + stride - 1) / stride; }
};

// Some places of every window: one, or all of them along a further, last dimension.
struct Taps {
  Array elements;
  // False in the padding, where an element is that of the nearest place inside the input.
  Array is_inside;
  // Whether that place is one of the window's own too, so that a maximum may take it again.
  Array is_of_window;
  // Of that place. It counts a window's places, with the last dimension's fastest.
  Array offset;
};

class Pool {
 public:
  // `windows` is the result's shape if that is known, and is else worked out.
  static absl::StatusOr<Pool> Of(Call& c, const Shape& shape, const Shape* windows = nullptr) {
    Pool pool(c.graph(), shape);
    const size_t count = c.Integers("kernel_size").size();
    if (count == 0 || count > shape.size()) {
      return InvalidArgument("needs a `kernel_size` for from 1 to {} last dimensions",
                             shape.size());
    }
    for (const std::string_view name : {"stride", "padding", "dilation"}) {
      if (!c.Has(name) || c.Integers(name).size() == count) continue;
      return InvalidArgument("needs {} items in `{}`, as `kernel_size` has", count, name);
    }
    for (size_t i = 0; i < count; ++i) {
      const auto item = [&](std::string_view name, int64_t otherwise) {
        return c.Has(name) ? c.Integers(name)[i].Specialise() : otherwise;
      };
      Axis axis{static_cast<int>(shape.size() - count + i), item("kernel_size", 1)};
      axis.stride = item("stride", axis.places);
      axis.padding = item("padding", 0);
      axis.dilation = item("dilation", 1);
      axis.size = shape[axis.dim];
      KCD_RETURN_IF_ERROR(pool.Add(axis, c.Flag("ceil_mode"), windows));
    }
    return pool;
  }

  const Shape& result_shape() const { return result_; }
  int64_t places() const { return places_; }
  DType OffsetType() const {
    return places_ <= std::numeric_limits<int8_t>::max() ? DType::kInt8 : DType::kInt32;
  }

  // Folds each window of `term(taps of x)`. Small ones are added up in line.
  Array Fold(expr::Fold kind, const Array& x, const std::function<Array(const Taps&)>& term) const {
    if (places_ > kMostUnrolled) {
      const int last = x.rank();
      const Array offset = Coordinates(*graph_, places_, last, last + 1).As(index_type_);
      const Array terms = term(TapsOf(x, offset, places_));
      return Reshape(program::Fold(kind, Expanded(terms, Widened(result_, places_)), {&last, 1}),
                     result_);
    }
    std::vector<NodeId> terms;
    terms.reserve(places_);
    for (int64_t offset = 0; offset < places_; ++offset)
      terms.push_back(term(TapsOf(x, Int(offset), 0)).node);
    return {graph_, expr::FoldInLine(graph_->nodes(), kind, terms), result_};
  }

  // The gradient of a fold: for each element of the input, the sum over the windows that have it of
  // `share(that window's gradient, the element's offset there, a gather of that window)`.
  using Share =
      std::function<Array(const Array& offset, const std::function<Array(const Array&)>& at)>;
  Array Spread(const Share& share) const {
    int64_t overlap = 1;
    for (const Axis& axis : axes_) overlap *= axis.Overlap();
    if (overlap > kMostUnrolled) {
      const int last = static_cast<int>(shape_.size());
      const Array terms =
          SpreadOne(share, Coordinates(*graph_, overlap, last, last + 1).As(index_type_), overlap);
      return Reshape(Sum(Expanded(terms, Widened(shape_, overlap)), {&last, 1}), shape_);
    }
    std::vector<NodeId> terms;
    terms.reserve(overlap);
    for (int64_t back = 0; back < overlap; ++back)
      terms.push_back(SpreadOne(share, Int(back), 0).node);
    return {graph_, expr::FoldInLine(graph_->nodes(), expr::Fold::kSum, terms), shape_};
  }

  // How many places of each window lie in the input, or with `padded` in it and its padding.
  Array Count(bool padded) const {
    Array count = Int(1);
    for (const Axis& axis : axes_) {
      const int64_t border = padded ? axis.padding : 0;
      const Array start = Along(axis, axis.windows, 0) * Int(axis.stride) - Int(axis.padding);
      const Array end = Apply(Op::kMin, start + Int(axis.places), Int(axis.size + border));
      const bool is_whole = (padded || axis.padding == 0) && !Overhangs(axis, border);
      count = count * (is_whole ? Int(axis.places) : end - Apply(Op::kMax, start, Int(-border)));
    }
    return count;
  }

 private:
  Pool(TensorGraph& graph, const Shape& shape) : graph_(&graph), shape_(shape), result_(shape) {}

  absl::Status Add(Axis axis, bool ceil_mode, const Shape* windows) {
    const auto [least, most] = std::minmax({axis.places, axis.stride, axis.dilation});
    if (least < 1 || most > kMostPlaces || axis.Extent() > kMostPlaces ||
        places_ * axis.places > kMostPlaces) {
      return InvalidArgument(
          "needs a positive size, stride and dilation, and a window of at most 2^24");
    }
    if (axis.padding < 0 || axis.padding > axis.Extent() / 2) {
      return InvalidArgument("needs a `padding` from 0 to half the window, not {}", axis.padding);
    }
    const SymInt room = axis.size + (2 * axis.padding - axis.Extent());
    axis.windows = (room + (ceil_mode ? axis.stride - 1 : 0)) / axis.stride + 1;
    // The last window starts inside the input or its first padding.
    if (ceil_mode) axis.windows = Min(axis.windows, CeilDiv(axis.size + axis.padding, axis.stride));
    if (windows) axis.windows = (*windows)[axis.dim];
    if (axis.windows < 1 || axis.size < 1) {
      return InvalidArgument("has a window of {}, which does not fit dimension {} of {}",
                             axis.Extent(), axis.dim, Text(shape_));
    }
    result_[axis.dim] = axis.windows = Known(axis.windows);
    if (IndexType(axis.size + 4 * kMostPlaces) == DType::kInt64) index_type_ = DType::kInt64;
    places_ *= axis.places;
    axes_.push_back(axis);
    return absl::OkStatus();
  }

  static Shape Widened(Shape shape, int64_t extra) {
    if (extra > 0) shape.emplace_back(extra);
    return shape;
  }
  static Array Expanded(const Array& x, const Shape& shape) { return {x.graph, x.node, shape}; }
  static bool Overhangs(const Axis& axis, int64_t border) {
    return static_cast<bool>((axis.windows - 1) * axis.stride + (axis.Extent() - axis.padding) >
                             axis.size + border);
  }

  Array Int(SymInt value) const { return graph_->Integer(value).As(index_type_); }
  // 0, 1, ... along the axis, in a shape that has a further dimension if `extra` is not 0.
  Array Along(const Axis& axis, SymInt count, int64_t extra) const {
    const int rank = static_cast<int>(shape_.size()) + (extra > 0);
    return Coordinates(*graph_, count, axis.dim, rank).As(index_type_);
  }
  std::vector<Coordinate> Unmoved() const {
    std::vector<Coordinate> from(shape_.size());
    for (int dim = 0; dim < axes_[0].dim; ++dim) from[dim].dim = dim;
    return from;
  }
  // Splits the last digit off a number.
  Array TakeDigit(Array& number, int64_t radix) const {
    const Array quotient = Apply(Op::kFloorDiv, number, Int(radix));
    return std::exchange(number, quotient) - quotient * Int(radix);
  }

  Taps TapsOf(const Array& x, const Array& offset, int64_t extra) const {
    const Array yes{graph_, graph_->nodes().Bool(true)};
    Taps taps{x, yes, yes, offset};
    int64_t weight = 1;
    std::vector<Coordinate> from = Unmoved();
    Array rest = offset;
    for (const Axis& axis : std::views::reverse(axes_)) {
      const Array place = TakeDigit(rest, axis.places) * Int(axis.dilation);
      const Array step = Int(std::exchange(weight, weight * axis.places));
      const bool is_padded = axis.padding > 0 || Overhangs(axis, 0);
      // A slice is read in vectors, whichever dimension is innermost.
      if (const auto known = graph_->nodes().ConstantValue(place.node);
          known && !is_padded && extra == 0) {
        taps.elements =
            Slice(taps.elements, axis.dim, static_cast<int64_t>(*known), axis.windows, axis.stride);
        from[axis.dim].dim = axis.dim;
        continue;
      }
      const Array index =
          Along(axis, axis.windows, extra) * Int(axis.stride) + (place - Int(axis.padding));
      from[axis.dim].index = is_padded ? Clamped(index, Int(axis.size)) : index;
      if (!is_padded) continue;
      const Array is_inside = Within(index, Int(axis.size));
      taps.is_inside = And(taps.is_inside, is_inside);
      if (axis.dilation > 1) taps.is_of_window = And(taps.is_of_window, is_inside);
      taps.offset = taps.offset + (*from[axis.dim].index - index) * step;
    }
    taps.elements = Gather(taps.elements, Widened(result_, extra), from);
    return taps;
  }

  // `back` counts the windows that may reach an element, from the last.
  Array SpreadOne(const Share& share, Array back, int64_t extra) const {
    std::vector<Coordinate> from = Unmoved();
    Array has_it{graph_, graph_->nodes().Bool(true)};
    Array offset = Int(0);
    int64_t weight = 1;
    for (const Axis& axis : std::views::reverse(axes_)) {
      const Array element = Along(axis, axis.size, extra) + Int(axis.padding);
      const Array window =
          Apply(Op::kFloorDiv, element, Int(axis.stride)) - TakeDigit(back, axis.Overlap());
      Array place = element - window * Int(axis.stride);
      has_it = And(has_it, Equal(TakeDigit(place, axis.dilation), Int(0)));
      has_it = And(has_it,
                   And(Within(window, Int(axis.windows)), Apply(Op::kLt, place, Int(axis.places))));
      from[axis.dim].index = Clamped(window, Int(axis.windows));
      offset = offset + place * Int(std::exchange(weight, weight * axis.places));
    }
    const Array term =
        share(offset, [&](const Array& x) { return Gather(x, Widened(shape_, extra), from); });
    return Where(has_it, term, term.Constant(0));
  }

  TensorGraph* graph_;
  Shape shape_;
  Shape result_;
  std::vector<Axis> axes_;
  int64_t places_ = 1;
  DType index_type_ = DType::kInt32;
};

Array Lowest(const Array& x) {
  if (IsFloat(x.dtype())) return x.Constant(-std::numeric_limits<double>::infinity());
  return {x.graph, x.graph->nodes().Int(x.dtype(), expr::RangeOf(x.dtype()).min)};
}

Array Maxima(const Pool& pool, const Array& x) {
  return pool.Fold(expr::Fold::kMax, x, [&](const Taps& taps) {
    return Where(taps.is_of_window, taps.elements, Lowest(x));
  });
}

// As in PyTorch, the first of equal elements is chosen, but the last NaN. They are stored, since
// each is read for several elements of a gradient.
Array Offsets(const Pool& pool, const Array& x) {
  const Array greatest = Maxima(pool, x);
  const Array signed_offsets = pool.Fold(expr::Fold::kMin, x, [&](const Taps& taps) {
    Shape shape = greatest.shape;
    shape.resize(taps.elements.shape.size(), 1);
    const Array offset = taps.offset.As(DType::kInt32);
    const Array none = offset.Constant(static_cast<double>(pool.places()));
    const Array if_number = Where(Equal(taps.elements, Reshape(greatest, shape)), offset, none);
    const Array is_nan = Apply(Op::kNe, taps.elements, taps.elements);
    return Where(taps.is_of_window, Where(is_nan, Apply(Op::kNeg, offset), if_number), none);
  });
  const Array offsets = Apply(Op::kAbs, signed_offsets).As(pool.OffsetType());
  return Stored(LaidOut(offsets, MemoryFormatOf(x)));
}

Array MaximaGradient(const Pool& pool, const Array& g, const Array& offsets) {
  return pool.Spread([&](const Array& offset, const auto& at) {
    return Where(Equal(at(offsets).As(offset.dtype()), offset), at(g), g.Constant(0));
  });
}

// `value` is of the pool's windows of the input, and so has any fault that one of their elements
// has.
Result Pooled(Call& c, const Pool& pool, const Array& value, DType dtype) {
  const Array faults = c.FaultsOf(c.Value("input"));
  const Array any =
      pool.Fold(expr::Fold::kAny, faults, [](const Taps& taps) { return taps.elements; });
  return c.Result(LaidOut(value, MemoryFormatOf(c.Input())), dtype, any.node);
}

// The input as it would be stored, since its elements are compared.
absl::StatusOr<Array> Compared(Call& c) {
  const TypedNode& input = c.Value("input");
  if (input.dtype == DType::kBool) return InvalidArgument("needs numbers, not bools");
  return c.ArrayOf(input).With(c.builder().Cast(input, input.dtype).node);
}

Result MaxPoolCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Array x, Compared(c));
  KCD_ASSIGN_OR_RETURN(const Pool pool, Pool::Of(c, x.shape));
  const Array value = WithGradient(Maxima(pool, x), {x}, [=](const Array& g, const Array&, size_t) {
    return MaximaGradient(pool, g, Offsets(pool, x));
  });
  KCD_ASSIGN_OR_RETURN(TypedNode result, Pooled(c, pool, value, c.Value("input").dtype));
  result.exact = true;
  return result;
}

Result MaxPoolOffsetsCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(const Array x, Compared(c));
  KCD_ASSIGN_OR_RETURN(const Pool pool, Pool::Of(c, x.shape));
  return Pooled(c, pool, Offsets(pool, x), pool.OffsetType());
}

Result MaxPoolBackwardCall(Call& c) {
  const TypedNode& gradient = c.Value("grad");
  const TypedNode& offsets = c.Value("offsets");
  const Array g = c.ArrayOf(gradient);
  Shape shape = c.Integers("input_size");
  KCD_RETURN_IF_ERROR(CheckShape(shape));
  for (SymInt& size : shape) size = Known(size);
  const size_t kept = shape.size() - std::min(shape.size(), c.Integers("kernel_size").size());
  if (!IsFloat(gradient.dtype) || !IsInteger(offsets.dtype) ||
      !Same(c.ArrayOf(offsets).shape, g.shape) || shape.size() != g.shape.size() ||
      !Same(std::span(shape).first(kept), std::span(g.shape).first(kept))) {
    return InvalidArgument("needs floats and integers of one shape, pooled from {}, not {} and {}",
                           Text(shape), Text(g.shape), Text(c.ArrayOf(offsets).shape));
  }
  KCD_ASSIGN_OR_RETURN(const Pool pool, Pool::Of(c, shape, &g.shape));
  const Array spread =
      LaidOut(MaximaGradient(pool, g, c.ArrayOf(offsets)), MemoryFormatOf(c.ArrayOf(offsets)));
  return c.Result(spread, gradient.dtype,
                  c.AnyFault(g.With(c.builder().Join(gradient.faults, offsets.faults))));
}

Result AvgPoolCall(Call& c) {
  const TypedNode& input = c.Value("input");
  if (!IsFloat(input.dtype)) return InvalidArgument("needs floats, not {}", Name(input.dtype));
  const Array x = c.Input();
  KCD_ASSIGN_OR_RETURN(const Pool pool, Pool::Of(c, x.shape));
  const int64_t given = c.Integer("divisor_override", 1).Specialise();
  if (given == 0) return InvalidArgument("cannot divide by a `divisor_override` of 0");
  const bool counts_padding = static_cast<bool>(c.Integer("count_include_pad", 1) != 0);
  const Array divisor = c.Has("divisor_override") ? x.Constant(static_cast<double>(given))
                                                  : pool.Count(counts_padding).As(x.dtype());
  const Array sums = pool.Fold(expr::Fold::kSum, x, [&](const Taps& taps) {
    return Where(taps.is_inside, taps.elements, x.Constant(0));
  });
  const Array value = WithGradient(sums, {x}, [=](const Array& g, const Array&, size_t) {
    return pool.Spread([&](const Array&, const auto& at) { return at(g); });
  });
  return Pooled(c, pool, value / divisor, input.dtype);
}

Result UnfoldCall(Call& c) {
  const int dim = c.Dim("dim");
  Shape shape = c.Input().shape;
  const SymInt size = c.Integer("size");
  const SymInt step = c.Integer("step");
  if (size < 0 || size > shape[dim] || step < 1) {
    return InvalidArgument("needs a positive `step`, and a `size` from 0 to {}",
                           shape[dim].example());
  }
  const DType type = IndexType(Max(shape[dim], step));
  const int rank = c.Input().rank();
  std::vector<Coordinate> from(rank);
  for (int at = 0; at < rank; ++at) from[at].dim = at == dim ? -1 : at;
  shape[dim] = Known((shape[dim] - size) / step + 1);
  shape.push_back(Known(size));
  TensorGraph& graph = c.graph();
  from[dim].index =
      Coordinates(graph, shape[dim], dim, rank + 1).As(type) * graph.Integer(step).As(type) +
      Coordinates(graph, shape[rank], rank, rank + 1).As(type);
  return c.Moved(c.Value("input"), [&](const Array& x) { return Gather(x, shape, from); });
}

}  // namespace

void AddWindows(FunctionTable& t) {
  constexpr Parameter kInput = {"input", kTensor};
  constexpr Parameter kSize = {"kernel_size", kIntegers};
  constexpr Parameter kStride = {"stride", kIntegers};
  constexpr Parameter kPadding = {"padding", kIntegers};
  constexpr Parameter kDilation = {"dilation", kIntegers};
  constexpr Parameter kCeilMode = {"ceil_mode", kInteger};
  const std::vector<Parameter> of_maxima = {kInput, kSize, kStride, kPadding, kDilation, kCeilMode};
  t["max_pool"] = {expr::TensorRole::kComputes, of_maxima, 2, MaxPoolCall};
  t["max_pool_offsets"] = {expr::TensorRole::kComputes, of_maxima, 2, MaxPoolOffsetsCall};
  t["max_pool_backward"] = {expr::TensorRole::kSums,
                            {{"grad", kTensor},
                             {"offsets", kTensor},
                             {"input_size", kIntegers},
                             kSize,
                             kStride,
                             kPadding,
                             kDilation},
                            4,
                            MaxPoolBackwardCall};
  t["avg_pool"] = {expr::TensorRole::kSums,
                   {kInput,
                    kSize,
                    kStride,
                    kPadding,
                    kCeilMode,
                    {"count_include_pad", kInteger},
                    {"divisor_override", kInteger}},
                   2,
                   AvgPoolCall};
  t["unfold"] = {expr::TensorRole::kMoves,
                 {kInput, {"dim", kDim}, {"size", kInteger}, {"step", kInteger}},
                 4,
                 UnfoldCall};
}

}  // namespace kcd::program
