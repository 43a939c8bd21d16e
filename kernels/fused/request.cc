#include "kernels/fused/request.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"
#include "kernels/expr/compiler.h"
#include "kernels/fused/outputs.h"
#include "kernels/fused/schedule.h"
#include "kernels/fused/shape.h"
#include "proto/support/kind.h"

namespace kcd::fused {
namespace {

// The graph's variables are the coordinates, the tensors' elements, and then these.
constexpr int kFirstElement = kMaxRank;
constexpr int kPosition = kFirstElement + kMaxOperands;
constexpr int kCount = kPosition + 1;

class Reader {
 public:
  Reader(const v1::CompileKernelRequest& request, const Operands& operands,
         const expr::Program& program, PlanBuilder& plan, Problem& problem)
      : reduction_(request.has_reduction() ? &request.reduction() : nullptr),
        names_(OutputNames(request)),
        operands_(operands),
        program_(program),
        plan_(plan),
        scope_{.clamp_indices = request.clamp_indices()},
        problem_(problem) {}

  absl::Status Run() {
    const char* outputs = reduction_ ? "reduction.outputs" : "pointwise.outputs";
    KCD_RETURN_IF_ERROR(At(outputs, CheckOutputNames(names_, operands_)));
    KCD_RETURN_IF_ERROR(At(outputs, AddInputs()));
    KCD_ASSIGN_OR_RETURN(sizes_, BroadcastSizes(broadcast_, plan_));
    AddCoordinates();
    if (reduction_) KCD_RETURN_IF_ERROR(At("reduction.dims", AddReducer()));

    expr::Compiler compiler(body_.graph, scope_);
    KCD_ASSIGN_OR_RETURN(const auto assigned, compiler.CompileAssignments(program_, names_));
    KCD_RETURN_IF_ERROR(At("reduction.code", CheckFolds()));
    body_.faults = body_.row_faults = body_.graph.Int(DType::kInt32, 0);
    for (const std::string& name : names_) {
      KCD_RETURN_IF_ERROR(At(outputs, AddOutput(name, assigned)));
    }
    if (body_.HasFaults()) problem_.captures.AddFaults(compiler.faults());
    body_.OrderFolds();
    AddInputStreams();
    if (!reduction_) {
      problem_.is_reduced.resize(rank());
      problem_.order = DimensionOrder({streams_[0].tensor, 1}, rank());
    }
    return absl::OkStatus();
  }

 private:
  bool IsReduced(int dim) const { return reduction_ && scope_.reducer->dims[dim]; }
  int rank() const { return static_cast<int>(sizes_.size()); }
  bool IsOutput(const std::string& name) const {
    return std::find(names_.begin(), names_.end(), name) != names_.end();
  }

  // Adds the tensors that a launch must pass: those that are read, then those changed in place.
  absl::Status AddInputs() {
    for (const ScalarSpec& spec : operands_.scalars) {
      problem_.captures.Add(plan_.Scalar(spec), scope_);
      if (!program_.Reads(spec.name))
        plan_.Warn(fmt::format("the scalar `{}` is never used", spec.name));
    }
    for (const TensorSpec& spec : operands_.tensors) {
      if (!IsOutput(spec.name)) AddInput(spec);
    }
    const std::string* first_new = nullptr;
    for (const std::string& name : names_) {
      const TensorSpec* spec = operands_.FindTensor(name);
      if (spec != nullptr && program_.LooksUp(name)) {
        return InvalidArgument(
            "`{}` is looked up while other threads write it; give the output another name", name);
      }
      // With nothing else to give the result a shape, the caller's output does.
      const bool gives_shape = spec != nullptr && broadcast_.empty() && !spec->shape.empty();
      if (spec == nullptr || !(program_.Reads(name) || gives_shape)) {
        if (first_new == nullptr) first_new = &name;
        continue;
      }
      // A launch returns tensors in the plan's order, and a new one's size comes from these.
      if (first_new != nullptr) {
        return InvalidArgument("`{}` is written in place, so list it before {}", name,
                               Quoted(*first_new));
      }
      AddInput(*spec);
      plan_.WriteInPlace(tensors_.back());
    }
    return absl::OkStatus();
  }

  void AddInput(const TensorSpec& spec) {
    const PlanTensor& tensor = tensors_.emplace_back(plan_.Input(spec));
    expr::Scope::Tensor& named = problem_.captures.Add(tensor, scope_);
    const bool read = program_.Reads(spec.name);
    const bool table = program_.LooksUp(spec.name);
    if (table && !read) return;
    // It is loaded as a look-up is, and so does not vary along a row.
    if (reduction_ && spec.shape.empty() && !IsOutput(spec.name)) return;
    if (!table && !IsOutput(spec.name)) replaceable_.push_back(&tensor);
    if (!read && !IsOutput(spec.name)) {
      plan_.Warn(fmt::format("the tensor `{}` is never read, though its shape counts", spec.name));
    }
    broadcast_.push_back(tensor);
    named.element =
        body_.graph.Variable(kFirstElement + static_cast<int>(tensor.index), spec.dtype);
  }

  void AddCoordinates() {
    const DType dtype = HasSmallCount(sizes_) ? DType::kInt32 : DType::kInt64;
    scope_.coordinates.emplace();
    for (int dim = 0; dim < rank(); ++dim) {
      scope_.coordinates->push_back(body_.graph.Variable(dim, dtype, {.min = 0}));
    }
    body_.position = body_.graph.Variable(kPosition, dtype, {.min = 0});
  }

  absl::Status AddReducer() {
    // As in PyTorch, a 0-d tensor has a dimension 0 to reduce.
    const int limit = std::max(rank(), 1);
    std::vector<bool> reduced(limit, reduction_->dims().empty());
    for (const int dim : reduction_->dims()) {
      if (dim < -limit || dim >= limit) {
        return InvalidArgument("{} is out of range for inputs of rank {}; use {} to {}", dim,
                               rank(), -limit, limit - 1);
      }
      const int at = dim < 0 ? dim + limit : dim;
      if (reduced[at]) return InvalidArgument("dimension {} is listed twice; remove one", at);
      reduced[at] = true;
    }
    problem_.is_reduced = reduced;
    problem_.order = DimensionOrder(broadcast_, rank());
    body_.count = body_.graph.Variable(kCount, DType::kInt64, {.min = 0});
    scope_.reducer = {
        .fold = [this](expr::Fold kind, NodeId input) { return body_.AddFold(kind, input); },
        .require_elements = [this] { needs_elements_ = true; },
        .forbid_repeats = std::bind_front(&Reader::ForbidRepeats, this),
        .count = body_.count,
        .dims = std::move(reduced)};
    return absl::OkStatus();
  }

  // Eager would fold the smaller shape, and a kernel can only fold the broadcast one.
  absl::Status ForbidRepeats(std::string_view function, NodeId input) {
    bool reads_tensor = false;
    std::vector<SymBool> spans;
    spans.reserve(sizes_.size());
    for (const SymInt size : sizes_) spans.push_back(size == 1);
    for (const NodeId id : body_.graph.Reachable({&input, 1})) {
      const expr::Node& node = body_.graph[id];
      reads_tensor |= node.op == expr::Op::kLoad;
      if (node.op != expr::Op::kVariable) continue;
      if (node.operand < kFirstElement) {
        spans[node.operand] = true;
        continue;
      }
      reads_tensor = true;
      // A fold's result is the same all along its row.
      if (node.operand >= kPosition) continue;
      const PlanTensor& tensor = tensors_[node.operand - kFirstElement];
      for (int dim = 0; dim < tensor.rank(); ++dim) {
        const int at = dim + rank() - tensor.rank();
        spans[at] = spans[at] || tensor.sizes[dim] == sizes_[at];
      }
    }
    if (!reads_tensor) return absl::OkStatus();
    for (const int dim : problem_.Reduced()) {
      KCD_RETURN_IF_ERROR(plan_.Require(
          spans[dim],
          fmt::format("`{0}` is given a value that is broadcast along dimension {1}; to take each "
                      "element once, reduce it in a kernel of its own, and to take it at every "
                      "place, write {0}(..., broadcast=True)",
                      function, dim)));
    }
    return absl::OkStatus();
  }

  absl::Status CheckFolds() {
    if (body_.folds.size() > kMaxFolds) {
      return InvalidArgument("it has {} different reductions, and the limit is {}; split it",
                             body_.folds.size(), kMaxFolds);
    }
    if (!needs_elements_) return absl::OkStatus();
    for (const int dim : problem_.Reduced()) {
      KCD_RETURN_IF_ERROR(plan_.Require(
          sizes_[dim] != 0, fmt::format("dimension {} has size 0, so amax, amin, argmax and argmin "
                                        "have nothing to choose from; pass at least one element",
                                        dim)));
    }
    return absl::OkStatus();
  }

  absl::Status AddOutput(const std::string& name, const expr::Compiler::Assignments& assigned) {
    KCD_ASSIGN_OR_RETURN(const expr::TypedNode value, FindOutput(name, assigned));
    const bool reduced = reduction_ && !value.varies && FindTensor(name) == nullptr;
    KCD_ASSIGN_OR_RETURN(const PlanTensor* tensor, OutputTensor(name, NaturalType(value), reduced));
    KCD_RETURN_IF_ERROR(CheckOutput(value, *tensor));
    for (const PlanTensor* input : replaceable_) {
      if (!reduced && input->rank() == rank() && SizeOf(input->dtype) == SizeOf(tensor->dtype)) {
        plan_.AllowInPlace(*tensor, *input);
      }
    }
    std::vector<SymInt> strides = BroadcastStrides(*tensor, tensor->rank());
    for (int dim = 0; dim < rank() && reduced && !reduction_->keepdim(); ++dim) {
      if (IsReduced(dim)) strides.insert(strides.begin() + dim, 0);
    }
    streams_.push_back({.tensor = tensor,
                        .role = reduced ? Stream::Role::kRowOutput : Stream::Role::kOutput,
                        .node = expr::Stored(body_.graph, value, tensor->dtype),
                        .strides = strides,
                        .settled = value.exact});
    NodeId& faults = reduced ? body_.row_faults : body_.faults;
    faults = body_.graph.Apply(expr::Op::kOr, {faults, value.faults});
    return absl::OkStatus();
  }

  const PlanTensor* FindTensor(const std::string& name) const {
    const auto found = std::ranges::find(tensors_, name, &PlanTensor::name);
    return found == tensors_.end() ? nullptr : &*found;
  }

  absl::StatusOr<const PlanTensor*> NewTensor(const std::string& name, DType dtype, bool reduced) {
    std::vector<SymInt> sizes = sizes_;
    for (const int dim : problem_.Reduced()) {
      if (reduced) sizes[dim] = 1;
    }
    std::vector<SymInt> strides = DenseStrides(sizes, DimensionOrder(broadcast_, rank()));
    for (int dim = rank() - 1; dim >= 0 && reduced && !reduction_->keepdim(); --dim) {
      if (!IsReduced(dim)) continue;
      sizes.erase(sizes.begin() + dim);
      strides.erase(strides.begin() + dim);
    }
    KCD_ASSIGN_OR_RETURN(PlanTensor tensor,
                         plan_.Output(name, dtype, sizes, strides, operands_.FindTensor(name)));
    return &tensors_.emplace_back(std::move(tensor));
  }

  absl::StatusOr<const PlanTensor*> OutputTensor(const std::string& name, DType dtype,
                                                 bool reduced) {
    const PlanTensor* in_place = FindTensor(name);
    if (in_place == nullptr) return NewTensor(name, dtype, reduced);
    if (in_place->rank() != rank()) {
      return InvalidArgument(
          "`{}` is written in place, but has {} dimensions where the result has {}; give the "
          "output another name",
          name, in_place->rank(), rank());
    }
    for (int dim = 0; dim < rank(); ++dim) {
      KCD_RETURN_IF_ERROR(
          plan_.Require(in_place->sizes[dim] == sizes_[dim],
                        fmt::format("`{}` is written in place, but has size {{}} in dimension {} "
                                    "where the result has {{}}; give the output another name",
                                    name, dim),
                        {in_place->sizes[dim], sizes_[dim]}));
    }
    return in_place;
  }

  // A stream for each variable that the results need.
  void AddInputStreams() {
    std::vector<NodeId> roots = body_.Roots();
    if (body_.NeedsPosition()) roots.push_back(body_.position);
    for (const NodeId id : body_.graph.Reachable(roots)) {
      const expr::Node& node = body_.graph[id];
      if (node.op != expr::Op::kVariable || node.operand > kPosition) continue;
      Stream& stream = streams_.emplace_back();
      stream.node = id;
      if (node.operand == kPosition) {
        stream.strides = problem_.PositionStrides();
      } else if (node.operand < kFirstElement) {
        stream.strides.resize(rank());
        stream.strides[node.operand] = 1;
      } else {
        stream.tensor = &tensors_[node.operand - kFirstElement];
        stream.cached = stream.tensor->rank() < rank();
        stream.strides = BroadcastStrides(*stream.tensor, rank());
      }
    }
  }

  // Null for a pointwise kernel.
  const v1::Reduction* reduction_;
  std::vector<std::string> names_;
  const Operands& operands_;
  const expr::Program& program_;
  PlanBuilder& plan_;
  expr::Scope scope_;
  bool needs_elements_ = false;

  // The tensors that give the result its shape.
  std::vector<PlanTensor> broadcast_;
  // Those that an output may be, since each thread reads only the elements that it writes.
  std::vector<const PlanTensor*> replaceable_;

  Problem& problem_;
  std::deque<PlanTensor>& tensors_ = problem_.tensors;
  std::vector<SymInt>& sizes_ = problem_.sizes;
  std::vector<Stream>& streams_ = problem_.body.streams;
  Body& body_ = problem_.body;
};

}  // namespace

absl::Status ReadProblem(const v1::CompileKernelRequest& request, const Operands& operands,
                         PlanBuilder& plan, Problem& problem) {
  const expr::Source source = request.has_reduction()
                                  ? expr::Source{"reduction.code", request.reduction().code()}
                                  : expr::Source{"pointwise.code", request.pointwise().code()};
  KCD_ASSIGN_OR_RETURN(const expr::Program program, expr::Parse(source));
  return Reader(request, operands, program, plan, problem).Run();
}

}  // namespace kcd::fused
