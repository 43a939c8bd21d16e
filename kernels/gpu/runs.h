// The elements that a thread of a GPU has in hand at one time, and how it loads and stores them.
//
// It has `slots` runs of `width` neighbouring elements, its lanes. It loads them all before it
// stores any, so an output may be one of the inputs.

#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "kernels/fused/kernel_builder.h"

namespace kcd::gpu {

using expr::NodeId;
using ir::Value;
using ir::Values;

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;

// Where one run lies.
struct Spot {
  // The coordinates of its first element, but for `further`.
  Values at;
  Value exists;
  // Adds to the coordinate `further_dim`, and is a constant once loops are unrolled.
  std::optional<Value> further;
  size_t further_dim = 0;
};

// The runs and strays of one row of dimension 0 (fused::Schedule::aligned_to).
struct RowParts {
  // `at` has the row's other coordinates.
  RowParts(fused::KernelBuilder& builder, const fused::Schedule& schedule, Values at);
  // An upper bound on `strays`.
  static int MostStrays(const fused::Schedule& schedule, const fused::Body& body);
  // The coordinate of a stray, by its number.
  Value Stray(Value number) const;

  // The coordinate of the first run.
  Value head;
  // The elements that runs cover, and the others.
  Value covered;
  Value strays;
};

class Runs {
 public:
  using Locator = std::function<Spot(Value slot)>;
  using Reader = std::function<Value(Value slot, Value lane)>;
  // Gives the place in shared memory of a slot's first element.
  using Stash = std::function<ir::Place(Value slot)>;

  // Runs of one element use no vectors, whatever the schedule's width. `dim` is that along which
  // they lie.
  Runs(fused::KernelBuilder& builder, const fused::Schedule& schedule, int width, int slots,
       Locator locate, size_t dim = 0);

  int width() const { return width_; }
  int slots() const { return slots_; }
  Spot Locate(Value slot) const { return locate_(slot); }
  // A number for each element, from 0.
  Value Number(Value slot, Value lane) const { return slot * width_ + lane; }
  void ForEach(const std::function<void(Value slot, Value lane)>& visit) const;

  // Says where a node of the body is to be had.
  void Bind(NodeId node, Reader reader) { readers_[node] = std::move(reader); }
  bool Has(NodeId node) const { return readers_.contains(node); }
  // Loads those of the streams that it lacks, and whose shifts it can compute. The caches need not
  // keep those in `last_uses`.
  void Load(std::span<const size_t> streams, std::span<const size_t> last_uses = {});
  // Copies a loaded stream to shared memory, and takes one from there. It must be a vector by
  // itself, unless the width is 1.
  void Save(size_t stream, const Stash& stash);
  void Restore(size_t stream, const Stash& stash);

  Values Compute(std::span<const NodeId> roots, Value slot, Value lane) const;
  Value Compute(NodeId root, Value slot, Value lane) const;
  // Computes and stores outputs, and notes `faults` unless that is -1.
  void Write(std::span<const size_t> outputs, NodeId faults) const;

 private:
  bool IsVector(size_t stream) const;
  // The elements of a run that differ.
  int LanesOf(size_t stream) const;
  bool CanCompute(NodeId node) const;
  // The two terms of an element's offset, as ir::Place has them, but for its shift.
  std::pair<Value, Value> OffsetOf(size_t stream, const Spot& spot, Value lane) const;
  ir::Array Declare(size_t stream);
  void LoadRun(size_t stream, Value slot, const Spot& spot, bool last_use) const;
  void StoreRun(size_t stream, Value slot, ir::Array values, std::optional<ir::Array> shifts) const;

  fused::KernelBuilder& b_;
  const fused::Schedule& s_;
  int width_;
  int slots_;
  Locator locate_;
  size_t dim_;
  std::map<NodeId, Reader> readers_;
  // Those of the streams that are loaded, or of the first where several are interleaved.
  std::map<size_t, ir::Array> registers_;
};

}  // namespace kcd::gpu
