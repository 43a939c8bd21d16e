// Joins the parts of a module's Assembly (artifact.proto).
//
// A routine is a piece of C++ that is compiled once, and inlined as PTX wherever it is used. It is
// written as a kernel whose name starts with kRoutinePrefix, and has its operands from
// kernels/device/routine.cuh. It may declare the parameters of the kernel that uses it, and read
// them.

#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd {

inline constexpr std::string_view kRoutinePrefix = "kcd_routine_";

// What compiles one of the parts of `whole` to PTX. It has nothing of the other parts.
v1::ModuleInputs InputsOfPart(const v1::ModuleInputs& whole, const v1::SourceFile& part);

// Whether that is what a compiled module is. Every part defines a routine or uses one.
bool IsPart(const v1::Module& module);

// The declarations and kernels of `own` and of the compiled `parts`, with the routines inlined, and
// without the directives that start a file.
absl::StatusOr<std::string> JoinPtx(std::string_view own, std::span<const std::string> parts);

}  // namespace kcd
