// An IR builder that knows the problem whose kernel it builds.

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "kernels/fused/schedule.h"
#include "kernels/ir/builder.h"

namespace kcd::fused {

class KernelBuilder : public ir::Builder {
 public:
  // Gives the value of a node of the body, or nothing if it is to be computed from its arguments.
  using Known = std::function<std::optional<ir::Value>(NodeId)>;

  // The arguments must outlive it.
  KernelBuilder(const Problem& problem, DType index_type, PlanBuilder& plan);

  const Body& body() const { return problem_.body; }
  const Stream& stream(size_t i) const { return body().streams[i]; }

  // The dtype in which a stream's tensor is moved. That of a bool is uint8, since any byte but 0
  // is true.
  DType StorageType(size_t stream) const;
  ir::Array Memory(size_t stream);
  // Computes nodes of the body.
  ir::Values Compute(std::span<const NodeId> roots, const Known& known);

  // Notes the faults of an element that exists.
  void NoteFaults(ir::Value faults);
  // Reports those that were noted, and ends the kernel.
  ir::Kernel FinishKernel(SymInt tail_bytes = 0);

 private:
  const Problem& problem_;
  PlanBuilder& plan_;
  std::vector<bool> approximate_;
  std::map<size_t, ir::Array> memories_;
  std::optional<ir::Array> faults_;
};

}  // namespace kcd::fused
