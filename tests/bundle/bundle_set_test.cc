// Bundles of real plans, whose modules were never compiled.

#include "client/cpp/bundle/bundle_set.h"

#include <algorithm>
#include <random>
#include <set>

#include "client/cpp/bundle/used_artifacts.h"
#include "client/cpp/runtime/binder.h"
#include "kernels/planner.h"
#include "proto/support/artifact_file.h"
#include "proto/support/bundle_file.h"
#include "proto/support/bundle_match.h"
#include "proto/support/envelope.h"
#include "proto/support/request_file.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using absl::StatusCode;
using Request = v1::CompileKernelRequest;

Request Parsed(const std::string& text, const std::string& target = "sm_90a") {
  Request request = Must(ParseRequest(text));
  request.set_target(target);
  return request;
}

Request Doubling(const std::string& layout, const std::string& more = "",
                 const std::string& target = "sm_90a") {
  return Parsed(R"(tensors { name: "x" dtype: "float32" )" + layout + " } " + more +
                    R"( pointwise { code: "out = 2 * x" outputs: "out" })",
                target);
}

v1::Artifact Built(const Request& request) {
  v1::Artifact artifact = Must(PlanKernel(request)).artifact;
  for (v1::Module& module : *artifact.mutable_modules()) module.set_image("image");
  return artifact;
}

std::string BundleOf(const std::vector<Request>& requests) {
  BundleWriter writer;
  for (const Request& request : requests) Must(writer.Add(Built(request)));
  return Must(writer.Encode());
}

client::BundleSet BundleSetOf(const std::string& bytes) {
  client::BundleSet bundles;
  bundles.Add("model.kcdb", Must(DecodeBundle(bytes)));
  return bundles;
}

// The bundle's answer is, byte for byte, what planning the request anew gives.
bool ServesAsPlanned(const client::BundleSet& bundles, const Request& request) {
  return Must(bundles.Find(request)) == EncodeArtifact(Built(request));
}

std::string WhyMissing(const client::BundleSet& bundles, const Request& request) {
  return Failure(bundles.Find(request), StatusCode::kNotFound);
}

std::string Sealed(const v1::Bundle& bundle, uint32_t version = 1) {
  return Envelope{.magic = "\x89KCB\r\n\x1a\n", .version = version}.Seal(
      bundle.SerializeAsString());
}

TEST_CASE("A bundle's bytes depend on neither order nor repeats, and it shares modules") {
  const Request a = Doubling("shape: 64");
  const Request b = Doubling("shape: 4096");
  const Request c = Doubling("shape: 64", "", "sm_80");
  const std::string bytes = BundleOf({a, b});
  CHECK(bytes == BundleOf({b, a, b}));
  CHECK(bytes != BundleOf({a, b, c}));
  const v1::Bundle bundle = Must(DecodeBundle(bytes));
  CHECK(bundle.entries_size() == 2);
  CHECK(bundle.modules_size() == 1);
  for (const v1::BundleEntry& entry : bundle.entries()) {
    CHECK(EncodeArtifact(Must(Unpack(bundle, entry))) ==
          EncodeArtifact(Built(entry.artifact().provenance().request())));
  }
}

TEST_CASE("A bundle that is cut anywhere, or has any byte changed, is refused") {
  const std::string bytes = BundleOf({Doubling("shape: 64")});
  for (size_t at = 0; at < bytes.size(); at += at < 100 ? 1 : 97) {
    CHECK_THAT(Failure(DecodeBundle(bytes.substr(0, at)), StatusCode::kDataLoss), Has("cut short"));
    std::string changed = bytes;
    changed[at] ^= 0x10;
    CHECK_FALSE(DecodeBundle(changed).ok());
  }
  CHECK_THAT(Failure(DecodeBundle(bytes + "\n"), StatusCode::kDataLoss), Has("damaged"));
}

TEST_CASE("A bundle with a good checksum is still checked") {
  const Request request = Doubling("shape: 64");
  v1::Bundle bundle = Must(DecodeBundle(BundleOf({request})));
  SECTION("for its versions") {
    CHECK_THAT(Failure(DecodeBundle(Sealed(bundle, 2)), StatusCode::kFailedPrecondition),
               Has("format version 2 but this kcd reads up to 1"));
    bundle.set_digest_version(2);
    CHECK_THAT(Failure(DecodeBundle(Sealed(bundle)), StatusCode::kFailedPrecondition),
               Has("index has version 2"));
  }
  SECTION("for a module that is not there") {
    bundle.mutable_entries(0)->set_modules(0, 1);
    Failure(DecodeBundle(Sealed(bundle)), StatusCode::kDataLoss);
  }
  SECTION("for a module that claims a terabyte") {
    bundle.set_modules(0, std::string("\x28\xb5\x2f\xfd\xe0\0\0\0\0\0\1\0\0", 13));
    Failure(DecodeBundle(Sealed(bundle)), StatusCode::kDataLoss);
  }
  SECTION("for a module that does not decompress") {
    bundle.mutable_modules(0)->resize(100);
    CHECK_THAT(Failure(BundleSetOf(Sealed(bundle)).Find(request), StatusCode::kDataLoss),
               Has("model.kcdb: the bundle is damaged"));
  }
  SECTION("for an index that leads to another kernel") {
    Request other = request;
    other.mutable_pointwise()->set_code("out = 3 * x");
    const v1::Bundle others = Must(DecodeBundle(BundleOf({other})));
    bundle.mutable_entries(0)->set_request_digest(others.entries(0).request_digest());
    CHECK_THAT(WhyMissing(BundleSetOf(Sealed(bundle)), other), Has("not the kernel"));
  }
  SECTION("for a plan that a later version made") {
    bundle.mutable_entries(0)->mutable_artifact()->set_plan_version(99);
    CHECK_THAT(WhyMissing(BundleSetOf(Sealed(bundle)), request), Has("needs plan version 99"));
  }
}

TEST_CASE("Of the variants that could serve, a bundle gives the one that a planner would") {
  const client::BundleSet bundles = BundleSetOf(BundleOf({
      Doubling("shape: [64, 64]"),
      Doubling("shape: [64, 64] alignment: 4"),
      Doubling("shape: [64, 64] strides: [1, 64]"),
      Doubling("shape: [64, 64] strides: [256, 2]"),
  }));
  CHECK(ServesAsPlanned(bundles, Doubling("shape: [8, 1024]")));
  CHECK(ServesAsPlanned(bundles, Doubling("shape: [8, 1024] alignment: 8")));
  CHECK(ServesAsPlanned(bundles, Doubling("shape: [1024, 8] strides: [1, 1024]")));
  CHECK(ServesAsPlanned(bundles, Doubling("shape: [8, 128] strides: [1024, 2]")));
}

TEST_CASE("A bundle's artifact takes the defaults of the request that it answers") {
  const auto scaled = [](const std::string& value) {
    return Parsed(R"(tensors { name: "x" dtype: "float32" shape: 64 }
                     pointwise { code: "out = s * x" outputs: "out" }
                     scalars { name: "s" dtype: "int32" )" +
                  value + "}");
  };
  const auto mask = [](const std::string& shape) {
    return Parsed(R"(build_block_mask { mask_mod: "q_idx >= kv_idx" shape: )" + shape + "}");
  };
  const client::BundleSet bundles =
      BundleSetOf(BundleOf({scaled("value: 2"), mask("[1, 1, 256, 256]")}));
  CHECK(ServesAsPlanned(bundles, scaled("value: 3")));
  CHECK(ServesAsPlanned(bundles, scaled("")));
  CHECK(ServesAsPlanned(bundles, mask("[2, 3, 1000, 2000]")));
  CHECK_THAT(WhyMissing(bundles, scaled("value: 0.5")), Has("default does not fit"));
}

TEST_CASE("A bundle serves a request that lists an output only in that dtype and order") {
  const client::BundleSet bundles =
      BundleSetOf(BundleOf({Doubling("shape: [64, 64] strides: [256, 2]")}));
  const auto with_out = [](const std::string& fields) {
    return Doubling("shape: [8, 16] strides: [64, 2]", R"(tensors { name: "out" )" + fields + "}");
  };
  CHECK(ServesAsPlanned(bundles, with_out(R"(dtype: "float32" shape: [8, 16])")));
  CHECK_THAT(WhyMissing(bundles, with_out(R"(dtype: "float16" shape: [8, 16])")),
             Has("as float32"));
  CHECK_THAT(WhyMissing(bundles, with_out(R"(dtype: "float32" shape: [8, 32])")),
             Has("another shape"));
  WhyMissing(bundles, with_out(R"(dtype: "float32" shape: [8, 16] strides: [1, 8])"));
}

TEST_CASE("A backward pass is found whether or not the request lists the forward pass's results") {
  const auto backward = [](const std::string& shape, std::vector<std::string> names = {}) {
    std::string text = "attention { backward: true }";
    names.insert(names.begin(), {"query", "key", "value"});
    for (const std::string& name : names) {
      text += fmt::format(R"( tensors {{ name: "{}" dtype: "bf16" shape: {} }})", name, shape);
    }
    return Parsed(text);
  };
  const client::BundleSet bundles = BundleSetOf(BundleOf({backward("[1, 2, 512, 64]")}));
  CHECK(ServesAsPlanned(bundles, backward("[2, 4, 1024, 64]")));
  Must(bundles.Find(backward("[2, 4, 1024, 64]", {"out", "grad_out"})));
  const std::string why = WhyMissing(bundles, backward("[1, 2, 512, 128]"));
  CHECK_THAT(why, Has("backward pass on query bf16 [1, 2, 512, 128]"));
  CHECK_THAT(why, Has("it needs that query.size(3) == 64"));
}

TEST_CASE("A CPU gets the highest level that it can run, and a GPU no other GPU's code") {
  const client::BundleSet bundles = BundleSetOf(
      BundleOf({Doubling("shape: 64", "", "host_x86_64_v2"),
                Doubling("shape: 64", "", "host_x86_64_v3"), Doubling("shape: 64", "", "sm_90a")}));
  const auto served = [&](const char* target) {
    return Must(DecodeArtifact(Must(bundles.Find(Doubling("shape: 9", "", target))))).target();
  };
  CHECK(served("host_x86_64_v4") == "host_x86_64_v3");
  CHECK(served("host_x86_64_v2") == "host_x86_64_v2");
  CHECK(served("9.0") == "sm_90a");
  for (const char* target : {"host_x86_64", "host_aarch64", "sm_80", "sm_100"}) {
    CHECK_THAT(WhyMissing(bundles, Doubling("shape: 64", "", target)), Has("it is for sm_90a"));
  }
}

TEST_CASE("An artifact serves only requests for its own configuration") {
  const Request plain = Doubling("shape: 64");
  Request tuned = plain;
  tuned.set_configuration("knob=1");
  v1::Artifact artifact = Built(plain);
  *artifact.mutable_provenance()->mutable_request() = tuned;
  BundleWriter writer;
  Must(writer.Add(artifact));
  const client::BundleSet bundles = BundleSetOf(Must(writer.Encode()));
  CHECK(Must(bundles.Find(tuned)) == EncodeArtifact(artifact));
  CHECK_THAT(WhyMissing(bundles, plain), Has("its configuration is `knob=1`"));

  const client::BundleSet defaults = BundleSetOf(BundleOf({plain}));
  CHECK_THAT(WhyMissing(defaults, tuned), Has("its configuration is the default"));
  tuned.set_configuration("");
  CHECK(ServesAsPlanned(defaults, tuned));
}

TEST_CASE("An artifact serves a request exactly when the binder takes that request's examples") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&](std::vector<int64_t> among) { return among[random() % among.size()]; };
  const auto any_request = [&](const std::string& kernel, const std::string& target) {
    Request request = Parsed(kernel, target);
    const std::array sizes = {pick({0, 1, 7, 64, 64}), pick({1, 8, 33, 64, 4096, 1 << 26})};
    for (const char* name : {"x", "y"}) {
      v1::Tensor& tensor = *request.add_tensors();
      tensor.set_name(name);
      tensor.set_dtype("float32");
      tensor.set_alignment(pick({4, 16, 16, 16}));
      for (const int64_t size : sizes) tensor.add_shape(size);
      const bool transposed = pick({0, 0, 0, 1}) == 1;
      tensor.add_strides(transposed ? 1 : sizes[1] + pick({0, 0, 0, 3}));
      tensor.add_strides(transposed ? sizes[0] : pick({1, 1, 1, 0}));
    }
    return request;
  };
  int served = 0;
  constexpr int kTrials = 600;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string kernel =
        trial % 2 == 0 ? R"(pointwise { code: "out = x + y" outputs: "out" })"
                       : R"(reduction { code: "out = sum(x * y);" outputs: "out" dims: 1 })";
    const std::string target = trial % 3 == 0 ? "host_x86_64_v3" : "sm_90a";
    const v1::Artifact artifact = Built(any_request(kernel, target));
    const v1::LaunchPlan& plan = artifact.plan();
    const Request request = any_request(kernel, target);
    std::vector<client::TensorArgument> tensors;
    for (const v1::Tensor& tensor : request.tensors()) {
      tensors.push_back({tensor.name(),
                         tensor.dtype(),
                         4096 + tensor.alignment(),
                         {tensor.shape().data(), 2},
                         {tensor.strides().data(), 2}});
    }
    const client::Operands operands = Must(client::MatchOperands(plan, tensors, {}));
    const auto bound = client::Bind(plan, operands, 132);
    const bool binds = bound.ok() && client::CheckPassedAlignment(*bound, operands.words).ok();
    INFO(request.ShortDebugString());
    REQUIRE(CheckServes(artifact, request).ok() == binds);
    served += binds;
  }
  CHECK(served > kTrials / 20);
  CHECK(served < kTrials / 2);
}

TEST_CASE("Past its limit a process keeps only requests, and past that it refuses to save") {
  int fetches = 0;
  const auto source = std::make_shared<const client::Compiler>(
      [&](const Request& request, const client::Hooks&) -> absl::StatusOr<std::string> {
        ++fetches;
        return EncodeArtifact(Built(request));
      });
  const std::string first = EncodeArtifact(Built(Doubling("shape: 100")));
  client::UsedArtifacts used(first.size() + 1000);
  for (const char* shape : {"shape: 100", "shape: 104", "shape: 108", "shape: 100", "shape: 104"}) {
    used.Note(Doubling(shape), EncodeArtifact(Built(Doubling(shape))), source);
  }
  std::multiset<int64_t> sizes;
  const auto take = [&](const v1::Artifact& artifact) {
    sizes.insert(artifact.provenance().request().tensors(0).shape(0));
    return absl::OkStatus();
  };
  Must(used.ForEach({}, take));
  CHECK(sizes == std::multiset<int64_t>{100, 104, 108});
  CHECK(fetches == 2);

  for (int size = 0; size < 2000; ++size) {
    used.Note(Doubling(fmt::format("shape: {}", size)), first + "other", source);
  }
  CHECK_THAT(Failure(used.ForEach({}, take), StatusCode::kResourceExhausted), Has("bundle export"));
}

}  // namespace
}  // namespace kcd::test
