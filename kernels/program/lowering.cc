#include "kernels/program/lowering.h"

#include <algorithm>
#include <utility>

#include "kernels/expr/reductions.h"
#include "kernels/fused/schedule.h"
#include "kernels/fused/shape.h"

namespace kcd::program {
namespace {

using expr::Op;

using Role = fused::Stream::Role;

// Past this many positions, computing a variable again costs more than storing it. That also keeps
// a chain of stencils from growing without bound.
constexpr int kMostCopies = 16;
// Past this many, indices are divided instead.
constexpr size_t kMostAxes = 12;

bool IsUniform(const Index& index) {
  return std::ranges::all_of(index.steps, [](SymInt step) { return step.Is(0); });
}

std::vector<int64_t> KeyOf(const Position& at, bool for_rows) {
  std::vector<int64_t> key = {for_rows};
  for (const Index& index : at) {
    key.insert(key.end(), {index.extra, index.offset.key().first, index.offset.key().second});
    for (const SymInt step : index.steps)
      key.insert(key.end(), {step.key().first, step.key().second});
  }
  return key;
}

// The dimensions whose size is not 1, innermost first.
std::vector<int> LongDimensions(const Shape& shape) {
  std::vector<int> dims;
  for (int dim = static_cast<int>(shape.size()); dim-- > 0;) {
    if (!shape[dim].Is(1)) dims.push_back(dim);
  }
  return dims;
}

Position WithZeros(Position at, std::span<const int> dims) {
  for (const int dim : dims) at[dim] = Index::Constant(0, at[dim].steps.size());
  return at;
}

}  // namespace

Lowering::Lowering(TensorGraph& graph, const Buffers& buffers, const Work& work, Captures captures)
    : graph_(graph), buffers_(buffers), work_(work), problem_{.captures = std::move(captures)} {
  problem_.body.faults = problem_.body.row_faults = nodes_.Int(DType::kInt32, 0);
  problem_.body.count = problem_.body.NewVariable(DType::kInt64, {.min = 0});
}

std::optional<Need> Lowering::Add(const Frame& frame) {
  frame_ = frame;
  folds_.clear();
  computed_.clear();
  copies_.clear();
  for (const NodeId fold : work_.folds) AddFold(fold);
  for (const Write& write : work_.writes) AddWrite(write);
  for (const NodeId sum : work_.column_sums) AddColumnSum(sum);
  // Work with nothing else to do stores its product.
  if (work_.writes.empty() && !work_.products.empty())
    Lower(work_.products.begin()->first, PositionIn(work_.shape));
  return need_;
}

Position Lowering::PositionIn(const Shape& shape) const {
  Position at(shape.size(), Zero());
  const std::vector<int> from = LongDimensions(work_.shape);
  const std::vector<int> to = LongDimensions(shape);
  for (size_t i = 0; i < to.size(); ++i) at[to[i]] = frame_.at[from[i]];
  return at;
}

void Lowering::AddFold(NodeId variable) {
  const Definition& definition = *graph_.DefinitionOf(variable);
  const Folded& fold = *definition.As<Folded>();
  const Position at = PositionIn(definition.args[0].shape);
  for_rows_ = false;
  NodeId input = -1;
  if (const auto parts = work_.parts.find(variable); parts != work_.parts.end()) {
    PlanTensor& buffer = parts_.emplace_back(buffers_.at(variable));
    buffer.byte_offset = parts->second.byte_offset;
    Index offset = OffsetIn(buffer, WithZeros(at, fold.dims));
    offset.steps[std::ranges::find(frame_.reduced, true) - frame_.reduced.begin()] =
        Product(buffer.sizes);
    input = StreamOf(&buffer, offset, buffer.dtype);
  } else {
    input = Lower(definition.args[0].node, at);
  }
  folds_[variable] = {problem_.body.AddFold(fold.kind, input, fold.form), at};
}

void Lowering::AddColumnSum(NodeId variable) {
  const Definition& definition = *graph_.DefinitionOf(variable);
  const Position at = PositionIn(definition.args[0].shape);
  for_rows_ = false;
  const PlanTensor& buffer = buffers_.at(variable);
  AddOutput(buffer, OffsetIn(buffer, WithZeros(at, definition.As<Folded>()->dims)),
            Role::kColumnSum, Lower(definition.args[0].node, at));
}

fused::Stream& Lowering::AddOutput(const PlanTensor& tensor, const Index& offset, Role role,
                                   NodeId node) {
  return problem_.body.streams.emplace_back(fused::Stream{.tensor = &View(tensor, offset),
                                                          .role = role,
                                                          .node = node,
                                                          .strides = offset.steps,
                                                          .shift = offset.extra,
                                                          .shift_units = offset.units});
}

void Lowering::AddWrite(const Write& write) {
  if (need_) return;
  for_rows_ = write.reduced;
  const Position at = write.reduced ? Reshaped(WithZeros(frame_.at, work_.dims),
                                               Kept(work_.shape, work_.dims), write.shape)
                                    : Reshaped(frame_.at, work_.shape, write.shape);
  const Definition* definition = write.stored >= 0 ? graph_.DefinitionOf(write.stored) : nullptr;
  if (const Scattered* scattered = definition ? definition->As<Scattered>() : nullptr) {
    if (!write.is_kept) return;
    Index offset = OffsetIn(*write.destination,
                            Picked(scattered->to, definition->args, definition->shape, at));
    if (offset.IsLinear()) offset.extra = nodes_.Int(DType::kInt32, 0);
    AddOutput(*write.destination, offset,
              scattered->kind == expr::Fold::kSum ? Role::kScatterAdd : Role::kScatterMax,
              Lower(definition->args[0].node, at));
    return;
  }
  const Index offset = OffsetIn(*write.destination, at);
  if (!offset.IsLinear()) Fail(Misfit{}, DType::kBool);

  expr::TypedNode value = write.value;
  const bool computes = write.stored >= 0 && !folds_.contains(write.stored);
  value.node = computes ? Expand(write.stored, at) : Lower(value.node, at);
  value.faults = Lower(value.faults, at);
  if (need_) return;
  // A later write of the frame may use what this one stores.
  if (computes && !for_rows_) computed_[write.stored] = {value.node, at};
  if (!write.is_kept) return;

  AddOutput(*write.destination, offset, write.reduced ? Role::kRowOutput : Role::kOutput,
            expr::Stored(nodes_, value, write.destination->dtype))
      .settled = value.exact;
  NodeId& faults = write.reduced ? problem_.body.row_faults : problem_.body.faults;
  faults = nodes_.Apply(Op::kOr, {faults, value.faults});
}

NodeId Lowering::Lower(NodeId root, const Position& at) {
  const expr::Graph& source = graph_.nodes();
  if (need_) return nodes_.Int(source[root].dtype, 0);
  std::map<NodeId, NodeId>& known = lowered_[KeyOf(at, for_rows_)];
  std::set<NodeId> missing;
  for (std::vector<NodeId> pending = {root}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (known.contains(id) || !missing.insert(id).second || buffers_.contains(id)) continue;
    pending.insert(pending.end(), source[id].args().begin(), source[id].args().end());
  }
  effort_ += missing.size() + 1;

  for (const NodeId id : missing) {
    const bool is_tensor = source[id].op == Op::kVariable || buffers_.contains(id);
    known[id] =
        is_tensor ? LowerTensor(id, at) : Operation(id, [&](NodeId arg) { return known.at(arg); });
  }
  return known.at(root);
}

NodeId Lowering::Operation(NodeId id, const std::function<NodeId(NodeId)>& lower) {
  const expr::Node& node = graph_.nodes()[id];
  if (node.op == Op::kScalar) return nodes_.Capture(Op::kScalar, node.dtype, node.operand);
  if (node.op == Op::kConstant) {
    return IsFloat(node.dtype) ? nodes_.Float(node.dtype, node.value.f)
                               : nodes_.Int(node.dtype, node.value.i);
  }
  std::vector<NodeId> args;
  for (const NodeId arg : node.args()) args.push_back(lower(arg));
  return node.op == Op::kCast ? nodes_.Cast(node.dtype, args[0]) : nodes_.Apply(node.op, args);
}

// A variable or a buffer. `at` is in a shape that it broadcasts to.
NodeId Lowering::LowerTensor(NodeId node, const Position& at) {
  const Shape& shape = graph_.ShapeOf(node);
  const DType dtype = graph_.nodes()[node].dtype;
  // What an empty tensor's element is computed from never reaches a result.
  if (need_ || IsEmpty(shape)) return nodes_.Int(dtype, 0);
  Position own(at.end() - std::ssize(shape), at.end());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim].Is(1)) own[dim] = Zero();
  }
  std::map<NodeId, NodeId>& known = lowered_[KeyOf(own, for_rows_)];
  if (const auto found = known.find(node); found != known.end()) return found->second;

  if (const auto fold = folds_.find(node); fold != folds_.end()) {
    const auto& [result, row] = fold->second;
    if (for_rows_ && graph_.DefinitionOf(node)->As<Folded>()->IsScan())
      return Fail(Misfit{}, dtype);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (!shape[dim].Is(1) && !Same(own[dim], row[dim])) return Fail(Misfit{}, dtype);
    }
    return result;
  }
  if (const auto stored = computed_.find(node); stored != computed_.end() && !for_rows_) {
    if (Same(own, stored->second.second)) return stored->second.first;
  }
  if (work_.products.contains(node)) return known[node] = LowerProduct(node, own);
  if (const auto buffer = buffers_.find(node); buffer != buffers_.end()) {
    reads_.insert(node);
    return known[node] = nodes_.Cast(dtype, Read(buffer->second, own));
  }
  if (!graph_.DefinitionOf(node)->args.empty() && ++copies_[node] > kMostCopies) {
    return Fail(Store{node}, dtype);
  }
  return known[node] = Expand(node, own);
}

// Computes the node, even if it has a buffer.
NodeId Lowering::Expand(NodeId node, const Position& at) {
  if (!graph_.DefinitionOf(node)) {
    return Operation(node, [&](NodeId arg) { return Lower(arg, at); });
  }
  const Definition& definition = *graph_.DefinitionOf(node);
  if (const Size* size = definition.As<Size>()) {
    return nodes_.Cast(DType::kInt64,
                       problem_.captures.Integer(nodes_, size->value, IndexType(size->value)));
  }
  if (definition.As<Iota>()) return NodeOf(at[0], definition.dtype);
  if (definition.As<Folded>()) return LowerShortFold(definition, at);
  if (definition.As<Joined>()) return LowerJoined(node, at);
  const Array& source = definition.args[0];
  if (const Indexed* indexed = definition.As<Indexed>()) {
    return Lower(source.node, Picked(*indexed, definition.args, source.shape, at));
  }
  return Lower(source.node, Reshaped(at, definition.shape, source.shape, MemoryOf(source)));
}

Position Lowering::Picked(const Indexed& form, std::span<const Array> args, const Shape& shape,
                          const Position& at) {
  Position inner;
  for (const Indexed::Terms& terms : form.dims) {
    const SymInt size = shape[inner.size()];
    Index& index = inner.emplace_back(Zero());
    if (size.Is(0) || size.Is(1)) continue;
    index.offset = terms.start;
    if (terms.dim >= 0) Accumulate(index, at[terms.dim], terms.step, size);
    if (terms.arg >= 0) {
      Index picked = Zero();
      picked.extra = Lower(args[terms.arg].node, at);
      Accumulate(index, picked, 1, size);
    }
  }
  return inner;
}

NodeId Lowering::LowerProduct(NodeId variable, const Position& at) {
  const Definition& definition = *graph_.DefinitionOf(variable);
  for (const Panel& panel : panels_) {
    if (panel.product == variable && Same(panel.at, at)) return panel.node;
  }
  std::vector<PlanTensor> operands;
  for (const Array& operand : definition.args) {
    const Work whole = {.shape = operand.shape};
    Lowering lowering(graph_, buffers_, whole, problem_.captures);
    operands.push_back(lowering.MemoryViewedBy(operand).value());
    reads_.insert(lowering.reads_.begin(), lowering.reads_.end());
  }
  const NodeId node = problem_.body.NewVariable(definition.dtype);
  panels_.push_back({variable, at, node, operands[0], operands[1]});
  if (work_.products.at(variable)) {
    const PlanTensor& buffer = buffers_.at(variable);
    AddOutput(buffer, OffsetIn(buffer, at), Role::kOutput,
              nodes_.Cast(expr::ComputeType(definition.dtype), node))
        .settled = true;
  }
  return node;
}

std::optional<PlanTensor> Lowering::MemoryViewedBy(const Array& operand) {
  frame_ = Frame::Whole(operand.shape, {});
  const NodeId node = Lower(operand.node, frame_.at);
  const auto access = std::ranges::find(read_, node, &Access::node);
  if (need_ || access == read_.end() || !access->buffer || !access->index.IsLinear())
    return std::nullopt;
  PlanTensor view = Advanced(*access->buffer, access->index.offset);
  view.sizes = operand.shape;
  view.strides = access->index.steps;
  // The frame has no axis for a batch of one.
  if (view.strides.size() < view.sizes.size()) view.strides.insert(view.strides.begin(), 0);
  return view;
}

NodeId Lowering::LowerShortFold(const Definition& definition, const Position& at) {
  const Folded& fold = *definition.As<Folded>();
  const Array& source = definition.args[0];
  std::vector<Position> places = {at};
  for (const int dim : fold.dims) {
    for (const Position& place : std::exchange(places, {})) {
      for (int64_t i = 0, size = source.shape[dim].Specialise(); i < size; ++i) {
        places.emplace_back(place)[dim] = Index::Constant(i, frame_.sizes.size());
      }
    }
  }
  std::vector<NodeId> terms;
  terms.reserve(places.size());
  for (const Position& place : places) terms.push_back(Lower(source.node, place));
  return expr::FoldInLine(nodes_, fold.kind, terms);
}

NodeId Lowering::LowerJoined(NodeId variable, const Position& at) {
  const Definition& definition = *graph_.DefinitionOf(variable);
  const int dim = definition.As<Joined>()->dim;
  Position inner = at;
  Index& index = inner[dim];
  if (!index.IsLinear()) return Fail(Store{variable}, definition.dtype);
  for (const Array& part : definition.args) {
    const SymInt size = part.shape[dim];
    if (&part != &definition.args.back()) {
      if (index.offset >= size) {
        index.offset = index.offset - size;
        continue;
      }
      if (index.Last(frame_.sizes) >= size) {
        Cut cut = CutAt(index, size, frame_);
        cut.variable = variable;
        return Fail(cut, definition.dtype);
      }
    }
    if (size.Is(1)) index = Zero();
    return Lower(part.node, inner);
  }
  throw std::logic_error("a join has no part");
}

NodeId Lowering::Read(const PlanTensor& buffer, const Position& at) {
  const Index offset = OffsetIn(buffer, at);
  const bool is_one_element = offset.IsLinear() && IsUniform(offset);
  if (!IsUniform(offset) && !for_rows_) return StreamOf(&buffer, offset, buffer.dtype);
  const SymInt last = LastOffset(buffer);
  const DType type = IndexType(last);
  NodeId place = NodeOf(offset, type);
  if (!is_one_element) {
    // A thread also computes lanes that lie past the frame's end, whose indices can be anything.
    place = nodes_.Apply(Op::kMin, {place, problem_.captures.Integer(nodes_, last, type)});
    place = nodes_.Apply(Op::kMax, {place, nodes_.Int(type, 0)});
  }
  return nodes_.Apply(Op::kLoad, {problem_.captures.Address(nodes_, buffer), place});
}

NodeId Lowering::StreamOf(const PlanTensor* buffer, const Index& index, DType dtype) {
  for (const Access& access : read_) {
    if (access.buffer == buffer && nodes_[access.node].dtype == dtype &&
        access.index.extra == index.extra &&
        Same(Index{access.index.offset, access.index.steps}, Index{index.offset, index.steps})) {
      return access.node;
    }
  }
  effort_ += read_.size();
  const NodeId node = problem_.body.NewVariable(dtype);
  read_.push_back({buffer, index, node});
  return node;
}

NodeId Lowering::NodeOf(const Index& index, DType dtype) {
  const auto integer = [&](SymInt value) {
    return problem_.captures.Integer(nodes_, value, dtype);
  };
  NodeId node = integer(index.offset);
  const auto add = [&](NodeId term) {
    node = nodes_.Apply(Op::kAdd, {node, nodes_.Cast(dtype, term)});
  };
  if (!index.IsLinear()) add(index.extra);
  if (IsUniform(index)) return node;
  if (dtype == DType::kInt32) {
    add(StreamOf(nullptr, {0, index.steps}, dtype));
    return node;
  }
  // A kernel whose own counts are small works out its coordinates in 32 bits.
  for (size_t axis = 0; axis < index.steps.size(); ++axis) {
    if (index.steps[axis].Is(0)) continue;
    Index unit = Zero();
    unit.steps[axis] = 1;
    add(nodes_.Apply(Op::kMul, {StreamOf(nullptr, unit, dtype), integer(index.steps[axis])}));
  }
  return node;
}

void Lowering::Accumulate(Index& total, const Index& index, SymInt factor, SymInt most) {
  total.offset = total.offset + index.offset * factor;
  for (size_t axis = 0; axis < total.steps.size(); ++axis) {
    total.steps[axis] = total.steps[axis] + index.steps[axis] * factor;
  }
  if (index.IsLinear()) return;
  const DType type = IndexType(most);
  const NodeId term = nodes_.Apply(
      Op::kMul, {nodes_.Cast(type, index.extra), problem_.captures.Integer(nodes_, factor, type)});
  for (const SymInt unit : index.units.empty() ? Shape{1} : index.units) {
    total.units.push_back(unit * factor);
  }
  total.extra = total.IsLinear() ? term : nodes_.Apply(Op::kAdd, {total.extra, term});
}

Index Lowering::OffsetIn(const PlanTensor& tensor, const Position& at) {
  Index offset = Zero();
  const bool linear = std::ranges::all_of(at, &Index::IsLinear);
  const SymInt most = linear ? 0 : LastOffset(tensor);
  for (int dim = 0; dim < tensor.rank(); ++dim)
    Accumulate(offset, at[dim], tensor.strides[dim], most);
  return offset;
}

// The dimensions of both shapes are taken in the shortest runs that have equally many elements.
Position Lowering::Reshaped(const Position& at, const Shape& from, const Shape& to,
                            const PlanTensor* memory) {
  Position result(to.size(), Zero());
  const std::vector<int> given = LongDimensions(from);
  const std::vector<int> wanted = LongDimensions(to);
  for (size_t i = 0, j = 0; i < given.size() && !need_;) {
    const size_t first_given = i;
    const size_t first_wanted = j;
    SymInt count = from[given[i++]];
    SymInt other = to[wanted[j++]];
    while (!Same(count, other)) {
      if (count.example() < other.example()) {
        count = count * from[given[i++]];
      } else {
        other = other * to[wanted[j++]];
      }
    }
    Index index = Zero();
    SymInt stride = 1;
    for (const int dim : std::span(given).first(i).subspan(first_given)) {
      Accumulate(index, at[dim], std::exchange(stride, stride * from[dim]), count);
    }
    Unravel(index, std::span(wanted).first(j).subspan(first_wanted), to, memory, result);
  }
  return result;
}

// `index` counts the elements of `dims`, which are innermost first.
void Lowering::Unravel(Index index, std::span<const int> dims, const Shape& shape,
                       const PlanTensor* memory, Position& at) {
  for (; dims.size() > 1; dims = dims.subspan(1)) {
    const SymInt size = shape[dims[0]];
    std::optional<Split> split;
    if (const auto division =
            index.IsLinear() ? Divide(index, size, frame_, split) : std::nullopt) {
      at[dims[0]] = division->remainder;
      index = division->quotient;
      continue;
    }
    // Memory without gaps needs no division: its innermost index simply runs on.
    SymBool gapless = memory != nullptr;
    SymInt count = size;
    for (const int dim : dims.subspan(1)) {
      if (memory) gapless = gapless && memory->strides[dim] == memory->strides[dims[0]] * count;
      count = count * shape[dim];
    }
    if (gapless) break;
    if (split && frame_.sizes.size() < kMostAxes) {
      Fail(*split, DType::kBool);
      return;
    }
    const DType type = IndexType(count);
    const NodeId whole = NodeOf(index, type);
    const NodeId divisor = problem_.captures.Integer(nodes_, size, type);
    index = Zero();
    index.extra = nodes_.Apply(Op::kTruncDiv, {whole, divisor});
    at[dims[0]].extra =
        nodes_.Apply(Op::kSub, {whole, nodes_.Apply(Op::kMul, {index.extra, divisor})});
  }
  at[dims[0]] = index;
}

// The buffer that the array is, but for casts. Null if there is none.
const PlanTensor* Lowering::MemoryOf(const Array& array) const {
  NodeId node = array.node;
  while (!buffers_.contains(node) && graph_.nodes()[node].op == Op::kCast)
    node = graph_.nodes()[node].arg[0];
  const auto found = buffers_.find(node);
  if (found == buffers_.end() || std::ranges::count(work_.folds, node) != 0) return nullptr;
  return Same(graph_.ShapeOf(node), array.shape) ? &found->second : nullptr;
}

const PlanTensor& Lowering::View(const PlanTensor& tensor, const Index& offset) {
  PlanTensor& view = problem_.tensors.emplace_back(Advanced(tensor, offset.offset));
  view.sizes = frame_.sizes;
  view.strides = offset.steps;
  return view;
}

NodeId Lowering::Fail(Need need, DType dtype) {
  if (!need_) need_ = need;
  return nodes_.Int(dtype, 0);
}

fused::Problem& Lowering::Finish() {
  fused::Body& body = problem_.body;
  problem_.sizes = frame_.sizes;
  problem_.is_reduced = frame_.reduced;
  problem_.products = ArrangePanels(panels_, frame_);
  const size_t outputs = body.streams.size();
  for (const Access& access : read_) {
    body.streams.push_back({.tensor = access.buffer ? &View(*access.buffer, access.index) : nullptr,
                            .node = access.node,
                            .strides = access.index.steps,
                            .shift = access.index.extra,
                            .shift_units = access.index.units});
    fused::Stream& stream = body.streams.back();
    stream.cached = access.index.IsLinear() &&
                    std::ranges::any_of(stream.strides, [](SymInt step) { return step.Is(0); });
  }
  const DType position = fused::HasSmallCount(frame_.sizes) ? DType::kInt32 : DType::kInt64;
  body.position = body.NewVariable(position, {.min = 0});
  body.streams.push_back({.node = body.position, .strides = problem_.PositionStrides()});
  body.OrderFolds();

  std::vector<NodeId> roots = body.OutputRoots(/*for_rows=*/true);
  for (int pass = 0; pass <= body.Passes(); ++pass) {
    std::ranges::copy(body.RootsOfPass(pass), std::back_inserter(roots));
  }
  const std::vector<NodeId> needed = body.Needed(roots);
  std::erase_if(body.streams, [&](const fused::Stream& stream) {
    return stream.IsInput() && !std::ranges::binary_search(needed, stream.node);
  });

  // A pointwise kernel follows what it writes, and a reduction what it reads.
  std::vector<PlanTensor> likes;
  for (const fused::Stream& stream : std::span(body.streams).subspan(outputs)) {
    if (stream.tensor) likes.push_back(*stream.tensor);
  }
  likes.insert(work_.dims.empty() ? likes.begin() : likes.end(), *body.streams[0].tensor);
  problem_.order = fused::DimensionOrder(likes, static_cast<int>(frame_.sizes.size()));
  if (body.HasScans()) {
    std::vector<int> in_turn = problem_.Reduced();
    std::ranges::sort(in_turn);
    auto next = in_turn.begin();
    for (int& axis : problem_.order) {
      if (frame_.reduced[axis]) axis = *next++;
    }
  }
  return problem_;
}

}  // namespace kcd::program
