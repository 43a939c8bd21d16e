// Where tiles of keys are too few to fill the GPU, `parts` blocks share each one's steps. Each
// leaves its part of dK and dV here, and convert.cuh adds them up in a fixed order.
//
// A part has kKeyColumns of dK and then those of dV, in the order of a fragment's registers.
//
// Needs the generated Params and constants (backward.cc).

#pragma once

#include "kernels/attention/backward/places.cuh"

namespace kcd {

constexpr int kPartColumns = kKeyColumns + kValueColumns;

inline bool HasParts(const Params& params) { return !kHasSequences && params.parts > 1; }

// This lane's first numbers of a strip of 16 keys. Strips are numbered through the heads of keys.
inline float4* KeyPart(const Params& params, long long strip, unsigned part, int column) {
  return params.key_parts + ((strip * params.parts + part) * kPartColumns + column) * 4 + Lane();
}

// For a whole warp, whose rows start at `first_key`.
template <int kCount>
void StoreKeyPart(const Params& params, const KeyShare& keys, int first_key, int column,
                  const float (&fragment)[kCount]) {
  const long long owner = keys.b * params.query_sums.key_heads + keys.h;
  float4* to = KeyPart(params, owner * params.strips_of_keys + first_key / 16, keys.part, column);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    to[i * 8] = {fragment[i], fragment[i + 1], fragment[i + 2], fragment[i + 3]};
  }
}

}  // namespace kcd
