// Attention's planner, through the real binder. tests/gpu runs the kernels.

#include <rapidcheck.h>

#include <algorithm>
#include <map>
#include <set>

#include "client/cpp/runtime/binder.h"
#include "client/cpp/runtime/plan_check.h"
#include "kernels/attention/mods/interval.cuh"
#include "kernels/candidates.h"
#include "kernels/expr/interpreter.h"
#include "kernels/planner.h"
#include "proto/support/request_file.h"
#include "tests/support/test.h"

namespace kcd {
namespace {

using test::Failure;
using test::Has;
using test::Must;
using Shape = std::vector<int64_t>;

constexpr int kSmCount = 132;

void AddTensor(v1::CompileKernelRequest& request, const std::string& name, const std::string& dtype,
               const Shape& shape) {
  v1::Tensor& tensor = *request.add_tensors();
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
}

// `fields` are those of the Attention message, in protobuf's text format.
v1::CompileKernelRequest Request(const std::string& fields, const Shape& query = {2, 4, 500, 64},
                                 Shape key = {}, Shape value = {}) {
  auto request = Must(ParseRequest("target: 'sm_90a' attention {" + fields + "}"));
  if (key.empty()) key = query;
  if (value.empty()) value = key;
  AddTensor(request, "query", "bfloat16", query);
  AddTensor(request, "key", "bfloat16", key);
  AddTensor(request, "value", "bfloat16", value);
  return request;
}

v1::Artifact Plan(const v1::CompileKernelRequest& request) {
  v1::Artifact artifact = Must(PlanKernel(request)).artifact;
  for (v1::Module& module : *artifact.mutable_modules()) module.set_image("not compiled");
  Must(client::CheckArtifact(artifact));
  return artifact;
}

std::string Setting(const v1::CompileKernelRequest& request, const std::string& name) {
  const v1::Artifact artifact = Plan(request);
  for (const v1::Setting& setting : artifact.provenance().settings()) {
    if (setting.name() == name) return setting.value();
  }
  return "";
}

// Binds the plan to the tensors of another request.
absl::StatusOr<client::BoundPlan> BindTo(const v1::Artifact& artifact,
                                         const v1::CompileKernelRequest& call,
                                         int sm_count = kSmCount) {
  std::vector<client::TensorArgument> tensors;
  for (const v1::Tensor& tensor : call.tensors()) {
    tensors.push_back({tensor.name(),
                       tensor.dtype(),
                       (tensors.size() + 1) << 44,
                       {tensor.shape().data(), static_cast<size_t>(tensor.shape_size())},
                       {tensor.strides().data(), static_cast<size_t>(tensor.strides_size())}});
  }
  KCD_ASSIGN_OR_RETURN(const auto operands, client::MatchOperands(artifact.plan(), tensors, {}));
  return client::Bind(artifact.plan(), operands, sm_count);
}

std::map<std::string, std::string> Sources(const v1::Artifact& artifact) {
  std::map<std::string, std::string> sources;
  for (const v1::Module& module : artifact.modules()) {
    sources[module.name()] = module.inputs().SerializeAsString();
  }
  return sources;
}

TEST_CASE("Attention's shapes must fit, in the request and at every launch") {
  const auto [query, key, value, message] = GENERATE(table<Shape, Shape, Shape, std::string>({
      {{2, 4, 99, 64}, {2, 3, 99, 64}, {}, "`query` has 4 heads and `key` has 3"},
      {{2, 4, 99, 64}, {2, 0, 99, 64}, {}, "`query` has 4 heads and `key` has 0"},
      {{2, 4, 99, 64}, {3, 4, 99, 64}, {}, "a batch of 2 but `key` of 3"},
      {{2, 4, 99, 64}, {2, 4, 99, 32}, {}, "head dim 64 but `key` has 32"},
      {{2, 4, 99, 64}, {2, 4, 99, 64}, {2, 4, 98, 64}, "`value` is [2, 4, 98, ...]"},
      {{2, 4, 99, 600}, {}, {}, "`query` has head dim 600; attention takes 1 to 576"},
      {{2, 4, 99, 576}, {}, {}, "`value` has head dim 576; attention takes 1 to 512"},
      {{2, 4, 99, 64}, {2, 4, 99, 64}, {2, 4, 99, 0}, "`value` has head dim 0"},
      {{1, 1, 1LL << 31, 64}, {}, {}, "past the limit of 1000000000"},
      {{1 << 16, 1 << 16, 99, 64}, {}, {}, "split the batch"},
  }));
  const auto wrong = Request("", query, key, value);
  CHECK_THAT(Failure(PlanKernel(wrong)), Has(message));
  const v1::Artifact artifact = Plan(Request(""));
  CHECK_THAT(Failure(BindTo(artifact, wrong)), Has(message));
}

TEST_CASE("A wrong attention request gets one message with the cure") {
  const auto [fields, message] = GENERATE(table<std::string, std::string>({
      {"mask_mod: 'q_idx - kv_idx'", "must give a bool, and this gives int64"},
      {"mask_mod: 'score > 0'", "attention.mask_mod, line 1, column 1"},
      {"score_mod: 'score + k_idx'", "did you mean"},
      {"scale: inf", "attention.scale is inf"},
      {"captured_gradients: 'x'", "set `backward`"},
      {"backward: true captured_gradients: 'key'", "`key` is not a float tensor for the mods"},
      {"block_mask { block_size: 100 }", "multiples of 16, from 16 to 8192"},
      {"block_mask { block_size: [16, 16, 16] }", "has 3 numbers"},
      {"block_mask { lengths: [128, 256] }",
       "built for 128 queries and 256 keys, but there are 500"},
      {"sinks: 'extra'", "attention.sinks names `extra`, which is not among `tensors`"},
      {"value_columns: 32", "a forward pass with no tensor `value`"},
      {"sequences { key_lengths: 'key' }", "it must be int32 [batch]"},
      {"sequences {} block_mask {}", "cannot go with `sequences`"},
      {"sequences { key_starts: 'a' page_table: 'b' }", "set only one"},
      {"sequences { new_key: 'a' new_value: 'b' }", "set new_key and key_lengths"},
      {"sequences { page_table: 'a' } backward: true", "the backward pass takes no page_table"},
      {"sequences { max_keys: 'key' }", "the name of an int32 or int64 scalar"},
  }));
  CHECK_THAT(Failure(PlanKernel(Request(fields))), Has(message));
}

TEST_CASE("The tables of sequences must fit the tensors, in the request and at every launch") {
  const auto paged = [](const Shape& query, const Shape& key, const Shape& starts,
                        const Shape& pages) {
    auto request = Request("sequences { query_starts: 'starts' page_table: 'pages' }", query, key);
    AddTensor(request, "starts", "int32", starts);
    AddTensor(request, "pages", "int32", pages);
    return request;
  };
  const Shape query = {1, 4, 99, 64}, key = {50, 2, 16, 64};
  const auto [wrong, message] = GENERATE_COPY(table<v1::CompileKernelRequest, std::string>({
      {paged({2, 4, 99, 64}, key, {4}, {3, 9}), "`starts` packs its sequences into one"},
      {paged(query, key, {4}, {4, 9}), "`pages` is for 4 sequences, but `starts` is for 3"},
      {paged(query, key, {0}, {0, 9}), "`starts` is empty"},
      {paged(query, {50, 2, 24, 64}, {4}, {3, 9}), "must be a multiple of 16"},
  }));
  CHECK_THAT(Failure(PlanKernel(wrong)), Has(message));
  CHECK_THAT(Failure(BindTo(Plan(paged(query, key, {4}, {3, 9})), wrong)), Has(message));
}

TEST_CASE("Attention refuses operands that it cannot use") {
  auto request = Request("");
  const auto refusal = [&] { return Failure(PlanKernel(request)); };
  SECTION("mixed dtypes") {
    request.mutable_tensors(2)->set_dtype("half");
    CHECK_THAT(refusal(), Has("`value` is float16 but `query` is bfloat16"));
  }
  SECTION("float64") {
    request.mutable_tensors(0)->set_dtype("double");
    CHECK_THAT(refusal(), Has("attention takes float16, bfloat16 or float32"));
  }
  SECTION("no key") {
    request.mutable_tensors(1)->set_name("k");
    CHECK_THAT(refusal(), Has("needs a tensor named `key`"));
  }
  SECTION("three dimensions") {
    request.mutable_tensors(0)->mutable_shape()->RemoveLast();
    CHECK_THAT(refusal(), Has("[batch, heads, length, head dim]"));
  }
  SECTION("a name of the mods' or of attention's own") {
    const std::string name = GENERATE("h", "score", "lse", "grad_out", "kv_indices");
    AddTensor(request, name, "float32", {4});
    CHECK_THAT(refusal(), Has("`" + name + "`"));
  }
  SECTION("an output of another dtype") {
    AddTensor(request, "out", "float32", {2, 4, 500, 64});
    CHECK_THAT(refusal(), Has("`out` is float32; it must be bfloat16"));
  }
  SECTION("an old GPU") {
    request.set_target("7.5");
    CHECK_THAT(refusal(), Has("needs sm_80"));
  }
}

TEST_CASE("Block lists for another length or batch are refused at launch") {
  const auto call = [](int64_t length, Shape lists) {
    auto request = Request("block_mask { no_full_lists: true }", {2, 4, length, 64});
    AddTensor(request, "kv_indices", "int32", lists);
    lists.pop_back();
    AddTensor(request, "kv_num_blocks", "int32", lists);
    return request;
  };
  const v1::Artifact artifact = Plan(call(500, {1, 1, 4, 4}));
  Must(BindTo(artifact, call(600, {2, 4, 5, 9})));
  CHECK_THAT(Failure(BindTo(artifact, call(600, {1, 1, 4, 4}))),
             Has("as for 512 queries, but there are 600"));
  CHECK_THAT(Failure(BindTo(artifact, call(500, {1, 2, 4, 4}))), Has("with 2 heads"));
}

TEST_CASE("A score mod that gives a bool, and an unused operand, each get one warning") {
  auto request = Request("score_mod: 'q_idx >= kv_idx' backward: true");
  AddTensor(request, "spare", "float32", {});
  const std::vector<std::string> warnings = Must(PlanKernel(request)).warnings;
  REQUIRE(warnings.size() == 2);
  CHECK_THAT(warnings[0], Has("no mod uses `spare`"));
  CHECK_THAT(warnings[1], Has("meant to be the mask_mod"));
}

TEST_CASE("An artifact says which path it takes, and why") {
  auto request = Request(GENERATE("", "backward: true"));
  CHECK(Setting(request, "path") == "hopper");
  const auto portable_because = [&](const std::string& reason) {
    CHECK(Setting(request, "path") == "portable");
    CHECK_THAT(Setting(request, "path_reason"), Has(reason));
  };
  request.mutable_tensors(1)->set_alignment(8);
  portable_because("`key`");
  for (v1::Tensor& tensor : *request.mutable_tensors()) tensor.set_dtype("float32");
  portable_because("float32");
  request.set_target("sm_100");
  portable_because("not sm_90a");
  request.mutable_attention()->set_portable(true);
  portable_because("asks for it");

  CHECK(Setting(Request("", {2, 4, 16, 64}), "path") == "decode");
  CHECK(Setting(Request("batch_invariant: true", {2, 4, 16, 64}), "path") == "hopper");
}

TEST_CASE("An artifact serves just the shapes for which the planner would write the same kernels") {
  const std::string fields =
      GENERATE("", "mask_mod: 'q_idx + h >= kv_idx'", "mask_mod: '(q_idx + h) % 3 == kv_idx % 5'");
  const auto draw = [&] {
    const int64_t dim = *rc::gen::element(64, 64, 64, 128);
    const int64_t key_heads = *rc::gen::inRange(1, 4);
    const int64_t length = *rc::gen::element(1, 16, 17, 128, 1000, 70001);
    auto request = Request(fields, {*rc::gen::inRange(1, 4), key_heads * 2, length, dim},
                           {1, key_heads, *rc::gen::inRange(0, 5000), dim});
    const int64_t row = dim + *rc::gen::element(0, 0, 8, 3);
    for (const int64_t stride : {row * length * key_heads * 2, row * length, row, int64_t{1}}) {
      request.mutable_tensors(0)->add_strides(stride);
    }
    return request;
  };
  int served = 0;
  int refused = 0;
  CHECK(rc::check([&] {
    const v1::Artifact artifact = Plan(draw());
    const auto call = draw();
    const auto bound = BindTo(artifact, call);
    ++(bound.ok() ? served : refused);
    RC_ASSERT(bound.ok() || bound.status().code() == absl::StatusCode::kAborted);
    RC_ASSERT(bound.ok() == (Sources(artifact) == Sources(Plan(call))));
  }));
  CHECK(served > 0);
  CHECK(refused > 0);
}

TEST_CASE("An artifact serves its own request on a GPU of any size") {
  CHECK(rc::check([] {
    const auto length = rc::gen::element(1, 20, 104, 197, 512, 3600);
    const int64_t batch = *rc::gen::element(1, 2, 11), heads = *rc::gen::element(1, 12);
    const int64_t dim = *rc::gen::element(64, 128);
    const Shape query = {batch, heads, *length, dim};
    auto request = Request("", query, {batch, heads, *length, dim});
    if (*rc::gen::arbitrary<bool>()) {
      request.mutable_attention()->set_backward(true);
      for (const char* name : {"out", "grad_out"}) AddTensor(request, name, "bfloat16", query);
      AddTensor(request, "lse", "float32", {batch, heads, query[2]});
    }
    RC_ASSERT(BindTo(Plan(request), request, *rc::gen::element(1, 16, 78, 114)).ok());
  }));
}

TEST_CASE("With batch_invariant, the batch changes nothing that orders a query's sums") {
  const int64_t dim = GENERATE(64, 128);
  const int64_t keys = GENERATE(197, 301, 4000);
  const std::string fields = GENERATE("", "score_mod: 'score + bias[h, q_idx, kv_idx]'");
  const bool backward = GENERATE(false, true);
  const auto order_with = [&](int64_t batch) {
    auto request = Request(fields, {batch, 12, 200, dim}, {batch, 12, keys, dim});
    request.mutable_attention()->set_batch_invariant(true);
    request.mutable_attention()->set_backward(backward);
    if (!fields.empty()) AddTensor(request, "bias", "bfloat16", {12, 200, keys});
    const std::string source =
        Sources(Plan(request)).at(backward ? "attention_backward" : "attention_forward");
    std::string constants;
    for (const char* name : {" kTileKeys = ", backward ? " kSeesAllKeys = " : " kSplitsKeys = "}) {
      const size_t start = source.find(name);
      REQUIRE(start != std::string::npos);
      constants += source.substr(start, source.find(';', start) - start);
    }
    return constants;
  };
  for (const int64_t batch : {2, 11, 128}) CHECK(order_with(batch) == order_with(1));
}

TEST_CASE("Names, spacing and the scale cost no compile, and a score mod spares the mask's") {
  const auto sources = [](const std::string& name, const std::string& fields) {
    auto request = Request(fields);
    AddTensor(request, name, "int32", {500});
    return Sources(Plan(request));
  };
  const auto first = sources("doc", "mask_mod: 'doc[q_idx] == doc[kv_idx]'");
  CHECK(first == sources("id", "mask_mod: 'id[ q_idx ]==id[kv_idx]  # same' scale: 3"));
  const auto capped =
      sources("doc", "mask_mod: 'doc[q_idx] == doc[kv_idx]' score_mod: 'tanh(score)'");
  CHECK(capped.at("map_tiles") == first.at("map_tiles"));
  CHECK(capped.at("attention_forward") != first.at("attention_forward"));
}

TEST_CASE("A costly mask is worked out apart from attention, while its bits fit linear memory") {
  const auto sources = [](const std::string& mask, int64_t length) {
    return Sources(Plan(Request("mask_mod: '" + mask + "'", {1, 2, length, 64})));
  };
  const auto first = sources("q_idx % 3 == kv_idx % 5", 8192);
  CHECK(first.contains("store_masks"));
  CHECK(first.at("attention_forward") ==
        sources("q_idx % 7 < kv_idx % 5", 8192).at("attention_forward"));
  CHECK_FALSE(sources("q_idx % 3 == kv_idx % 5", 1 << 15).contains("store_masks"));
  CHECK_FALSE(sources("q_idx >= kv_idx", 8192).contains("store_masks"));

  // One query takes as much room as a tile of them.
  const auto lone = Request("mask_mod: 'kv_idx % 7 == b' batch_invariant: true", {256, 8, 1, 128},
                            {1, 8, 1 << 20, 128});
  CHECK(Must(BindTo(Plan(lone), lone)).workspace_bytes <= 64 << 20);

  const auto backward = [](const std::string& mask) {
    return Sources(Plan(Request("mask_mod: '" + mask + "' backward: true")));
  };
  CHECK(backward("q_idx % 3 == kv_idx % 5").at("attention_backward") ==
        backward("q_idx % 7 < kv_idx % 5").at("attention_backward"));
}

TEST_CASE("Every kernel computes a mask by the same formula") {
  const std::string mask = "mask_mod: 'hypot(q_idx * 0.5, kv_idx * 0.5) < 99' ";
  std::set<std::string> texts;
  for (const char* fields : {"", "portable: true", "backward: true"}) {
    for (const auto& [name, source] : Sources(Plan(Request(mask + fields, {1, 1, 1 << 16, 64})))) {
      const size_t at = source.find("op::Hypot");
      if (at != std::string::npos) texts.insert(source.substr(at, source.find('(', at) - at));
    }
  }
  CHECK(texts.size() == 1);
}

TEST_CASE("The workspace is about two bits for each tile, beside what is linear in the length") {
  constexpr int64_t kLength = 1 << 20;
  constexpr uint64_t kTiles = kLength / 128 * (kLength / 128);
  const auto request = Request("mask_mod: 'q_idx >= kv_idx'", {4, 8, kLength, 128});
  const v1::Artifact artifact = Plan(request);
  CHECK(Must(BindTo(artifact, request)).workspace_bytes <= kTiles / 4 + 1024);
}

TEST_CASE("Building block lists takes two bits for each block, by query and by key") {
  constexpr uint64_t kBlocks = uint64_t{8192} * 8192;
  const auto request =
      Must(ParseRequest("target: 'sm_90a' build_block_mask { mask_mod: 'q_idx % 3 == kv_idx % 5' "
                        "shape: [1, 1, 1048576, 1048576] }"));
  CHECK(Must(BindTo(Plan(request), request)).workspace_bytes <= kBlocks / 2 + 1024);
}

TEST_CASE("Every kernel's shared memory fits its target, in any configuration") {
  const std::map<std::string, uint32_t> limits = {{"sm_80", 163},  {"sm_86", 99},   {"sm_89", 99},
                                                  {"sm_90a", 227}, {"sm_100", 227}, {"sm_120", 99}};
  CHECK(rc::check([&] {
    const auto& [target, kibibytes] = *std::next(limits.begin(), *rc::gen::inRange(0, 6));
    const auto dim = rc::gen::element(8, 64, 72, 128, 136, 192, 200, 256);
    const Shape query = {1, 1, *rc::gen::element(1, 99), *dim};
    auto request =
        Request(*rc::gen::element("", "backward: true"), query, query, {1, 1, query[2], *dim});
    request.set_target(target);
    const char* dtype = *rc::gen::element("half", "float32");
    for (v1::Tensor& tensor : *request.mutable_tensors()) tensor.set_dtype(dtype);
    const std::vector<std::string> candidates = Must(ListCandidates(request));
    RC_ASSERT(candidates.size() > 1U);
    request.set_configuration(
        *rc::gen::oneOf(rc::gen::just(candidates[0]), rc::gen::elementOf(candidates)));
    const v1::LaunchPlan plan = Plan(request).plan();
    for (const v1::Step& step : plan.steps()) {
      const v1::Value& bytes = plan.values(static_cast<int>(step.launch().shared_bytes()));
      RC_ASSERT(bytes.op() == v1::Value::OP_CONSTANT);
      RC_ASSERT(bytes.constant() <= int64_t{kibibytes} * 1024);
    }
  }));
}

TEST_CASE("A configuration sets attention's tile, or is refused with the reason") {
  const auto configured = [](const std::string& configuration, int64_t dim) {
    auto request = Request("", {2, 4, 500, dim});
    request.set_configuration(configuration);
    return request;
  };
  CHECK(Setting(configured("", 128), "tile") == "128 queries x 128 keys");
  CHECK(Setting(configured("", 64), "tile") == "128 queries x 128 keys");
  CHECK(Setting(Request("", {4, 16, 8192, 64}), "tile") == "192 queries x 128 keys");
  CHECK(Setting(configured("tile_queries=192", 128), "tile") == "192 queries x 64 keys");
  CHECK_THAT(Failure(PlanKernel(configured("stages=4", 128))), Has("do not fit in shared memory"));
  CHECK_THAT(Failure(PlanKernel(configured("tile_queries=192", 256))), Has("registers"));
}

TEST_CASE("The intervals that bound a mask hold every value") {
  using interval::Interval;
  using enum expr::Op;
  const std::map<expr::Op, Interval (*)(Interval, Interval)> rules = {
      {kAdd, interval::Add}, {kSub, interval::Sub},
      {kMul, interval::Mul}, {kMin, interval::Min},
      {kMax, interval::Max}, {kFloorDiv, interval::FloorDiv},
      {kMod, interval::Mod}, {kAnd, interval::And},
      {kOr, interval::Or},   {kLt, interval::Lt},
      {kLe, interval::Le},   {kEq, interval::Eq},
      {kNe, interval::Ne},   {kAbs, [](Interval a, Interval) { return interval::Abs(a); }},
  };
  constexpr int64_t kTop = interval::kMax;
  const std::array<int64_t, 15> points = {
      -kTop - 1, -kTop / 2 - 1, -(1LL << 31) - 1, -7,           -1,  0, 1, 2, 5, 6,
      11,        1LL << 31,     1LL << 33,        kTop / 2 + 1, kTop};
  std::vector<std::pair<Interval, int64_t>> cases;
  for (auto low = points.begin(); low != points.end(); ++low) {
    for (auto high = low; high != points.end() && high - low <= 5; ++high) {
      for (auto value = low; value <= high; ++value) cases.push_back({{*low, *high}, *value});
    }
  }
  for (const auto& [op, rule] : rules) {
    int outside = 0;
    for (const auto& [a, x] : cases) {
      for (const auto& [b, y] : cases) {
        const std::array<expr::Number, 2> args = {{{x}, {y}}};
        const int64_t value =
            expr::Evaluate(op, DType::kInt64, std::span(args).first(expr::Info(op).arity)).i;
        const Interval bound = rule(a, b);
        outside += value < bound.low || value > bound.high ? 1 : 0;
      }
    }
    INFO(expr::Info(op).name);
    CHECK(outside == 0);
  }
  CHECK(interval::Lt(interval::Sub({1024, 1151}, {0, 127}), {897, 897}).Is(0));
  CHECK(interval::Mod({-7, -5}, {8, 8}).Within(1, 3));
}

}  // namespace
}  // namespace kcd
