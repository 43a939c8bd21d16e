#include "kernels/host/run.h"

namespace kcd::host {

using fused::Access;
using fused::Stream;
using LoopKind = ir::Loop::Kind;

Run::Run(fused::KernelBuilder& builder, const HostSchedule& schedule, Value inner, Value outer,
         bool one)
    : b_(builder), s_(schedule), width_(b_.Int(1)), lines_(b_.Int(1)) {
  at_ = b_.Unravel(inner, s_.runs);
  for (const Value digit : b_.Unravel(outer, std::span(s_.sizes).subspan(s_.inner_rank))) {
    at_.push_back(digit);
  }
  const auto extent = [&](size_t dim, SymInt most) {
    at_[dim] = at_[dim] * b_.Index(most);
    return Min(b_.Index(s_.sizes[dim]) - at_[dim], b_.Index(most)).As(DType::kInt32);
  };
  if (!one) width_ = extent(0, s_.width);
  if (!one && !s_.lines.Is(1)) lines_ = extent(1, s_.lines);
  length_ = width_ * lines_;
}

void Run::ForOffsets(size_t stream, const std::function<void(Value, Value)>& visit) const {
  const std::vector<SymInt>& strides = b_.stream(stream).strides;
  b_.For(LoopKind::kSerial, lines_, [&](Value line) {
    const Value start = b_.Offset(at_, strides) + line * b_.Index(strides[1]);
    const Value first = line * width_;
    b_.For(LoopKind::kOverlapped, first, first + width_, b_.Int(1), [&](Value i) {
      visit(i, start + (i.As(DType::kInt64) - first) * b_.Index(strides[0]));
    });
  });
}

void Run::Load(std::span<const size_t> streams, Readers& readers) const {
  for (const size_t n : streams) {
    const Stream& stream = b_.stream(n);
    const Value start = b_.Offset(at_, stream.strides);
    if (stream.access == Access::kBroadcast) {
      readers[stream.node] = [value = b_.Read(b_.Memory(n)[start])](Value) { return value; };
    } else if (stream.access == Access::kUnaligned) {
      readers[stream.node] = [&b = b_, n, start](Value i) {
        return b.Read(b.Memory(n).At(start, i));
      };
    } else {
      const ir::Array buffer = b_.Private(
          stream.tensor ? b_.StorageType(n) : b_.body().graph[stream.node].dtype, s_.run);
      if (stream.transposed) {
        b_.Call(ir::Intrinsic::kTranspose, {buffer.First(), b_.Memory(n)[start]},
                {b_.Index(stream.strides[0]), width_, lines_});
      } else {
        ForOffsets(n, [&](Value i, Value offset) {
          b_.Write(buffer[i], stream.tensor ? b_.Read(b_.Memory(n)[offset]) : offset);
        });
      }
      readers[stream.node] = [&b = b_, buffer](Value i) { return b.Read(buffer[i]); };
    }
  }
}

void Run::Compute(std::span<const NodeId> others, std::span<const size_t> outputs, NodeId faults,
                  const Readers& readers, const Sink& sink) const {
  std::vector<NodeId> roots(others.begin(), others.end());
  // Where each of the outputs' roots goes.
  std::vector<std::function<ir::Place(Value i)>> places;
  std::vector<std::function<void()>> afterwards;
  const auto add_buffer = [&](NodeId root, DType dtype) {
    const ir::Array buffer = b_.Private(dtype, s_.run);
    roots.push_back(root);
    places.emplace_back([buffer](Value i) { return buffer[i]; });
    return buffer;
  };
  for (const size_t n : outputs) {
    const Stream& stream = b_.stream(n);
    const ir::Array memory = b_.Memory(n);
    if (stream.access != Access::kStrided) {
      roots.push_back(stream.node);
      places.emplace_back([memory, start = b_.Offset(at_, stream.strides)](Value i) {
        return memory.At(start, i);
      });
      continue;
    }
    const ir::Array values = add_buffer(stream.node, b_.StorageType(n));
    if (!stream.Scatters()) {
      afterwards.emplace_back([this, n, memory, values] {
        ForOffsets(n, [&](Value i, Value offset) { b_.Write(memory[offset], b_.Read(values[i])); });
      });
      continue;
    }
    const bool adds = stream.role == Stream::Role::kScatterAdd;
    afterwards.emplace_back(
        [this, memory, values, adds, offsets = add_buffer(stream.shift, DType::kInt64)] {
          b_.For(LoopKind::kSerial, length_, [&](Value i) {
            b_.Call(adds ? ir::Intrinsic::kAtomicAdd : ir::Intrinsic::kAtomicMax,
                    {memory[b_.Read(offsets[i])]}, {b_.Read(values[i])});
          });
        });
  }
  if (!outputs.empty()) roots.push_back(faults);
  WriteLoops(b_, s_, roots, readers, length_, [&](Value i, const Values& results) {
    if (sink) sink(i, results);
    for (size_t n = 0; n < places.size(); ++n) b_.Write(places[n](i), results[others.size() + n]);
    if (!outputs.empty()) b_.NoteFaults(results.back());
  });
  for (const auto& store : afterwards) store();
}

}  // namespace kcd::host
