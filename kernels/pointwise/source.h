// Writes a pointwise kernel's source and its parameter.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/expr/emitter.h"
#include "kernels/plan/parameter_struct.h"
#include "kernels/pointwise/body.h"

namespace kcd::pointwise {

inline constexpr std::string_view kSymbol = "kcd_pointwise";

// Such as "kVector", and "uint32".
std::string_view AccessName(Access access);
std::string_view IndexType(const Schedule& schedule);

// Adds an array of that type.
void AddIndices(const Schedule& schedule, const std::string& name, std::span<const SymInt> values,
                ParameterStruct& params);
// Adds the members that walk.cuh reads.
void AddWalk(const Schedule& schedule, ParameterStruct& params);
// Adds t<i> and t<i>_strides for each stream.
void AddStreams(const Schedule& schedule, ParameterStruct& params, PlanBuilder& plan);

// The math library's functions can end in a product. The compiler would fuse that into a sum for
// one use of a value and not for another, and the two would then differ.
std::vector<std::string> CompileOptions();

// For a GPU. It names the captures `params`.
expr::Emitter MakeEmitter(const Body& body, const Schedule& schedule);

// `params` has the captures, and gets the other members.
std::string WriteSource(const Body& body, const Schedule& schedule, ParameterStruct& params,
                        PlanBuilder& plan);

}  // namespace kcd::pointwise
