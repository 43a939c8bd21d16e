#include "kernels/ir/builder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <stdexcept>
#include <utility>

namespace kcd::ir {
namespace {

using expr::Op;

constexpr int kSharedAlignment = 16;

std::vector<NodeId> IdsOf(const Values& values) {
  std::vector<NodeId> ids;
  ids.reserve(values.size());
  for (const Value value : values) ids.push_back(value.id());
  return ids;
}

}  // namespace

Builder::Builder(Captures captures, DType index_type)
    : kernel_{.captures = std::move(captures)}, index_type_(index_type) {}

Kernel Builder::Finish(SymInt tail_bytes) {
  for (const int buffer : tails_) kernel_.buffers[buffer].offset = shared_bytes_;
  kernel_.shared_bytes = shared_bytes_ + tail_bytes;
  kernel_.body = std::move(scopes_[0].statements);
  return std::move(kernel_);
}

Value Builder::Int(int64_t value, DType dtype) { return {graph_, graph_.Int(dtype, value)}; }

Value Builder::Integer(SymInt value, DType dtype) {
  return {graph_, kernel_.captures.Integer(graph_, value, dtype)};
}

Value Builder::Thread() {
  return Pure(Intrinsic::kThread, DType::kInt32, {}, {0, kernel_.threads - 1});
}

Value Builder::BlockIndex() {
  return Pure(Intrinsic::kBlock, DType::kInt32, {}, {.min = 0}).As(index_type_);
}

Value Builder::Part() {
  if (kernel_.parts.Is(1)) return Index(0);
  return Pure(Intrinsic::kPart, DType::kInt32, {}, {0, 0xffff}).As(index_type_);
}

Value Builder::Divide(Value n, SymInt divisor) {
  if (n.IsZero()) return n;
  if (divisor.IsConstant() && std::has_single_bit(static_cast<uint64_t>(divisor.example()))) {
    return n / divisor.example();
  }
  if (n.dtype() == DType::kInt64) return Apply(Op::kTruncDiv, n, Integer(divisor, n.dtype()));
  // Values are worked out before guards are checked, so this must not overflow for any divisor.
  divisor = Min(Max(divisor, 1), std::numeric_limits<int32_t>::max());
  const SymInt shift = BitWidth(divisor - 1);
  const SymInt multiplier = (PowerOfTwo(shift) - divisor) * (int64_t{1} << 32) / divisor + 1;
  return Pure(Intrinsic::kQuotient, n.dtype(),
              {n, Integer(multiplier, n.dtype()), Integer(shift, n.dtype())}, {.min = 0});
}

Values Builder::Unravel(Value n, std::span<const SymInt> radixes) {
  Values digits;
  for (const SymInt radix : radixes.first(radixes.size() - 1)) {
    const Value quotient = Divide(n, radix);
    digits.push_back(n - quotient * Integer(radix, n.dtype()));
    n = quotient;
  }
  digits.push_back(n);
  return digits;
}

Value Builder::Offset(std::span<const Value> coordinates, std::span<const SymInt> strides) {
  // Outermost first, since those terms change least often.
  Value offset = Index(0);
  for (size_t dim = coordinates.size(); dim-- > 0;) {
    if (!coordinates[dim].IsZero()) offset = offset + coordinates[dim] * Index(strides[dim]);
  }
  return offset;
}

Value Builder::Approximate(Value value) {
  kernel_.approximate.insert(value.id());
  return value;
}

Values Builder::Import(const expr::Graph& graph, std::span<const NodeId> roots,
                       const std::function<std::optional<Value>(NodeId)>& known,
                       const std::vector<bool>& approximate) {
  std::map<NodeId, NodeId> own;
  for (std::vector<NodeId> pending(roots.begin(), roots.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (!own.try_emplace(id, -1).second) continue;
    if (const std::optional<Value> value = known(id)) {
      own[id] = value->As(graph[id].dtype).id();
    } else {
      pending.insert(pending.end(), graph[id].args().begin(), graph[id].args().end());
    }
  }
  for (auto& [id, copy] : own) {
    if (copy >= 0) continue;
    if (graph[id].op == Op::kVariable) throw std::logic_error("a variable has no value");
    copy = graph_.Copy(graph[id], [&](NodeId arg) { return own.at(arg); });
    if (!approximate.empty() && approximate[id]) kernel_.approximate.insert(copy);
  }
  Values values;
  for (const NodeId root : roots) values.emplace_back(graph_, own.at(root));
  // One statement for them all, since long code is cut into pieces statement by statement.
  Append(Let{IdsOf(values)}, IdsOf(values));
  return values;
}

Array Builder::AddBuffer(Buffer buffer) {
  const int number = static_cast<int>(kernel_.buffers.size());
  if (buffer.count > 0) Append(Declare{number}, {});
  kernel_.buffers.push_back(std::move(buffer));
  return {graph_, number};
}

Array Builder::Private(DType dtype, int count, bool zeroed) {
  return AddBuffer({Space::kPrivate, dtype, count, zeroed});
}

Array Builder::Packed(DType dtype, int count) {
  return AddBuffer({Space::kPacked, dtype, count, true});
}

int Builder::ReserveShared(int bytes) {
  const int units = (bytes + kSharedAlignment - 1) / kSharedAlignment;
  return std::exchange(shared_bytes_, shared_bytes_ + units * kSharedAlignment);
}

Array Builder::SharedAt(DType dtype, int offset) {
  return AddBuffer({.space = Space::kShared, .dtype = dtype, .offset = offset});
}

Array Builder::SharedTail(DType dtype) {
  tails_.push_back(static_cast<int>(kernel_.buffers.size()));
  return SharedAt(dtype, 0);
}

Array Builder::Global(DType dtype, const v1::Address& address) {
  return AddBuffer({.space = Space::kGlobal, .dtype = dtype, .address = address});
}

Value Builder::Read(Place from) {
  const Value result = NewVariable(kernel_.buffers[from.buffer].dtype, Innermost());
  Append(ir::Read{result.id(), from}, {}, {&from, 1});
  return result;
}

void Builder::Write(Place to, Value value) {
  const NodeId node = value.As(kernel_.buffers[to.buffer].dtype).id();
  Append(ir::Write{to, node}, {node}, {&to, 1});
}

void Builder::Move(Place to, Place from, int count, Move::Kind kind) {
  Append(ir::Move{to, from, count, kind}, {}, std::array{to, from});
}

void Builder::Map(Op op, Value count, std::vector<Place> operands) {
  Append(ir::Map{op, count.id(), std::move(operands)}, {count.id()});
}

void Builder::Call(Intrinsic intrinsic, std::vector<Place> places, const Values& args) {
  Append(ir::Call{-1, intrinsic, places, IdsOf(args)}, IdsOf(args), places);
}

Value Builder::Pure(Intrinsic intrinsic, DType dtype, const Values& args, expr::Range range) {
  std::vector<int> key = IdsOf(args);
  key.push_back(static_cast<int>(intrinsic));
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.pure_calls.find(key); found != scope.pure_calls.end()) {
      return found->second;
    }
  }
  size_t depth = 0;
  for (const Value arg : args) depth = std::max(depth, DepthOf(arg.id()));
  // One that depends on nothing is free, and nodes that use it can then leave any loop.
  const size_t home = args.empty() ? 0 : HomeOf(depth);
  const Value result = NewVariable(dtype, home, range);
  Use(IdsOf(args), home);
  scopes_[home].statements.emplace_back(ir::Call{result.id(), intrinsic, {}, IdsOf(args)});
  return scopes_[home].pure_calls[key] = result;
}

Value Builder::Shuffle(Intrinsic intrinsic, Value value, Value lane) {
  const Value result = NewVariable(value.dtype(), Innermost());
  Append(ir::Call{result.id(), intrinsic, {}, {value.id(), lane.id()}}, {value.id(), lane.id()});
  return result;
}

void Builder::For(Loop::Kind kind, Value start, Value end, Value step, const Trip& trip) {
  Loop loop{kind, -1, start.As(end.dtype()).id(), end.id(), step.As(end.dtype()).id()};
  loop.body = Nested(/*is_loop=*/true, [&] {
    const int64_t last = std::max<int64_t>(graph_[loop.end].range.max, 2) - 1;
    const Value counter = NewVariable(end.dtype(), Innermost(), {0, last});
    loop.counter = counter.id();
    trip(counter);
  });
  std::vector<NodeId> bounds = {loop.start, loop.end, loop.step};
  Append(std::move(loop), std::move(bounds));
}

void Builder::For(Loop::Kind kind, Value end, const Trip& trip) {
  if (graph_.ConstantValue(end.id()) == 1.0) {
    trip(end.Int(0));
  } else {
    For(kind, end.Int(0), end, end.Int(1), trip);
  }
}

void Builder::If(Value condition, const Writer& then, const Writer& otherwise) {
  if (graph_.ConstantValue(condition.id())) {
    if (const Writer& taken = condition.IsZero() ? otherwise : then) taken();
    return;
  }
  ir::If branch{condition.id(), Nested(/*is_loop=*/false, then)};
  if (otherwise) branch.otherwise = Nested(/*is_loop=*/false, otherwise);
  Append(std::move(branch), {condition.id()});
}

Value Builder::NewVariable(DType dtype, size_t scope, expr::Range range) {
  variable_depths_.push_back(scope);
  return {graph_, graph_.Variable(static_cast<int>(variable_depths_.size()) - 1, dtype, range)};
}

size_t Builder::DepthOf(NodeId node) {
  while (std::ssize(depths_) <= node) {
    const expr::Node& next = graph_[static_cast<NodeId>(depths_.size())];
    size_t depth = next.op == Op::kVariable ? variable_depths_[next.operand] : 0;
    for (const NodeId arg : next.args()) depth = std::max(depth, depths_[arg]);
    depths_.push_back(depth);
  }
  return depths_[node];
}

size_t Builder::HomeOf(size_t depth) const {
  while (depth < Innermost() && !scopes_[depth + 1].is_loop) ++depth;
  return depth;
}

void Builder::Use(std::vector<NodeId> nodes, size_t scope) {
  std::map<size_t, std::vector<NodeId>> invariants;
  while (!nodes.empty()) {
    const NodeId id = nodes.back();
    nodes.pop_back();
    const expr::Node& node = graph_[id];
    if (expr::IsLeaf(node.op) || !scopes_[scope].used.insert(id).second) continue;
    if (const size_t home = HomeOf(DepthOf(id)); home < scope) {
      invariants[home].push_back(id);
    } else {
      nodes.insert(nodes.end(), node.args().begin(), node.args().end());
    }
  }
  for (auto& [home, moved] : invariants) {
    Use(moved, home);
    scopes_[home].statements.emplace_back(Let{std::move(moved)});
  }
}

void Builder::Append(Statement statement, std::vector<NodeId> nodes,
                     std::span<const Place> places) {
  for (const Place& place : places) nodes.insert(nodes.end(), {place.index, place.displacement});
  Use(std::move(nodes), Innermost());
  scopes_.back().statements.push_back(std::move(statement));
}

Block Builder::Nested(bool is_loop, const Writer& write) {
  scopes_.push_back({.is_loop = is_loop});
  write();
  Block block = std::move(scopes_.back().statements);
  scopes_.pop_back();
  return block;
}

}  // namespace kcd::ir
