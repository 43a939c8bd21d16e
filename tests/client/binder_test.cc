#include "client/cpp/runtime/binder.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <random>
#include <set>

#include "client/cpp/runtime/plan_check.h"
#include "tests/client/artifacts.h"

namespace kcd::client {
namespace {

using test::Failure;
using test::Has;
using test::Must;
using test::ReadArtifact;
using Sizes = std::vector<int64_t>;

struct Argument {
  std::string name;
  uint64_t address;
  Sizes sizes;
  Sizes strides;
  std::string dtype = "float32";
};

absl::StatusOr<Operands> Match(const v1::Artifact& artifact, const std::vector<Argument>& tensors,
                               const std::vector<ScalarArgument>& scalars = {{"a", 2.0}}) {
  std::vector<TensorArgument> arguments;
  arguments.reserve(tensors.size());
  for (const Argument& t : tensors)
    arguments.push_back({t.name, t.dtype, t.address, t.sizes, t.strides});
  return MatchOperands(artifact.plan(), arguments, scalars);
}

// Every step of the plan up to the launch.
absl::Status Prepare(const v1::Artifact& artifact, const std::vector<Argument>& tensors,
                     const std::vector<ScalarArgument>& scalars = {{"a", 2.0}}) {
  KCD_ASSIGN_OR_RETURN(const Operands operands, Match(artifact, tensors, scalars));
  KCD_ASSIGN_OR_RETURN(const BoundPlan bound, Bind(artifact.plan(), operands, 132));
  KCD_RETURN_IF_ERROR(CheckWords(bound, operands.words));
  std::string parameters = bound.parameters;
  PatchParameters(bound, {operands.words}, parameters.data());
  return absl::OkStatus();
}

// The offset of each byte of each element.
std::multiset<int64_t> Bytes(int64_t address, const Layout& layout, size_t dim = 0) {
  std::multiset<int64_t> bytes;
  if (dim == layout.sizes.size()) {
    for (int i = 0; i < layout.element_bytes; ++i) bytes.insert(address + i);
    return bytes;
  }
  for (int64_t i = 0; i < layout.sizes[dim]; ++i) {
    bytes.merge(Bytes(address + i * layout.strides[dim] * layout.element_bytes, layout, dim + 1));
  }
  return bytes;
}

TEST_CASE("Overlap agrees with listing every byte") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto any_layout = [&] {
    Layout layout{1 << below(3)};
    for (int rank = below(4); rank > 0; --rank) {
      layout.sizes.push_back(below(20) == 0 ? 0 : 1 + below(4));
      layout.strides.push_back(below(14));
    }
    return layout;
  };
  int interleaved = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Layout a = any_layout();
    const Layout b = any_layout();
    const int a_address = below(40);
    const int b_address = below(40);
    const auto a_bytes = Bytes(a_address, a);
    const auto b_bytes = Bytes(b_address, b);
    const bool shared =
        std::ranges::any_of(a_bytes, [&](int64_t at) { return b_bytes.contains(at); });
    CAPTURE(a.element_bytes, a.sizes, a.strides, a_address, b.element_bytes, b.sizes, b.strides,
            b_address);
    REQUIRE(MayOverlap(a_address, a, b_address, b) == shared);
    REQUIRE(MayOverlapItself(a) == (std::ranges::adjacent_find(a_bytes) != a_bytes.end()));
    interleaved += !shared && !b_bytes.empty() && a_address < b_address &&
                   b_address < a_address + *ExtentBytes(a);
  }
  CHECK(interleaved > 100);
}

TEST_CASE("Slices of one large buffer are seen to be apart") {
  const Layout half{2, {64, 8192, 4096}, {int64_t{8192} * 8192, 8192, 1}};
  CHECK_FALSE(MayOverlap(0, half, 8192, half));
  CHECK(MayOverlap(0, half, 8190, half));
  const Layout every_other{4, {int64_t{1} << 32}, {2}};
  CHECK_FALSE(MayOverlap(0, every_other, 4, every_other));
  CHECK_FALSE(MayOverlapItself(half));
}

TEST_CASE("An output that is left out gets the plan's layout") {
  const v1::Artifact artifact = ReadArtifact("affine");
  const Operands operands = Must(Match(artifact, {{"x", 0x1000, {7}}}));
  const BoundPlan bound = Must(Bind(artifact.plan(), operands, 132));
  CHECK(bound.tensors[1].layout == Layout{4, {7}, {1}});
  CHECK_FALSE(bound.tensors[1].passed);
  CHECK(operands.words == std::vector<Word>{0x1000, 0, std::bit_cast<Word>(2.0), 0});
}

TEST_CASE("Wrong operands are refused by name, with the cure") {
  const v1::Artifact affine = ReadArtifact("affine");
  const Argument x{"x", 0x1000, {8}};
  const Argument out{"out", 0x2000, {8}};
  Must(Prepare(affine, {out, {"x", 0x1000, {8}, {}, "torch.FLOAT"}}));
  const auto refusal = [&](const std::vector<Argument>& tensors,
                           const std::vector<ScalarArgument>& scalars = {{"a", 2.0}}) {
    return Failure(Prepare(affine, tensors, scalars));
  };
  CHECK_THAT(refusal({out}), Has("tensor `x` is missing"));
  CHECK_THAT(refusal({x, x}), Has("`x` is passed twice"));
  CHECK_THAT(refusal({x, {"otu", 0x2000, {8}}}), Has("did you mean `out`"));
  CHECK_THAT(refusal({x, {"a", 0x2000, {}}}), Has("`a` is a scalar"));
  CHECK_THAT(refusal({x}, {{"out", 1.0}}), Has("`out` is a tensor"));
  CHECK_THAT(refusal({{"x", 0x1000, {8}, {}, "half"}}),
             Has("is float16, but the kernel was compiled for float32"));
  CHECK_THAT(refusal({{"x", 0x1000, {2, 4}}}),
             Has("shape [2, 4], but the kernel was compiled for rank 1"));
  CHECK_THAT(refusal({{"x", 0x1000, {8}, {-1}}}), Has("neither may be negative"));
  CHECK_THAT(refusal({{"x", 0x1000, {8}, {1, 1}}}), Has("1 sizes but 2 strides"));
  CHECK_THAT(refusal({{"x", 0x1000, {8}, {int64_t{1} << 62}}}), Has("no memory can hold"));
  CHECK_THAT(refusal({{"x", 0, {8}}, out}), Has("`x` has a null address"));
  CHECK_THAT(refusal({{"x", 0x1002, {8}}, out}), Has("in the middle of a float32"));
  CHECK_THAT(refusal({x, {"out", 0x2000, {9}}}), Has("has shape [9], but these inputs give [8]"));
  CHECK_THAT(refusal({x, out}, {}), Has("scalar `a` is missing"));
  CHECK_THAT(refusal({x, out}, {{"a", 1.0}, {"b", 1.5}}), Has("`b` is int32, but got 1.5"));
  CHECK_THAT(refusal({x, out}, {{"a", 1.0}, {"b", int64_t{1} << 31}}),
             Has("cannot hold 2147483648"));
}

TEST_CASE("The first guard that fails decides") {
  const v1::Artifact affine = ReadArtifact("affine");
  CHECK(Failure(Prepare(affine, {{"x", 0x1000, {1001}, {2}}})) ==
        "x has 1001 elements, and must have fewer than 1000");
  CHECK(Failure(Prepare(affine, {{"x", 0x1000, {8}, {2}}}), absl::StatusCode::kAborted) ==
        "x is contiguous");
}

TEST_CASE("Alignment is guarded unless the tensor is empty") {
  const v1::Artifact affine = ReadArtifact("affine");
  CHECK(absl::IsAborted(Prepare(affine, {{"x", 0x1004, {8}}, {"out", 0x2000, {8}}})));
  Must(Prepare(affine, {{"x", 0x1004, {0}}, {"out", 0, {0}}}));
}

TEST_CASE("An output may be its input only where the plan allows, and then exactly") {
  v1::Artifact affine = ReadArtifact("affine");
  const Argument x{"x", 0x1000, {8}};
  Must(Prepare(affine, {x, {"out", 0x1000, {8}}}));
  Must(Prepare(affine, {x, {"out", 0x1020, {8}}}));
  CHECK_THAT(Failure(Prepare(affine, {x, {"out", 0x101c, {8}}})), Has("`out` overlaps `x`"));
  CHECK_THAT(Failure(Prepare(affine, {x, {"out", 0x1000, {8}, {2}}})), Has("`out` overlaps `x`"));
  CHECK_THAT(Failure(Prepare(affine, {x, {"out", 0x2000, {8}, {0}}})), Has("overlaps itself"));
  affine.mutable_plan()->mutable_tensors(1)->clear_may_replace();
  CHECK_THAT(Failure(Prepare(affine, {x, {"out", 0x1000, {8}}})), Has("`out` overlaps `x`"));
}

TEST_CASE("A number that does not fit its place fails the launch") {
  const v1::Artifact steps = ReadArtifact("steps");
  const auto with = [&](const char* name, int64_t value) {
    return Prepare(steps, {{"x", 0x1000, {8, 64}, {}, "float16"}}, {{name, value}});
  };
  Must(with("shift", 0xffffffff));
  Must(with("shift", -0x80000000LL));
  CHECK_THAT(Failure(with("shift", int64_t{1} << 32)), Has("32-bit parameter"));
  CHECK_THAT(Failure(with("rows", int64_t{1} << 31)), Has("the grid's x would be 2147483648"));
  CHECK_THAT(Failure(with("rows", int64_t{1} << 60)), Has("passes 64 bits"));
  CHECK_THAT(Failure(with("flag", 2)), Has("is bool, which cannot hold 2"));
}

TEST_CASE("A fill outside its memory is refused") {
  v1::Artifact steps = ReadArtifact("steps");
  steps.mutable_plan()->mutable_steps(0)->mutable_fill()->set_words(2);
  CHECK_THAT(Failure(Prepare(steps, {{"x", 0x1000, {8, 64}, {}, "float16"}}, {}),
                     absl::StatusCode::kDataLoss),
             Has("not its own"));
}

TEST_CASE("The request for another variant describes the operands") {
  v1::Artifact affine = ReadArtifact("affine");
  const auto tensors = [&](const std::vector<Argument>& arguments) {
    const auto request = Must(RequestFor(affine, Must(Match(affine, arguments)), 132));
    CHECK(request.pointwise().code() == "out = a * x + b");
    std::string text;
    for (const v1::Tensor& t : request.tensors()) {
      text += fmt::format("{} {} {} {} {}; ", t.name(), t.dtype(), t.shape(0), t.strides(0),
                          t.alignment());
    }
    return text;
  };
  CHECK(tensors({{"x", 0x1008, {5}, {3}}}) == "x float32 5 3 8; ");
  CHECK(tensors({{"x", 0x1000, {5}}, {"out", 0x2004, {5}, {2}}}) ==
        "x float32 5 1 16; out float32 5 2 4; ");

  affine.mutable_provenance()->mutable_request()->add_tensors()->set_name("out");
  CHECK(tensors({{"x", 0x1004, {6}}}) == "x float32 6 1 4; out float32 6 1 16; ");
}

TEST_CASE("An artifact for a newer launcher says to upgrade") {
  v1::Artifact artifact = ReadArtifact("affine");
  artifact.set_plan_version(1000);
  CHECK_THAT(Failure(CheckArtifact(artifact), absl::StatusCode::kFailedPrecondition),
             Has("needs plan version 1000"));
}

TEST_CASE("A malformed plan is refused with its place") {
  const auto refusal = [](const std::function<void(v1::LaunchPlan&)>& damage) {
    v1::Artifact artifact = ReadArtifact("affine");
    Must(CheckArtifact(artifact));
    damage(*artifact.mutable_plan());
    return Failure(CheckArtifact(artifact), absl::StatusCode::kDataLoss);
  };
  const auto field = [](v1::LaunchPlan& plan, int i) {
    return plan.mutable_steps(0)->mutable_launch()->mutable_parameters(0)->mutable_fields(i);
  };
  CHECK_THAT(refusal([](auto& p) { p.mutable_values(5)->set_args(0, 5); }), Has("values[5]"));
  CHECK_THAT(refusal([](auto& p) { p.mutable_values(2)->set_dim(1); }), Has("values[2]"));
  CHECK_THAT(refusal([](auto& p) { p.mutable_tensors(1)->set_strides(0, 4); }),
             Has("before that is computed"));
  CHECK_THAT(refusal([](auto& p) { p.mutable_tensors(0)->set_alignment(0); }), Has("tensors[0]"));
  CHECK_THAT(refusal([](auto& p) { p.mutable_scalars(0)->set_name("x"); }), Has("used twice"));
  CHECK_THAT(refusal([](auto& p) { p.mutable_guards(1)->clear_kind(); }), Has("guards[1]"));
  CHECK_THAT(refusal([&](auto& p) { field(p, 7)->set_offset(53); }), Has("past its parameter"));
  CHECK_THAT(refusal([&](auto& p) { field(p, 7)->set_offset(0xfffffffe); }),
             Has("past its parameter"));
  CHECK_THAT(refusal([&](auto& p) { field(p, 7)->set_offset(50); }), Has("overlap"));
  CHECK_THAT(refusal([&](auto& p) { field(p, 7)->clear_content(); }), Has("content is unknown"));
}

TEST_CASE("A plan with any one byte changed is refused, or is safe to bind") {
  for (const char* name : {"affine", "steps"}) {
    v1::Artifact artifact = ReadArtifact(name);
    const std::string bytes = artifact.plan().SerializeAsString();
    const bool affine = name == std::string_view("affine");
    int refused = 0;
    int bound = 0;
    for (size_t at = 0; at < bytes.size(); ++at) {
      for (const int byte : {0, 1, 2, 3, 8, 13, 16, 24, 127}) {
        std::string changed = bytes;
        changed[at] = static_cast<char>(byte);
        if (!artifact.mutable_plan()->ParseFromString(changed)) continue;
        if (!CheckArtifact(artifact).ok()) {
          ++refused;
        } else if (affine) {
          bound += Prepare(artifact, {{"x", 0x1000, {8}}, {"out", 0x2000, {8}}}).ok();
        } else {
          bound += Prepare(artifact, {{"x", 0x1000, {8, 64}, {}, "float16"}}, {}).ok();
        }
      }
    }
    CHECK(refused > 100);
    CHECK(bound > 100);
  }
}

}  // namespace
}  // namespace kcd::client
