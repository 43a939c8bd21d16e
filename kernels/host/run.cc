#include "kernels/host/run.h"

#include <algorithm>

namespace kcd::host {
namespace {

using fused::Access;
using fused::Stream;
using LoopKind = ir::Loop::Kind;

// The place of the input stream whose variable that is, if any is.
std::optional<size_t> InputOf(const fused::Body& body, NodeId node) {
  if (body.graph[node].op != expr::Op::kVariable) return std::nullopt;
  const auto found = std::ranges::find_if(
      body.streams, [&](const Stream& stream) { return stream.IsInput() && stream.node == node; });
  if (found == body.streams.end()) return std::nullopt;
  return found - body.streams.begin();
}

// The first element of a line, in each stream.
class LineStart {
 public:
  LineStart(fused::KernelBuilder& builder, Values at) : b_(builder), at_(std::move(at)) {}

  Value Offset(size_t n) {
    const Stream& stream = b_.stream(n);
    const Value linear = b_.Offset(at_, stream.strides);
    if (stream.shift < 0) return linear;
    return linear + b_.Compute({&stream.shift, 1}, [&](NodeId id) -> std::optional<Value> {
      const std::optional<size_t> input = InputOf(b_.body(), id);
      return input ? std::optional(Element(*input)) : std::nullopt;
    })[0];
  }

  Value Element(size_t n) {
    if (const auto found = elements_.find(n); found != elements_.end()) return found->second;
    const Value offset = Offset(n);
    return elements_[n] = b_.stream(n).tensor ? b_.Read(b_.Memory(n)[offset]) : offset;
  }

 private:
  fused::KernelBuilder& b_;
  Values at_;
  std::map<size_t, Value> elements_;
};

}  // namespace

Run::Run(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group, Value step,
         Readers known)
    : b_(builder), s_(schedule), readers_(std::move(known)), lines_(b_.Int(1)) {
  at_ = b_.Unravel(s_.by_row ? step : group, std::span(s_.pieces).first(s_.inner_rank));
  std::ranges::copy(
      b_.Unravel(s_.by_row ? group : step, std::span(s_.pieces).subspan(s_.inner_rank)),
      std::back_inserter(at_));
}

Run Run::OfStep(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group,
                Value step, Value row, Readers known) {
  Run run(builder, schedule, group, step, std::move(known));
  if (schedule.by_row) {
    run.EnterPiece(schedule.inner_rank, schedule.rows);
    run.at_[schedule.inner_rank] = run.at_[schedule.inner_rank] + row;
  }
  run.width_ = run.EnterPiece(0, schedule.width);
  if (!schedule.lines.Is(1)) run.lines_ = run.EnterPiece(1, schedule.lines);
  run.length_ = Min(run.width_ * run.lines_, schedule.run);
  return run;
}

Run Run::OfHeads(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group,
                 Readers known) {
  const Value zero = builder.Index(0);
  if (!schedule.by_row) return OfStep(builder, schedule, group, zero, zero, std::move(known));
  Run run(builder, schedule, group, zero, std::move(known));
  run.dim_ = schedule.inner_rank;
  run.length_ = run.width_ = Min(run.EnterPiece(run.dim_, schedule.rows), schedule.most_rows);
  return run;
}

Value Run::EnterPiece(size_t dim, SymInt most) {
  at_[dim] = at_[dim] * b_.Index(most);
  const Value size = Min(b_.Index(s_.sizes[dim]) - at_[dim], b_.Index(most));
  // The range lets the compiler know that no index wraps, without which it vectorises nothing.
  return Min(Max(size, 0), s_.run).As(DType::kInt32);
}

bool Run::IsDirect(size_t stream) const {
  return dim_ != 0 || b_.stream(stream).access != Access::kStrided;
}

std::function<ir::Place(Value)> Run::PlacesOf(size_t stream, Value start) const {
  // Interleaved streams share a pointer, so that the compiler moves them together.
  const std::vector<size_t>& members = b_.stream(stream).interleaved;
  return [memory = b_.Memory(members[0]), start, step = b_.Index(b_.stream(stream).strides[dim_]),
          member = std::ranges::find(members, stream) - members.begin()](Value i) {
    return memory.At(start, i * step + member);
  };
}

void Run::ForOffsets(std::span<const Visit> visits) const {
  if (visits.empty()) return;
  b_.For(LoopKind::kSerial, lines_, [&](Value line) {
    Values at = at_;
    at[1] = at[1] + line;
    LineStart starts(b_, std::move(at));
    const Value first = line * width_;
    for (const Visit& visit : visits) {
      const Value start = starts.Offset(visit.first);
      const Value step = b_.Index(b_.stream(visit.first).strides[0]);
      ForElements(b_, s_, width_, [&](Value i) { visit.second(first + i, start + i * step); });
    }
  });
}

std::vector<size_t> Run::Unread(std::span<const NodeId> roots) const {
  std::vector<size_t> streams;
  for (const NodeId id : Needed(b_.body().graph, roots, readers_)) {
    const std::optional<size_t> input = InputOf(b_.body(), id);
    if (input && !readers_.contains(id)) streams.push_back(*input);
  }
  return streams;
}

void Run::Load(std::span<const size_t> streams) {
  fused::KernelBuilder& b = b_;
  LineStart starts(b, at_);
  std::vector<Visit> copies;
  for (const size_t n : streams) {
    const Stream& stream = b.stream(n);
    const DType dtype = stream.tensor ? b.StorageType(n) : b.body().graph[stream.node].dtype;
    Reader& reader = readers_[stream.node];
    if (!IsDirect(n)) {
      const ir::Array buffer = b.Private(dtype, s_.run);
      reader = [&b, buffer](Value i) { return b.Read(buffer[i]); };
      if (stream.transposed) {
        b.Call(ir::Intrinsic::kTranspose, {buffer.First(), b.Memory(n)[starts.Offset(n)]},
               {b.Index(stream.strides[0]), width_, lines_});
      } else {
        copies.emplace_back(n, [&b, n, buffer](Value i, Value offset) {
          b.Write(buffer[i], b.stream(n).tensor ? b.Read(b.Memory(n)[offset]) : offset);
        });
      }
    } else if (stream.strides[dim_].Is(0)) {
      reader = starts.Element(n);
    } else if (stream.tensor) {
      reader = [&b, places = PlacesOf(n, starts.Offset(n))](Value i) { return b.Read(places(i)); };
    } else {
      reader = [start = starts.Offset(n).As(dtype), step = b.Index(stream.strides[dim_]).As(dtype)](
                   Value i) { return start + i * step; };
    }
  }
  ForOffsets(copies);
}

void Run::Compute(std::span<const NodeId> others, std::span<const size_t> outputs, NodeId faults,
                  const Sink& sink) {
  std::vector<NodeId> roots(others.begin(), others.end());
  // Where each of the outputs' roots goes.
  std::vector<std::function<ir::Place(Value i)>> places;
  const auto add_buffer = [&](NodeId root, DType dtype) {
    const ir::Array buffer = b_.Private(dtype, s_.run);
    roots.push_back(root);
    places.emplace_back([buffer](Value i) { return buffer[i]; });
    return buffer;
  };
  std::vector<Visit> copies;
  std::vector<std::function<void(Value i)>> scatters;
  for (const size_t n : outputs) {
    const Stream& stream = b_.stream(n);
    if (IsDirect(n) && !stream.Scatters()) {
      roots.push_back(stream.node);
      places.push_back(PlacesOf(n, b_.Offset(at_, stream.strides)));
      continue;
    }
    const auto store = [this, &stream, memory = b_.Memory(n),
                        values = add_buffer(stream.node, b_.StorageType(n))](Value i, Value at) {
      if (!stream.Scatters()) return b_.Write(memory[at], b_.Read(values[i]));
      const bool adds = stream.role == Stream::Role::kScatterAdd;
      b_.Call(adds ? ir::Intrinsic::kAtomicAdd : ir::Intrinsic::kAtomicMax, {memory[at]},
              {b_.Read(values[i])});
    };
    if (stream.Scatters() && !IsDirect(n)) {
      scatters.emplace_back([this, store, offsets = add_buffer(stream.shift, s_.IndexType())](
                                Value i) { store(i, b_.Read(offsets[i])); });
    } else {
      copies.emplace_back(n, store);
    }
  }
  if (!outputs.empty()) roots.push_back(faults);
  Load(Unread(roots));
  WriteLoops(b_, s_, roots, readers_, length_, [&](Value i, const Values& results) {
    if (sink) sink(i, results);
    for (size_t n = 0; n < places.size(); ++n) b_.Write(places[n](i), results[others.size() + n]);
    if (!outputs.empty()) b_.NoteFaults(results.back());
  });
  ForOffsets(copies);
  for (const auto& scatter : scatters) b_.For(LoopKind::kSerial, length_, scatter);
}

}  // namespace kcd::host
