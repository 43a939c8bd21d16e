// Plans users' own CUDA source (docs/cuda-source.md).

#pragma once

#include "kcd/v1/request.pb.h"
#include "kernels/plan/operands.h"
#include "kernels/plan/planned_kernel.h"
#include "proto/support/target.h"

namespace kcd::source {

// The artifact has one module. Its launch, if it has one, is not whole until FillInSymbol.
absl::StatusOr<PlannedKernel> PlanSource(const v1::Source& source, const Operands& operands,
                                         const Target& target);

// Gives the launch of a compiled artifact the symbol that the compiler chose for its kernel.
void FillInSymbol(v1::Artifact& artifact);

}  // namespace kcd::source
