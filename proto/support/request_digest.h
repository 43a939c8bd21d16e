// What names a kernel apart from the sizes that it is run on and from who compiles it.
//
// Requests with equal digests compute the same thing, so an artifact of one serves the other if it
// suits the device and its guards pass. kcd/v1/bundle.proto specifies the digest.

#pragma once

#include <cstdint>

#include "base/sha256.h"
#include "kcd/v1/request.pb.h"

namespace kcd {

// Digests are stored, so within a version a request's digest never changes, even as the schema
// gains fields.
inline constexpr uint32_t kRequestDigestVersion = 1;

// It leaves out `target`, `call`, `configuration`, tensors' sizes, strides and alignment (but not
// their ranks), scalars' values, `build_block_mask.shape`, and the tensors that a request for
// attention or a block mask need not list. Every other field counts, also one that is added later.
// The request need not be valid.
Digest RequestDigest(const v1::CompileKernelRequest& request);

}  // namespace kcd
