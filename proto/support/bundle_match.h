// Whether an artifact that was made for one request serves another, and which of several is best.
//
// Nothing here looks at targets or devices. Plans need not have been checked.

#pragma once

#include <compare>
#include <vector>

#include "base/sha256.h"
#include "base/status.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd {

// Where to look for artifacts that may serve `request`: its own digest, and those of the same
// request without the outputs that a client appends when it asks for another variant.
std::vector<Digest> DigestsToSearch(const v1::CompileKernelRequest& request);

// For an artifact of one of those digests. OK if it has the request's configuration, takes its
// examples, and allocates the outputs that the request describes in their order of strides.
// Otherwise the message says what does not hold. A guard on anything of which the request has no
// example is left to the launch.
absl::Status CheckServes(const v1::Artifact& artifact, const v1::CompileKernelRequest& request);

// How like a request's examples an artifact's own are. Guards say where a variant is right, and a
// slow and general one is right nearly everywhere. Of those that serve, the most alike is the
// likeliest to be the one that a planner would choose, and a client has no planner to ask.
struct Likeness {
  // Minus the tensors that differ in alignment, or in which strides are dense, odd or 0.
  int layouts = 0;
  // Minus the sum of |log(ratio)| over the sizes and strides.
  double sizes = 0;

  auto operator<=>(const Likeness&) const = default;
};
Likeness LikenessOf(const v1::Artifact& artifact, const v1::CompileKernelRequest& request);

// Makes an artifact that serves `request` the answer to it, with its examples and its scalars'
// defaults. The target stays the artifact's.
void Readdress(const v1::CompileKernelRequest& request, v1::Artifact& artifact);

}  // namespace kcd
