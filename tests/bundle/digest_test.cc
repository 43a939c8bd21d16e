#include "proto/support/request_digest.h"

#include <set>

#include "proto/support/request_file.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

std::string DigestOf(const std::string& text) {
  return Hex(RequestDigest(Must(ParseRequest(text))));
}

const std::string kX = R"(tensors { name: "x" dtype: "float32" shape: [4, 8] } )";
const std::string kScale = R"(scalars { name: "s" dtype: "float64" value: 2 } )";
const std::string kSum = R"(reduction { code: "out = sum(x) * s" outputs: "out" dims: -1 } )";
const std::string kQuery = R"(tensors { name: "query" dtype: "bf16" shape: [1, 2, 3, 64] } )";

// Worked out from the words of bundle.proto, by a program that shares no code with kcd.
TEST_CASE("Version 1 of a request's digest never changes") {
  CHECK(DigestOf(kX + kScale + kSum) ==
        "fe1fcddfe523c29a10d48974a374dac2bbcd3f6df6c931000ca612071b1946d3");
  CHECK(DigestOf(kQuery + R"(attention { mask_mod: "q_idx >= kv_idx" scale: 0.125 backward: true
                                         block_mask { block_size: [64, 128] } })") ==
        "7c4b1a7a1eaacb44b967473134cfe1cac82f8e27a71a48537d30498db2c9b6fd");
  CHECK(DigestOf(R"(source { code: "a" headers { name: "h" text: "b" } options: ["-G", ""] })") ==
        "285a31380cdcd7a7c73ffdcd99477211c82467b1f0a5592c49b0ee9044d70bf7");
  CHECK(DigestOf(R"(build_block_mask { mask_mod: "b < h" shape: [1, 2, 3, 4] }
                    clamp_indices: true)") ==
        "299e9ae8c4c47a343b790fe58691e14cd3a67202a77da7acfa139fe8f9368093");
}

TEST_CASE("Examples, spellings, targets and call options do not change a request's digest") {
  CHECK(DigestOf(kX + kScale + kSum) ==
        DigestOf(R"(tensors { name: "x" dtype: "torch.float" shape: [9, 1] strides: [1, 9]
                              alignment: 4 }
                    scalars { name: "s" dtype: "double" }
                    configuration: "a=1" target: "sm_80" call { no_cache: true driver_version: 13000 } )" +
                 kSum));
  CHECK(DigestOf(kQuery + "attention {}") ==
        DigestOf(kQuery + R"(tensors { name: "out" dtype: "bf16" shape: [1, 2, 3, 64] }
                             attention {})"));
  CHECK(DigestOf("build_block_mask { shape: [1, 1, 8, 8] }") ==
        DigestOf("build_block_mask { shape: [2, 3, 4, 5] }"));
}

TEST_CASE("Requests that compute different things have different digests") {
  const std::vector<std::string> requests = {
      kX + kScale + kSum,
      kX + kSum,
      kX + kScale + kSum + "clamp_indices: true",
      R"(tensors { name: "x" dtype: "float32" shape: [32] } )" + kScale + kSum,
      R"(tensors { name: "x" dtype: "float16" shape: [4, 8] } )" + kScale + kSum,
      R"(tensors { name: "y" dtype: "float32" shape: [4, 8] } )" + kScale + kSum,
      kX + R"(tensors { name: "out" dtype: "float16" shape: 4 } )" + kScale + kSum,
      kX + kScale + R"(reduction { code: "out = sum(x) * s" outputs: "out" dims: 0 })",
      kX + kScale + R"(reduction { code: "out = sum(x) * s" outputs: "out" })",
      kX + kScale + R"(pointwise { code: "out = sum(x) * s" outputs: "out" })",
      kQuery + "attention {}",
      kQuery + "attention { scale: 0 }",
      kQuery + "attention { block_mask {} }",
      kQuery + "attention { block_mask { lengths: [3, 3] } }",
      kQuery + R"(attention { mask_mod: "b" })",
      kQuery + R"(attention { score_mod: "b" })",
      R"(source { options: ["a", "b"] })",
      R"(source { options: ["ab"] })",
      R"(source { options: ["b", "a"] })",
  };
  std::set<std::string> digests;
  for (const std::string& request : requests) digests.insert(DigestOf(request));
  CHECK(digests.size() == requests.size());
}

TEST_CASE("A field from a later version changes a request's digest") {
  const v1::CompileKernelRequest known = Must(ParseRequest(kX + kScale + kSum));
  v1::CompileKernelRequest later = known;
  v1::Reduction& reduction = *later.mutable_reduction();
  reduction.GetReflection()->MutableUnknownFields(&reduction)->AddVarint(99, 1);
  CHECK(RequestDigest(later) != RequestDigest(known));
}

}  // namespace
}  // namespace kcd::test
