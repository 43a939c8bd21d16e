// Writes the loops that compute nodes of a body for each element of a run.
//
// An operation that only a library can vectorise (bulk.cuh) stands between two loops, and values
// pass from loop to loop in buffers.

#pragma once

#include <functional>
#include <map>
#include <span>
#include <variant>
#include <vector>

#include "kernels/host/schedule.h"

#include "kernels/fused/kernel_builder.h"

namespace kcd::host {

using expr::NodeId;
using ir::Value;
using ir::Values;

// A node of the body: one value for the whole run, or how to get it for element `i`.
using Reader = std::variant<Value, std::function<Value(Value i)>>;
using Readers = std::map<NodeId, Reader>;
// The statements that use the results, at the end of the last loop.
using Sink = std::function<void(Value i, const Values& results)>;

// `roots` and what they are computed from, down to the nodes that have readers.
std::vector<NodeId> Needed(const expr::Graph& graph, std::span<const NodeId> roots,
                           const Readers& readers);

// A loop over `length` elements, an int32, whose trips do not depend on each other. It may call
// `trip` twice.
void ForElements(ir::Builder& builder, const HostSchedule& schedule, Value length,
                 const ir::Builder::Trip& trip);

// `readers` has every variable that `roots` need, and `length` is an int32.
void WriteLoops(fused::KernelBuilder& builder, const HostSchedule& schedule,
                std::span<const NodeId> roots, Readers readers, Value length, const Sink& sink);

}  // namespace kcd::host
