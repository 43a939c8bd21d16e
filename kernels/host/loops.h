// Writes the loops that compute nodes of a body for each element of a run.
//
// An operation that only a library can vectorise (bulk.cuh) stands between two loops, and values
// pass from loop to loop in buffers.

#pragma once

#include <functional>
#include <map>
#include <span>

#include "kernels/host/schedule.h"

#include "kernels/fused/kernel_builder.h"

namespace kcd::host {

using expr::NodeId;
using ir::Value;
using ir::Values;

// Where to get some nodes of the body, for element `i` of a run.
using Readers = std::map<NodeId, std::function<Value(Value i)>>;
// The statements that use the results, at the end of the last loop.
using Sink = std::function<void(Value i, const Values& results)>;

// `readers` has every variable that `roots` need, and `length` is an int32.
void WriteLoops(fused::KernelBuilder& builder, const HostSchedule& schedule,
                std::span<const NodeId> roots, Readers readers, Value length, const Sink& sink);

}  // namespace kcd::host
