// One run of a host kernel's task (schedule.h), and how its elements are reached.

#pragma once

#include <span>

#include "kernels/host/loops.h"

namespace kcd::host {

class Run {
 public:
  // Run number `inner`, at place number `outer` of the other group of dimensions. With `one`, it is
  // only the first element, even of a row that is empty.
  Run(fused::KernelBuilder& builder, const HostSchedule& schedule, Value inner, Value outer,
      bool one = false);

  // An int32.
  Value length() const { return length_; }

  // Adds a reader for each of the streams.
  void Load(std::span<const size_t> streams, Readers& readers) const;
  // Computes `others` and the outputs, stores the outputs, and notes `faults`. `sink` gets the
  // values of `others`.
  void Compute(std::span<const NodeId> others, std::span<const size_t> outputs, NodeId faults,
               const Readers& readers, const Sink& sink) const;

 private:
  // Calls `visit` with each element's number in the run, and its offset in the stream.
  void ForOffsets(size_t stream, const std::function<void(Value i, Value offset)>& visit) const;

  fused::KernelBuilder& b_;
  const HostSchedule& s_;
  // Of the first element.
  Values at_;
  // The elements in each line of dimension 0, and the lines.
  Value width_;
  Value lines_;
  Value length_;
};

}  // namespace kcd::host
