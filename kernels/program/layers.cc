// Softmaxes, norms and losses. Each is one operation, which rounds nothing inside.

#include <limits>
#include <utility>

#include "kernels/program/call.h"
#include "kernels/program/views.h"

namespace kcd::program {
namespace {

using enum Takes;
using expr::Op;
using Dims = std::vector<int>;
using Result = absl::StatusOr<TypedNode>;

constexpr Parameter kInput = {"input", kTensor};

// The operands of one call, in the dtype that it computes in, and the faults that they bring.
class Layer {
 public:
  static absl::StatusOr<Layer> Of(Call& c) {
    const DType dtype = c.Value("input").dtype;
    if (IsFloat(dtype) && SizeOf(dtype) > 1) return Layer(c);
    return InvalidArgument("needs floats of 16 bits or more, not {}; write cast(x, float32) first",
                           Name(dtype));
  }

  const Array& x() const { return x_; }

  // An argument whose shape has been checked, reshaped to broadcast against the input.
  Array Take(const TypedNode& value, const Shape& shape) {
    const TypedNode placed = c_.Moved(value, [&](const Array& x) { return Reshape(x, shape); });
    faults_ = c_.builder().Join(faults_, placed.faults);
    return Wide(placed);
  }
  absl::StatusOr<Array> Number(std::string_view name, double otherwise) {
    if (!c_.Has(name)) return x_.Constant(otherwise);
    if (c_.ArrayOf(c_.Value(name)).rank() > 0)
      return InvalidArgument("needs one number for `{}`", name);
    return Take(c_.Value(name), {});
  }
  // A tensor of `shape`, reshaped to `placed`. Nothing if it is not given.
  absl::StatusOr<std::optional<Array>> Tensor(std::string_view name, const Shape& shape,
                                              const Shape& placed) {
    if (!c_.Has(name)) return std::nullopt;
    if (const Shape own = c_.ArrayOf(c_.Value(name)).shape; !Same(own, shape)) {
      return InvalidArgument("needs a `{}` of shape {}, not {}", name, Text(shape), Text(own));
    }
    return Take(c_.Value(name), placed);
  }
  // `y * weight + bias`, with those that are given.
  absl::StatusOr<Array> Affine(Array y, const Shape& shape, const Shape& placed) {
    KCD_ASSIGN_OR_RETURN(const std::optional<Array> weight, Tensor("weight", shape, placed));
    KCD_ASSIGN_OR_RETURN(const std::optional<Array> bias, Tensor("bias", shape, placed));
    if (weight) y = y * *weight;
    return bias ? y + *bias : y;
  }

  NodeId& faults() { return faults_; }
  // A fault so far reaches all the elements along `dims` of the input, viewed as `shape`.
  void Mix(const Shape& shape, const Dims& dims) {
    const Array any = Fold(expr::Fold::kAny, Reshape(x_.With(faults_), shape), dims);
    faults_ =
        Same(shape, x_.shape) ? any.node : Reshape({x_.graph, any.node, shape}, x_.shape).node;
  }
  void Mix(const Dims& dims) { Mix(x_.shape, dims); }
  TypedNode Finish(const Array& y) { return c_.Result(y, c_.Value("input").dtype, faults_); }

 private:
  explicit Layer(Call& c) : c_(c), x_(Wide(c.Value("input"))), faults_(c.Value("input").faults) {}

  Array Wide(const TypedNode& value) {
    const DType dtype = expr::ComputeType(c_.Value("input").dtype);
    return c_.ArrayOf(value).With(c_.builder().Cast(value, dtype).node);
  }

  Call& c_;
  Array x_;
  NodeId faults_;
};

// A row that is empty has no maximum, and needs none.
Array Greatest(const Array& x, const Dims& dims) {
  return IsEmpty(x.shape) ? x.Constant(0) : Fold(expr::Fold::kMax, x, dims);
}

Array Softmax(const Array& x, const Dims& dims) {
  const Array powers = Apply(Op::kExp, x - Greatest(x, dims));
  // The sum is from 1 to the row's length, so its reciprocal is a normal number.
  const Array value = powers * (x.Constant(1) / Sum(powers, dims));
  return WithGradient(value, {x}, [=](const Array& g, const Array& y, size_t) {
    return y * (g - Sum(g * y, dims));
  });
}

Array LogSoftmax(const Array& x, const Dims& dims) {
  const Array shifted = x - Greatest(x, dims);
  const Array value = shifted - Apply(Op::kLog, Sum(Apply(Op::kExp, shifted), dims));
  return WithGradient(value, {x}, [=](const Array& g, const Array& y, size_t) {
    return g - Apply(Op::kExp, y) * Sum(g, dims);
  });
}

Array LogSumExp(const Array& x, const Dims& dims) {
  const Array most = Greatest(x, dims);
  const Array infinite =
      Equal(Apply(Op::kAbs, most), x.Constant(std::numeric_limits<double>::infinity()));
  const Array shift = Where(infinite, x.Constant(0), most);
  const Array value = Apply(Op::kLog, Sum(Apply(Op::kExp, x - shift), dims)) + shift;
  return WithGradient(value, {x}, [=](const Array& g, const Array& y, size_t) {
    return g * Apply(Op::kExp, x - y);
  });
}

// (x - mean) / sqrt(variance + eps), and that reciprocal root. Each is in the other's gradient.
struct Standardiser {
  Array x;
  Dims dims;
  Array eps;

  // The mean is kept among the elements, so that equal ones give exactly 0, as they do in eager.
  Array Centre() const {
    if (IsEmpty(x.shape)) return Mean(x, dims);
    const Array above = Apply(Op::kMax, Mean(x, dims), Fold(expr::Fold::kMin, x, dims));
    return Apply(Op::kMin, above, Greatest(x, dims));
  }
  Array Centred() const { return x - Centre(); }
  Array Variance() const { return Mean(Centred() * Centred(), dims); }
  Array PlainScale() const { return Apply(Op::kRsqrt, Variance() + eps); }

  Array Scale() const {
    return WithGradient(PlainScale(), {x, eps}, [*this](const Array& g, const Array& r, size_t i) {
      if (i == 1) return SumTo(g * r * r * r * x.Constant(-0.5), {});
      return Apply(Op::kNeg, g * r * r / Count(x, dims)) * Value();
    });
  }
  Array Value() const {
    return WithGradient(Centred() * PlainScale(), {x, eps},
                        [*this](const Array& g, const Array& y, size_t i) {
                          const Array r = Scale();
                          if (i == 1) return SumTo(Sum(g * y, dims) * r * r * x.Constant(-0.5), {});
                          return r * (g - Mean(g, dims) - y * Mean(g * y, dims));
                        });
  }
};

Result SoftmaxCall(Call& c, Array (*formula)(const Array&, const Dims&)) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  layer.Mix(c.Dims("dim"));
  return layer.Finish(formula(layer.x(), c.Dims("dim")));
}

Result LogSumExpCall(Call& c) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  const Dims dims = c.ReducedDims();
  layer.Mix(dims);
  return c.Reduced(layer.Finish(LogSumExp(layer.x(), dims)));
}

// The mean or the variance that the norms use, from the same folds.
Result StatisticCall(Call& c, bool is_mean) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  const Standardiser norm{layer.x(), c.ReducedDims()};
  layer.Mix(norm.dims);
  const Rule rule = [=](const Array& g, const Array&, size_t) {
    const Array share = g / Count(norm.x, norm.dims);
    return is_mean ? norm.x.With(share.node) : (share + share) * (norm.x - Mean(norm.x, norm.dims));
  };
  return layer.Finish(WithGradient(is_mean ? norm.Centre() : norm.Variance(), {norm.x}, rule));
}

Array RootMeanSquareNorm(const Array& x, const Dims& dims, const Array& eps, bool has_range) {
  // On a GPU, eager's mean can be finite where the sum is not, so the terms are divided first. A
  // positive `eps` hides what then underflows.
  const Array one = x.Constant(1);
  const Array count = Apply(Op::kMax, Count(x, dims), one);
  const Array early = has_range ? Apply(Op::kLt, x.Constant(0), eps) : one.As(DType::kBool);
  const Array divided = has_range ? x * Where(early, one / count, one) : x;
  const Array mean = Sum(x * divided, dims) / (has_range ? Where(early, one, count) : count);
  return x * Apply(Op::kRsqrt, mean + eps);
}

Result NormCall(Call& c, bool centres) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  const Array& x = layer.x();
  const Shape& given = c.Integers("normalized_shape");
  if (given.empty() || given.size() > x.shape.size() ||
      !Same(given, std::span(x.shape).last(given.size()))) {
    return InvalidArgument("is given the shape {}, which does not end in {}", Text(x.shape),
                           Text(given));
  }
  Dims dims = AllDimensions(x.shape.size());
  dims.erase(dims.begin(), dims.end() - std::ssize(given));
  const Shape row(x.shape.begin() + dims[0], x.shape.end());
  const double epsilon = x.dtype() == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                      : std::numeric_limits<float>::epsilon();
  KCD_ASSIGN_OR_RETURN(const Array eps, layer.Number("eps", centres ? 1e-5 : epsilon));
  layer.Mix(dims);
  const Array y = centres
                      ? Standardiser{x, dims, eps}.Value()
                      : RootMeanSquareNorm(x, dims, eps, c.Value("input").dtype != DType::kFloat16);
  KCD_ASSIGN_OR_RETURN(const Array result, layer.Affine(y, row, row));
  return layer.Finish(result);
}

// The shape that puts one value for each channel against a tensor of `shape`.
Shape ChannelShape(const Shape& shape) {
  Shape placed(shape.size() - 1, 1);
  placed[0] = shape[1];
  return placed;
}

// `norm * weight + bias`, where those two do not vary along `shared`, which are some of the norm's
// dimensions. All the gradients then come of two sums over these, and so of one pass.
Array Scaled(const Standardiser& norm, const Array& weight, const Array& bias, const Dims& shared) {
  const Rule rule = [=](const Array& g, const Array&, size_t i) {
    const Array y = norm.Value();
    const Array total = Sum(g, shared);
    const Array moment = Sum(g * y, shared);
    if (i >= 2) return i == 2 ? SumTo(moment, weight.shape) : SumTo(total, bias.shape);
    const Array r = norm.Scale();
    const Array weighted_moment = Sum(moment * weight, norm.dims);
    if (i == 1) return SumTo(weighted_moment * r * r * y.Constant(-0.5), {});
    const Array count = Count(norm.x, norm.dims);
    return r *
           (g * weight - Sum(total * weight, norm.dims) / count - y * (weighted_moment / count));
  };
  return WithGradient(norm.Value() * weight + bias, {norm.x, norm.eps, weight, bias}, rule);
}

// Standardises over `dims` of the input viewed as `grouped`, and scales each channel. The channels
// are that shape's dimensions from 1 up to `end`.
Result ChannelNorm(Call& c, const Shape& grouped, const Dims& dims, int end) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  const Shape& shape = layer.x().shape;
  KCD_ASSIGN_OR_RETURN(const Array eps, layer.Number("eps", 1e-5));
  layer.Mix(grouped, dims);
  Shape placed(grouped.begin() + 1, grouped.begin() + end);
  placed.resize(grouped.size() - 1, 1);
  const auto of_channels = [&](std::string_view name, double otherwise) -> absl::StatusOr<Array> {
    KCD_ASSIGN_OR_RETURN(const auto given, layer.Tensor(name, {shape[1]}, ChannelShape(shape)));
    return given ? Reshape(*given, placed) : layer.x().Constant(otherwise);
  };
  KCD_ASSIGN_OR_RETURN(const Array weight, of_channels("weight", 1));
  KCD_ASSIGN_OR_RETURN(const Array bias, of_channels("bias", -0.0));
  Dims shared = dims;
  std::erase_if(shared, [&](int dim) { return dim >= 1 && dim < end; });
  const Array y = Scaled({Reshape(layer.x(), grouped), dims, eps}, weight, bias, shared);
  return layer.Finish(Reshape(y, shape));
}

Result GroupNormCall(Call& c) {
  Shape shape = c.Input().shape;
  const SymInt groups = c.Integer("num_groups");
  if (shape.size() < 2 || static_cast<bool>(groups < 1 || shape[1] % groups != 0)) {
    return InvalidArgument("cannot part dimension 1 of {} into {} groups", Text(shape),
                           groups.example());
  }
  shape[1] = Known(shape[1] / groups);
  shape.insert(shape.begin() + 1, Known(groups));
  Dims dims = AllDimensions(shape.size());
  dims.erase(dims.begin(), dims.begin() + 2);
  return ChannelNorm(c, shape, dims, 3);
}

Result BatchNormCall(Call& c) {
  const Shape shape = c.Input().shape;
  if (shape.size() < 2) return InvalidArgument("needs a batch and channels, not {}", Text(shape));
  Dims dims = AllDimensions(shape.size());
  dims.erase(dims.begin() + 1);
  return ChannelNorm(c, shape, dims, 2);
}

// The losses of classification. Arrays here keep the dimension of the classes.
class Classifier {
 public:
  Classifier(Call& c, Layer& layer)
      : c_(c), layer_(layer), x_(layer.x()), dims_{x_.rank() > 1 ? 1 : 0} {}

  Result Run(bool takes_logits) {
    const std::string_view reduction = c_.Has("reduction") ? c_.Word("reduction") : "mean";
    if (reduction != "none" && reduction != "sum" && reduction != "mean") {
      return InvalidArgument(R"(takes "none", "sum" or "mean" for `reduction`)");
    }
    if (x_.rank() == 0)
      return InvalidArgument("needs a dimension of classes, and is given a 0-d tensor");
    const SymInt classes = x_.shape[dims_[0]];
    KCD_ASSIGN_OR_RETURN(weight_, layer_.Tensor("weight", {classes},
                                                x_.rank() > 1 ? ChannelShape(x_.shape) : x_.shape));
    KCD_ASSIGN_OR_RETURN(smoothing_, layer_.Number("label_smoothing", 0));
    const Array scores = takes_logits ? LogSoftmax(x_, dims_) : x_;
    KCD_RETURN_IF_ERROR(takes_logits && IsFloat(c_.Value("target").dtype) ? OfProbabilities(scores)
                                                                          : OfClasses(scores));
    if (reduction == "none") {
      return c_.Moved(layer_.Finish(losses_), [&](const Array& x) { return Squeeze(x, dims_); });
    }
    const Dims all = AllDimensions(x_.shape.size());
    layer_.faults() = Fold(expr::Fold::kAny, losses_.With(layer_.faults()), all).node;
    Array total = Sum(losses_, all);
    if (reduction == "mean") total = total / (shares_ ? Sum(*shares_, all) : Count(losses_, all));
    return c_.Moved(layer_.Finish(total), [](const Array& x) { return Reshape(x, {}); });
  }

 private:
  bool Smooths() const { return !x_.graph->nodes().IsZero(smoothing_.node); }
  Array Weighted(const Array& x) const { return weight_ ? x * *weight_ : x; }

  absl::Status OfProbabilities(const Array& scores) {
    KCD_ASSIGN_OR_RETURN(std::optional<Array> target, layer_.Tensor("target", x_.shape, x_.shape));
    if (Smooths()) target = *target * (x_.Constant(1) - smoothing_) + smoothing_ / Count(x_, dims_);
    layer_.Mix(dims_);
    losses_ = Apply(Op::kNeg, Sum(Weighted(scores * *target), dims_));
    return absl::OkStatus();
  }

  absl::Status OfClasses(const Array& scores) {
    expr::EagerBuilder& builder = c_.builder();
    const Shape shape = Kept(x_.shape, dims_);
    Shape wanted = x_.shape;
    wanted.erase(wanted.begin() + dims_[0]);
    const TypedNode& given = c_.Value("target");
    if (!IsInteger(given.dtype) || !Same(c_.ArrayOf(given).shape, wanted)) {
      return InvalidArgument("needs integers of shape {} for `target`, not {} of shape {}",
                             Text(wanted), Name(given.dtype), Text(c_.ArrayOf(given).shape));
    }
    const TypedNode ignored = c_.Has("ignore_index") ? c_.Value("ignore_index") : builder.Int(-100);
    if (!IsInteger(ignored.dtype) || c_.ArrayOf(ignored).rank() > 0) {
      return InvalidArgument("needs one integer for `ignore_index`");
    }
    TypedNode target = c_.Moved(given, [&](const Array& x) { return Reshape(x, shape); });
    const Array classes = c_.ArrayOf(target).As(DType::kInt64);
    const Array counts = Apply(Op::kNe, classes, c_.ArrayOf(ignored).As(DType::kInt64));
    target.node = Where(counts, classes, classes.Constant(0)).node;

    layer_.Mix(dims_);
    std::vector<Coordinate> from;
    from.reserve(shape.size());
    for (int dim = 0; dim < x_.rank(); ++dim) from.push_back({.dim = dim == dims_[0] ? -1 : dim});
    KCD_ASSIGN_OR_RETURN(
        from[dims_[0]].index,
        c_.Indices(target, x_.shape[dims_[0]], /*wraps=*/false, "the classes", layer_.faults()));
    const Array zero = x_.Constant(0);
    const Array weight = weight_ ? Gather(x_.With(weight_->node), shape, from) : x_.Constant(1);
    Array picked = Gather(scores, shape, from) * weight;
    if (Smooths()) {
      // A scalar may turn out to be 0, and must then not meet the score of a masked class.
      const Array rest = Where(Equal(smoothing_, zero), zero, Mean(Weighted(scores), dims_));
      picked = picked * (x_.Constant(1) - smoothing_) + rest * smoothing_;
    }
    losses_ = Where(counts, Apply(Op::kNeg, picked), zero);
    shares_ = Where(counts, weight, zero);
    return absl::OkStatus();
  }

  Call& c_;
  Layer& layer_;
  Array x_;
  // That of the classes.
  Dims dims_;
  std::optional<Array> weight_;
  Array smoothing_;
  Array losses_;
  // What each loss counts for in the mean, unless that is 1.
  std::optional<Array> shares_;
};

Result LossCall(Call& c, bool takes_logits) {
  KCD_ASSIGN_OR_RETURN(Layer layer, Layer::Of(c));
  return Classifier(c, layer).Run(takes_logits);
}

}  // namespace

void AddLayers(FunctionTable& t) {
  const auto add = [&](std::string_view name, std::vector<Parameter> parameters, size_t required,
                       Result (*body)(Call&)) {
    t[name] = {expr::TensorRole::kComputes, std::move(parameters), required, body};
  };
  constexpr Parameter kWeight = {"weight", kTensor};
  constexpr Parameter kBias = {"bias", kTensor};
  constexpr Parameter kEps = {"eps", kNumber};
  constexpr Parameter kRow = {"normalized_shape", kIntegers};
  add("softmax", {kInput, {"dim", kDims}}, 2, [](Call& c) { return SoftmaxCall(c, Softmax); });
  add("log_softmax", {kInput, {"dim", kDims}}, 2,
      [](Call& c) { return SoftmaxCall(c, LogSoftmax); });
  add("logsumexp", {kInput, {"dim", kDims}, {"keepdim", kInteger}}, 2, LogSumExpCall);
  add("norm_mean", {kInput, {"dim", kDims}}, 2, [](Call& c) { return StatisticCall(c, true); });
  add("norm_var", {kInput, {"dim", kDims}}, 2, [](Call& c) { return StatisticCall(c, false); });
  add("layer_norm", {kInput, kRow, kWeight, kBias, kEps}, 2,
      [](Call& c) { return NormCall(c, true); });
  add("rms_norm", {kInput, kRow, kWeight, kEps}, 2, [](Call& c) { return NormCall(c, false); });
  add("group_norm", {kInput, {"num_groups", kInteger}, kWeight, kBias, kEps}, 2, GroupNormCall);
  add("batch_norm", {kInput, kWeight, kBias, kEps}, 1, BatchNormCall);
  std::vector<Parameter> loss = {
      kInput, {"target", kTensor}, kWeight, {"ignore_index", kNumber}, {"reduction", kWord}};
  add("nll_loss", loss, 2, [](Call& c) { return LossCall(c, false); });
  loss.push_back({"label_smoothing", kNumber});
  add("cross_entropy", loss, 2, [](Call& c) { return LossCall(c, true); });
}

}  // namespace kcd::program
