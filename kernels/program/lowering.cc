#include "kernels/program/lowering.h"

#include <algorithm>
#include <utility>

#include "kernels/pointwise/shape.h"

namespace kcd::program {
namespace {

using expr::Op;

// The kernel's variables are the count, the position, then the streams, and from here the folds.
constexpr int kCount = 0;
constexpr int kPosition = 1;
constexpr int kFirstStream = 2;
constexpr int kFirstFold = 1 << 20;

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

}  // namespace

Lowering::Lowering(TensorGraph& graph, const Buffers& buffers, const Work& work, Captures captures)
    : graph_(graph), buffers_(buffers), work_(work), problem_{.captures = std::move(captures)} {
  problem_.body.faults = problem_.body.reduced_faults = nodes_.Int(DType::kInt32, 0);
  problem_.body.count = nodes_.Variable(kCount, DType::kInt64, {.min = 0});
}

std::optional<Need> Lowering::Add(const Frame& frame) {
  frame_ = frame;
  folds_.clear();
  copies_.clear();
  for (const NodeId fold : work_.folds) AddFold(fold);
  for (const Write& write : work_.writes) AddWrite(write);
  return need_;
}

void Lowering::AddFold(NodeId variable) {
  const Definition& definition = *graph_.DefinitionOf(variable);
  const Array& source = definition.args[0];
  Position at(source.shape.size(), Zero());
  const std::vector<int> from = LongDimensions(work_.shape);
  const std::vector<int> to = LongDimensions(source.shape);
  for (size_t i = 0; i < to.size(); ++i) at[to[i]] = frame_.at[from[i]];
  for_rows_ = false;
  const NodeId input = Lower(source.node, at);
  folds_[variable] = {problem_.body.AddFold(definition.As<Folded>()->kind, input, kFirstFold), at};
}

void Lowering::AddWrite(const Write& write) {
  if (need_) return;
  Position at = frame_.at;
  for (const int dim : work_.dims) {
    if (write.reduced) at[dim] = Zero();
  }
  at = Reshaped(at, write.reduced ? Kept(work_.shape, work_.dims) : work_.shape, write.shape);
  const Index offset = OffsetIn(*write.destination, at);
  if (!offset.IsLinear()) Fail(Misfit{}, DType::kBool);

  for_rows_ = write.reduced;
  expr::TypedNode value = write.value;
  const bool computes = write.stored >= 0 && !folds_.contains(write.stored);
  value.node = computes ? Expand(write.stored, at) : Lower(value.node, at);
  value.faults = Lower(value.faults, at);
  if (need_) return;

  pointwise::Body& body = problem_.body;
  written_.push_back({.tensor = &View(*write.destination, offset),
                      .written = true,
                      .reduced = write.reduced,
                      .strides = offset.steps});
  body.nodes.push_back(expr::Stored(nodes_, value, write.destination->dtype));
  if (value.exact) body.settled.push_back(body.nodes.back());
  NodeId& faults = write.reduced ? body.reduced_faults : body.faults;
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
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (!shape[dim].Is(1) && !Same(own[dim], row[dim])) return Fail(Misfit{}, dtype);
    }
    return result;
  }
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
  if (definition.As<Indexed>()) return LowerIndexed(definition, at);
  if (definition.As<Joined>()) return LowerJoined(node, at);
  const Array& source = definition.args[0];
  return Lower(source.node, Reshaped(at, definition.shape, source.shape, MemoryOf(source)));
}

NodeId Lowering::LowerIndexed(const Definition& definition, const Position& at) {
  const Array& source = definition.args[0];
  Position inner;
  for (const Indexed::Terms& terms : definition.As<Indexed>()->dims) {
    const SymInt size = source.shape[inner.size()];
    Index& index = inner.emplace_back(Zero());
    if (size.Is(0) || size.Is(1)) continue;
    index.offset = terms.start;
    if (terms.dim >= 0) Accumulate(index, at[terms.dim], terms.step, size);
    if (terms.arg >= 0) {
      Index picked = Zero();
      picked.extra = Lower(definition.args[terms.arg].node, at);
      Accumulate(index, picked, 1, size);
    }
  }
  return Lower(source.node, inner);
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
  if (offset.IsLinear() && !is_one_element && !for_rows_) {
    return StreamOf(&buffer, offset, buffer.dtype);
  }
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
        Same(access.index, index)) {
      return access.node;
    }
  }
  effort_ += read_.size();
  const NodeId node = nodes_.Variable(kFirstStream + static_cast<int>(read_.size()), dtype);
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
  while (graph_.nodes()[node].op == Op::kCast) node = graph_.nodes()[node].arg[0];
  const auto found = buffers_.find(node);
  if (found == buffers_.end() || std::ranges::count(work_.folds, node) != 0) return nullptr;
  return Same(graph_.ShapeOf(node), array.shape) ? &found->second : nullptr;
}

const PlanTensor& Lowering::View(const PlanTensor& tensor, const Index& offset) {
  PlanTensor& view = problem_.tensors.emplace_back(tensor);
  view.sizes = frame_.sizes;
  view.strides = offset.steps;
  const SymInt bytes = offset.offset * SizeOf(tensor.dtype);
  view.byte_offset = tensor.byte_offset + bytes;
  while (bytes.example() % view.example_alignment != 0) view.example_alignment /= 2;
  return view;
}

NodeId Lowering::Fail(Need need, DType dtype) {
  if (!need_) need_ = need;
  return nodes_.Int(dtype, 0);
}

pointwise::Problem& Lowering::Finish() {
  pointwise::Body& body = problem_.body;
  problem_.sizes = frame_.sizes;
  problem_.streams = written_;
  body.OrderFolds();

  std::vector<PlanTensor> tensors;
  const std::vector<NodeId> needed = nodes_.Reachable(body.Roots());
  for (const Access& access : read_) {
    if (!std::ranges::binary_search(needed, access.node)) continue;
    pointwise::Stream& stream = problem_.streams.emplace_back();
    body.nodes.push_back(access.node);
    stream.strides = access.index.steps;
    if (access.buffer == nullptr) continue;
    stream.tensor = &View(*access.buffer, access.index);
    stream.shared = std::ranges::any_of(stream.strides, [](SymInt step) { return step.Is(0); });
    tensors.push_back(*stream.tensor);
  }

  const DType position = pointwise::HasSmallCount(frame_.sizes) ? DType::kInt32 : DType::kInt64;
  body.position = nodes_.Variable(kPosition, position, {.min = 0});
  if (body.NeedsPosition()) {
    problem_.streams.push_back({.strides = problem_.PositionStrides(frame_.reduced)});
    body.nodes.push_back(body.position);
  }

  // A pointwise kernel follows what it writes, and a reduction what it reads.
  tensors.insert(work_.dims.empty() ? tensors.begin() : tensors.end(), *written_[0].tensor);
  problem_.OrderDimensions(tensors, frame_.reduced);
  return problem_;
}

}  // namespace kcd::program
