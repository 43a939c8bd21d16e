// Plans attention's forward or backward pass (docs/attention.md).
//
// Each kernel's header describes its algorithm. They run in this order:
//
//   sequences/   index_sequences.cuh and append_keys.cuh
//   masking/     map_tiles.cuh, or read_lists.cuh and remap_tiles.cuh; then store_masks.cuh
//   forward/     hopper.cuh, portable.cuh, or decode.cuh or latent.cuh and then combine.cuh
//   backward/    prepare.cuh, then hopper.cuh or portable.cuh, then convert.cuh
//
// Each is a module of its own, so they compile in parallel, and those without a mod are shared.
// They build on mainloop/, sequences/, masking/, mods/ and common/, each of which uses only those
// after it. For a GPU that is newer than kcd, tiles fit 99 KiB, the least of any since sm_80.

#pragma once

#include "kcd/v1/request.pb.h"
#include "kernels/plan/plan_builder.h"

namespace kcd::attention {

absl::Status PlanAttention(const v1::CompileKernelRequest& request, const Operands& operands,
                           PlanBuilder& plan);

}  // namespace kcd::attention
