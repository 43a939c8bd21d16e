// One run of a host kernel's task (schedule.h), and how its elements are reached.

#pragma once

#include <span>

#include "kernels/host/loops.h"

namespace kcd::host {

// It writes its statements in one block, in which `known` must be in scope.
class Run {
 public:
  // Step number `step` of the task `group`. With `by_row`, it lies in that task's row number `row`.
  static Run OfStep(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group,
                    Value step, Value row, Readers known);
  // The first element of each of the task's rows, even if they are empty.
  static Run OfHeads(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group,
                     Readers known);

  // An int32.
  Value length() const { return length_; }

  void Know(NodeId node, Reader reader) { readers_[node] = std::move(reader); }
  // Computes `others` and the outputs, stores the outputs, and notes `faults`. `sink` gets the
  // values of `others`.
  void Compute(std::span<const NodeId> others, std::span<const size_t> outputs, NodeId faults,
               const Sink& sink);

 private:
  // A stream, and what to do with each element's number in the run and its offset there.
  using Visit = std::pair<size_t, std::function<void(Value i, Value offset)>>;

  Run(fused::KernelBuilder& builder, const HostSchedule& schedule, Value group, Value step,
      Readers known);

  // Moves to a piece of that dimension, of up to `most` places, and gives its size.
  Value EnterPiece(size_t dim, SymInt most);
  // The input streams that `roots` need, and that have no reader yet.
  std::vector<size_t> Unread(std::span<const NodeId> roots) const;
  void Load(std::span<const size_t> streams);
  // Whether the stream is used where it lies, and where each of its elements then is.
  bool IsDirect(size_t stream) const;
  std::function<ir::Place(Value i)> PlacesOf(size_t stream, Value start) const;
  void ForOffsets(std::span<const Visit> visits) const;

  fused::KernelBuilder& b_;
  const HostSchedule& s_;
  Readers readers_;
  // Of the first element.
  Values at_;
  // The dimension along which its lines lie, the elements in each, and the lines.
  size_t dim_ = 0;
  Value width_;
  Value lines_;
  Value length_;
};

}  // namespace kcd::host
