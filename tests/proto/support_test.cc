#include <limits>

#include "proto/support/artifact_file.h"
#include "proto/support/dtype.h"
#include "proto/support/target.h"
#include "proto/support/values.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using v1::Value;

TEST_CASE("Dtypes take their usual aliases") {
  CHECK(Must(ParseDType("BF16")) == DType::kBFloat16);
  CHECK(Must(ParseDType("half")) == DType::kFloat16);
  CHECK(Must(ParseDType("torch.float16")) == DType::kFloat16);
  for (int i = 0; i < kDTypeCount; ++i) {
    CHECK(Must(ParseDType(Name(static_cast<DType>(i)))) == static_cast<DType>(i));
  }
  CHECK_THAT(Failure(ParseDType("bflaot16")), Has("did you mean `bfloat16`"));
  CHECK_THAT(Failure(ParseDType("")), Has("no dtype"));
}

TEST_CASE("Targets take their usual spellings") {
  for (const char* text : {"sm_90a", "SM_90", "9.0", "9.0a", "sm90", "90"}) {
    CHECK(Must(ParseTarget(text)).Name() == "sm_90a");
  }
  CHECK(Must(ParseTarget("12.0")).Name() == "sm_120");
  for (const char* text : {"sm_9000", "sm_-90", "sm_80a", "h100", "9", "sm_90 -G"}) {
    CHECK_THAT(Failure(ParseTarget(text)), Has("sm_90a"));
  }
}

TEST_CASE("A GPU that is newer than kcd is a target, and one that is too old is not") {
  for (const int sm : {107, 130, 215}) {
    CHECK(Must(ParseTarget(TargetForDevice(sm).Name())) == Target{.sm = sm});
  }
  CHECK_THAT(Failure(ParseTarget("sm_70")), Has("sm_75 or later"));
}

TEST_CASE("A cubin runs on later minor versions unless its target is exact") {
  CHECK(Must(ParseTarget("sm_80")).RunsOn(86));
  CHECK_FALSE(Must(ParseTarget("sm_86")).RunsOn(80));
  CHECK_FALSE(Must(ParseTarget("sm_80")).RunsOn(90));
  CHECK_FALSE(Must(ParseTarget("sm_100a")).RunsOn(103));
}

TEST_CASE("Plan arithmetic floors, and reports overflow") {
  constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
  CHECK(ApplyOp(Value::OP_DIVIDE, -7, 2, 0) == -4);
  CHECK(ApplyOp(Value::OP_MODULO, -7, 2, 0) == 1);
  CHECK(ApplyOp(Value::OP_MODULO, 7, -2, 0) == -1);
  CHECK(ApplyOp(Value::OP_DIVIDE, 7, 0, 0) == 0);
  CHECK(ApplyOp(Value::OP_MODULO, kMin, -1, 0) == 0);
  CHECK(ApplyOp(Value::OP_BIT_WIDTH, 8, 0, 0) == 4);
  CHECK_FALSE(ApplyOp(Value::OP_DIVIDE, kMin, -1, 0));
  CHECK_FALSE(ApplyOp(Value::OP_MULTIPLY, int64_t{1} << 32, int64_t{1} << 31, 0));
  CHECK_FALSE(ApplyOp(Value::OP_POWER_OF_TWO, 63, 0, 0));
}

TEST_CASE("An artifact that is cut anywhere or has any bit flipped is refused") {
  v1::Artifact artifact;
  artifact.set_target("sm_90a");
  artifact.add_modules()->set_image("image");
  const std::string bytes = EncodeArtifact(artifact);
  CHECK(Must(DecodeArtifact(bytes)).modules(0).image() == "image");
  CHECK_FALSE(DecodeArtifact(bytes + "x").ok());
  for (size_t i = 0; i < bytes.size(); ++i) {
    CHECK_FALSE(DecodeArtifact(bytes.substr(0, i)).ok());
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = bytes;
      damaged[i] = static_cast<char>(damaged[i] ^ 1 << bit);
      CHECK_FALSE(DecodeArtifact(damaged).ok());
    }
  }
}

TEST_CASE("An artifact in a newer format says to upgrade") {
  std::string bytes = EncodeArtifact({});
  bytes[8] = 2;
  CHECK_THAT(Failure(DecodeArtifact(bytes), absl::StatusCode::kFailedPrecondition),
             Has("upgrade kcd"));
}

}  // namespace
}  // namespace kcd::test
