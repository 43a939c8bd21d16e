// Programs as a GPU would run them, against a reference that knows nothing of kernels.
// tests/gpu/test_programs.py and the tests of kcd.fuse hold their meaning to eager PyTorch's.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <random>
#include <regex>

#include "absl/strings/str_split.h"
#include "kernels/candidates.h"
#include "kernels/planner.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/host_kernel.h"
#include "tests/support/nvrtc.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using enum DType;
using Names = std::vector<std::string>;

v1::CompileKernelRequest ProgramRequest(const std::string& code, const Names& outputs,
                                        const HostTensors& tensors) {
  v1::CompileKernelRequest request = PointwiseRequest(code, outputs, tensors);
  request.mutable_program()->set_code(code);
  request.mutable_program()->mutable_outputs()->Assign(outputs.begin(), outputs.end());
  return request;
}

const std::string kRight = "right";

// kRight if the reference allows every element of the results.
std::string Verdict(const v1::CompileKernelRequest& request, const HostTensors& tensors) {
  reference::Evidence evidence{.request = request, .check_all = true};
  evidence.in_parallel = [](uint32_t count, const auto& work) {
    for (uint32_t i = 0; i < count; ++i) work(i);
  };
  const auto& outputs = request.program().outputs();
  for (const auto& [name, tensor] : tensors) {
    (std::count(outputs.begin(), outputs.end(), name) ? evidence.results
                                                      : evidence.inputs)[name] = {
        tensor.dtype, tensor.sizes, tensor.strides,
        std::string_view(tensor.data.get(), tensor.Extent() * SizeOf(tensor.dtype))};
  }
  reference::Tally tally(evidence);
  Must(reference::CheckProgram(evidence, tally));
  return tally.Verdict().value_or(kRight);
}

struct Layer {
  std::string name;
  std::string code;
  Names outputs;
  int kernels = 0;
  // bfloat16, but for `t`, which holds indices.
  std::map<std::string, Sizes> shapes;

  HostTensors Tensors(const std::function<HostTensor(DType, const Sizes&)>& make) const {
    HostTensors tensors;
    for (const auto& [input, shape] : shapes)
      tensors[input] = make(input == "t" ? kInt64 : kBFloat16, shape);
    return tensors;
  }
};

const std::string kRope =
    "h = size(x, -1) // 2\n"
    "y = x * c + cat([-slice(x, -1, h), slice(x, -1, 0, h)], -1) * s\n";

const std::vector<Layer> kLayers = {
    {"a layer norm and its gradients",
     "y = layer_norm(x, size(x, -1), w, b); dx = grad(y, x, g); dw = grad(y, w, g); db = grad(y, "
     "b, g)",
     {"y", "dx", "dw", "db"},
     2,
     {{"x", {3, 11, 96}}, {"w", {96}}, {"b", {96}}, {"g", {3, 11, 96}}}},
    {"the gradients of a long RMS norm",
     "y = rms_norm(x + r, size(x, -1), w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"dx", "dw"},
     2,
     {{"x", {2, 20008}}, {"r", {2, 20008}}, {"w", {20008}}, {"g", {2, 20008}}}},
    {"a log-softmax whose rows wait in shared memory",
     "y = log_softmax(x / 8, 1) * w",
     {"y"},
     1,
     {{"x", {2, 9001}}, {"w", {9001}}}},
    {"a rotary embedding",
     kRope,
     {"y"},
     1,
     {{"x", {2, 9, 3, 32}}, {"c", {9, 1, 32}}, {"s", {9, 1, 32}}}},
    {"a rotary embedding's gradient",
     kRope + "dx = grad(y, x, g)",
     {"dx"},
     1,
     {{"x", {9, 3, 20}}, {"c", {9, 1, 20}}, {"s", {9, 1, 20}}, {"g", {9, 3, 20}}}},
    {"a rotary embedding of pairs",
     "a = slice(x, -1, 0, None, 2); b = slice(x, -1, 1, None, 2)\n"
     "y = reshape(stack([a * c - b * s, a * s + b * c], -1), [size(x, 0), -1]); dx = grad(y, x, g)",
     {"y", "dx"},
     1,
     {{"x", {7, 24}}, {"c", {7, 12}}, {"s", {7, 12}}, {"g", {7, 24}}}},
    {"the gradient of SwiGLU",
     "h = size(x, 1) // 2; y = silu(slice(x, 1, 0, h) / 16) * slice(x, 1, h); dx = grad(y, x, g)",
     {"dx"},
     1,
     {{"x", {5, 80}}, {"g", {5, 40}}}},
    {"a cross-entropy",
     "y = cross_entropy(cast(x, float32) / 8, t, ignore_index=3)",
     {"y"},
     2,
     {{"x", {70, 77}}, {"t", {70}}}},
    {"a cross-entropy's gradient",
     "dx = grad(cross_entropy(cast(x, float32) / 8, t, label_smoothing=0.1), x)",
     {"dx"},
     2,
     {{"x", {70, 77}}, {"t", {70}}}},
    {"a chunk of capped logits' losses, with their gradient",
     "z = cast(cast(tanh(cast(x / 32, bfloat16)), bfloat16) * 4, float32)\n"
     "y = cross_entropy(z, t, cast(w, float32), -100, 'none', 0.1); dx = grad(y, x, g)",
     {"y", "dx"},
     2,
     {{"x", {5, 9001}}, {"t", {5}}, {"w", {9001}}, {"g", {5}}}},
    {"the log of each row's probability",
     "y = gather(log_softmax(cast(x, float32) / 8, 1), 1, t)",
     {"y"},
     1,
     {{"x", {9, 130}}, {"t", {9, 1}}}},
    {"a group norm",
     "y = silu(group_norm(x, 3, w, b))",
     {"y"},
     1,
     {{"x", {2, 6, 5, 8}}, {"w", {6}}, {"b", {6}}}},
    {"a group norm's gradients",
     "y = group_norm(x, 3, w, b); dx = grad(y, x, g); dw = grad(y, w, g); db = grad(y, b, g)",
     {"dx", "dw", "db"},
     4,
     {{"x", {2, 6, 5, 8}}, {"w", {6}}, {"b", {6}}, {"g", {2, 6, 5, 8}}}},
    {"a batch norm and its gradients",
     "y = batch_norm(x, w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"y", "dx", "dw"},
     1,
     {{"x", {700, 16}}, {"w", {16}}, {"g", {700, 16}}}},
    {"upsampling and a join",
     "y = relu(cat([repeat_interleave(repeat_interleave(x, 2, 2), 2, 3), r], 1) - 9)",
     {"y"},
     1,
     {{"x", {2, 3, 4, 8}}, {"r", {2, 5, 8, 16}}}},
    {"a pad and a roll",
     "y = roll(pad(x, [0, 0, 0, 3]), -2, 1) * 2; dx = grad(y, x, g)",
     {"y", "dx"},
     1,
     {{"x", {2, 9, 16}}, {"g", {2, 12, 16}}}},
    {"groups with a scale of their own",
     "v = cast(reshape(x, [-1, 16]), float32); scale = amax(abs(v), -1, True) + 1\n"
     "y = reshape(v / scale, [size(x, 0), -1])",
     {"y", "scale"},
     1,
     {{"x", {5, 64}}}},
    {"a transpose, a flip and a position",
     "y = transpose(x, 0, 1) + flip(r, 1); place = argmax(y, 0)",
     {"y", "place"},
     1,
     {{"x", {70, 40}}, {"r", {40, 70}}}},
    {"an RMS norm's gradients, with rows that several warps share",
     "y = rms_norm(x, size(x, -1), w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"dx", "dw"},
     2,
     {{"x", {19, 1288}}, {"w", {1288}}, {"g", {19, 1288}}}},
    {"the gradients of a norm with a scale for each sample",
     "y = layer_norm(x, size(x, -1)) * (1 + w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"dx", "dw"},
     2,
     {{"x", {3, 40, 132}}, {"w", {3, 1, 132}}, {"g", {3, 40, 132}}}},
    {"an activation's gradient beside its bias's",
     "y = relu(x - w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"dx", "dw"},
     1,
     {{"x", {4100, 16}}, {"w", {16}}, {"g", {4100, 16}}}},
    {"a batch norm over many samples",
     "m = norm_mean(cast(x, float32), 0); v = norm_var(cast(x, float32), 0); y = batch_norm(x, w)",
     {"m", "v", "y"},
     1,
     {{"x", {9000, 8}}, {"w", {8}}}},
    {"a cross-entropy over long, odd rows",
     "y = cross_entropy(cast(x, float32) / 8, t, reduction='none')",
     {"y"},
     1,
     {{"x", {3, 20001}}, {"t", {3}}}},
    {"a softmax over odd rows, and a scale for each",
     "y = softmax(x / 8, 1); z = r * w",
     {"y", "z"},
     2,
     {{"x", {11, 301}}, {"r", {9, 257}}, {"w", {9, 1}}}},
    {"a bias on small, odd images",
     "y = relu(x - w)",
     {"y"},
     1,
     {{"x", {3, 5, 7, 7}}, {"w", {5, 1, 1}}}},
    {"distances between points",
     "d = cast(unsqueeze(x, 1) - r, float32); y = sum(d * d, -1); dx = grad(y, x, y); dr = grad(y, "
     "r, y)",
     {"y", "dx", "dr"},
     3,
     {{"x", {40, 3}}, {"r", {24, 3}}}},
    {"an embedding and its gradient",
     "y = layer_norm(w[t] + r, size(w, 1)); dw = grad(y, w, g); dr = grad(y, r, g)",
     {"y", "dw", "dr"},
     4,
     {{"w", {70, 32}}, {"t", {16, 5}}, {"r", {5, 32}}, {"g", {16, 5, 32}}}},
    {"scatters",
     "y = scatter_add(x, 1, t, g); z = index_add(select(x, 0, 1), 0, t, g)",
     {"y", "z"},
     3,
     {{"x", {2, 90}}, {"t", {2, 300}}, {"g", {2, 300}}}},
    {"a cumulative sum and its gradient",
     "y = sin(cumsum(cast(x, float32) / 64, 1)); dx = grad(y, x, g)",
     {"y", "dx"},
     1,
     {{"x", {3, 520}}, {"g", {3, 520}}}},
    {"a maximum over windows, and its gradient",
     "y = permute(max_pool(permute(x, [0, 3, 1, 2]), [3, 3], [2, 2], [1, 1]), [0, 2, 3, 1]); dx = "
     "grad(y, x, y)",
     {"y", "dx"},
     3,
     {{"x", {2, 9, 8, 16}}}},
    {"means over windows, and their gradients",
     "y = avg_pool(x, [2, 2]); z = avg_pool(x, [5, 5], [1, 1], [2, 2], count_include_pad=False)\n"
     "dx = grad([y, z], x, [y, z])",
     {"y", "z", "dx"},
     3,
     {{"x", {2, 6, 16}}}},
    {"an optimiser's step",
     "p = x - g * 0.5; q = r - s * 0.5; u = w - c * 0.5; v = x * g",
     {"p", "q", "u", "v"},
     1,
     {{"x", {2100}}, {"g", {2100}}, {"r", {3, 7}}, {"s", {3, 7}}, {"w", {4099}}, {"c", {4099}}}},
    {"a softmax of a transposed tensor plus a dense one, with results in both layouts",
     "v = transpose(x, 0, 1) + r; y = contiguous(softmax(v / 8, 1)); z = v * amax(v, 1, True)",
     {"y", "z"},
     1,
     {{"x", {72, 136}}, {"r", {136, 72}}}},
    {"a sum over two dimensions of operands that lie across each other",
     "v = permute(x, [2, 0, 1]) * r; y = contiguous(v - mean(v, [1, 2], True)); place = argmax(v, "
     "[1, 2])",
     {"y", "place"},
     1,
     {{"x", {9, 67, 21}}, {"r", {21, 9, 67}}}},
    {"results in two layouts",
     "y = x * 2; z = transpose(contiguous(transpose(x + 1, 0, 1)), 0, 1)",
     {"y", "z"},
     1,
     {{"x", {72, 136}}}},
    {"a sum along a join",
     "y = sum(cat([x * 2, r], 1) * arange(29), 1)",
     {"y"},
     2,
     {{"x", {6, 24}}, {"r", {6, 5}}}},
};

TEST_CASE("Ordinary layers take few kernels, whose GPU schedules give the reference's values") {
  const Layer& layer = GENERATE(from_range(kLayers));
  CAPTURE(layer.name);
  const HostTensors dense =
      layer.Tensors([](DType dtype, auto& shape) { return Filled(dtype, shape); });
  v1::CompileKernelRequest request = ProgramRequest(layer.code, layer.outputs, dense);
  request.set_configuration(GENERATE("", "from_source=1"));
  CAPTURE(request.configuration());
  HostKernel kernel(request);
  const HostTensors results = Must(kernel.Run(dense));
  CHECK(kernel.Setting("kernels") == std::to_string(layer.kernels));
  CHECK(Verdict(request, results) == kRight);

  // The reference does notice.
  const HostTensor& last = results.at(layer.outputs.back());
  last.Set(Sizes(last.sizes.size()), 1 << 30);
  CHECK_THAT(Verdict(request, results), Has("1 of the"));

  std::mt19937_64 random(layer.code.size());
  const HostTensors views =
      layer.Tensors([&](DType dtype, auto& shape) { return RandomView(random, dtype, shape); });
  CAPTURE(ProgramRequest(layer.code, layer.outputs, views).ShortDebugString());
  CHECK(Verdict(request, Must(kernel.Run(views))) == kRight);
}

TEST_CASE("Ordinary layers give the reference's values on the host") {
  const Layer& layer = GENERATE(from_range(kLayers));
  CAPTURE(layer.name);
  std::mt19937_64 random(layer.code.size());
  const HostTensors tensors = layer.Tensors([&](DType dtype, auto& shape) {
    return random() % 2 == 0 ? Filled(dtype, shape) : RandomView(random, dtype, shape);
  });
  v1::CompileKernelRequest request = ProgramRequest(layer.code, layer.outputs, tensors);
  request.set_target("host");
  CHECK(Verdict(request, Must(HostKernel(request).Run(tensors))) == kRight);
}

// Any bits at all, but never 0 for an integer, which may be a divisor. Every other float is small.
HostTensor RandomBits(std::mt19937_64& random, DType dtype, int64_t count) {
  HostTensor tensor = HostTensor::Make(dtype, {count});
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = dtype == kBool   ? random() % 2
                          : IsFloat(dtype) ? random()
                                           : static_cast<int64_t>(random()) >> random() % 64 | 1;
    std::memcpy(tensor.At({i}), &bits, SizeOf(dtype));
    char& top = tensor.At({i})[SizeOf(dtype) - 1];
    if (IsFloat(dtype) && i % 2 == 0) top = static_cast<char>((top & 0x80) | (0x3f + i / 2 % 2));
  }
  return tensor;
}

TEST_CASE("Each operation's PTX gives the reference's values for any bits") {
  const DType dtype = GENERATE(kBool, kUint8, kInt8, kInt16, kInt32, kInt64, kFloat16, kBFloat16,
                               kFloat32, kFloat64);
  std::string all =
      "x + y; x * y; maximum(x, y); minimum(x, y); x < y; x >= y; x == y; x != x; x / y; "
      "where(x > y, x, y); cast(x, bool); cast(x, bfloat16); cast(x, float16); cast(x, float64); "
      "cast(x, float8_e4m3fn); cast(x, float8_e5m2)";
  if (dtype != kBool) all += "; x - y; -x; abs(x); x // y; x % y; fmod(x, y); x // 7; x % 8; x / 4";
  all += IsFloat(dtype)
             ? "; exp(x); exp2(x); expm1(x); log(x); log1p(x); sqrt(x); rsqrt(x); sin(x); cos(y); "
               "tanh(x); sigmoid(x); erf(x); floor(x); round(x); atan2(x, y); x ** y; 1 / x; "
               "cast(clamp(x, -99, 99), int8); cast(clamp(x, -6e4, 6e4), int64)"
             : "; x & y; x | y; x ^ y; ~x; cast(x, int8); cast(x, uint8); cast(x, int64)";
  if (!IsFloat(dtype) && dtype != kBool) all += "; x << 3; x >> 2; x << y; x >> y; x ** 3";

  std::mt19937_64 random(static_cast<uint64_t>(dtype));
  const HostTensors tensors = {{"x", RandomBits(random, dtype, 515)},
                               {"y", RandomBits(random, dtype, 515)}};
  for (const absl::string_view expression : absl::StrSplit(all, "; ")) {
    const auto request = ProgramRequest("z = " + std::string(expression), {"z"}, tensors);
    CAPTURE(Name(dtype), request.program().code());
    CHECK(Must(PlanKernel(request)).artifact.modules(0).inputs().has_assembly());
    CHECK(Verdict(request, Must(HostKernel(request).Run(tensors))) == kRight);
  }
}

TEST_CASE("NVRTC compiles ordinary layers without spilling") {
  const Layer& layer = GENERATE(from_range(kLayers));
  CAPTURE(layer.name);
  const HostTensors dense =
      layer.Tensors([](DType dtype, auto& shape) { return Filled(dtype, shape); });
  const v1::Artifact artifact =
      Must(PlanKernel(ProgramRequest(layer.code, layer.outputs, dense))).artifact;
  for (const v1::Module& module : artifact.modules()) {
    const std::string log = Must(CompileWithNvrtc(module.inputs(), artifact.target())).log;
    CHECK_THAT(log, Has(" 0 bytes spill stores"));
    CHECK_FALSE(std::regex_search(log, std::regex("[1-9][0-9]* bytes spill stores")));
  }
}

TEST_CASE("Cumulative sums from either end are exact, however their rows are shared out") {
  const auto [sizes, dim, blocks] =
      GENERATE(table<Sizes, int, std::string>({{{5, 37}, 1, "1"},
                                               {{2, 3000}, 1, "1"},
                                               {{2, 9001}, 1, "1"},
                                               {{1, 40000}, 1, "split"},
                                               {{70, 24}, 0, "1"},
                                               {{9000, 3}, 0, "split"},
                                               {{2100, 136}, 0, "split"}}));
  const std::string target = GENERATE("sm_90a", "host");
  CAPTURE(sizes, dim, target);
  const HostTensors tensors = {{"x", Filled(kFloat32, sizes)}};
  v1::CompileKernelRequest request = ProgramRequest(
      fmt::format("y = cumsum(x, {0}); z = grad(y, x, x); top = amax(y, {0}, True)", dim),
      {"y", "z", "top"}, tensors);
  request.set_target(target);
  HostKernel kernel(request);
  const HostTensors results = Must(kernel.Run(tensors));
  if (target != "host")
    CHECK(kernel.Setting("blocks_per_row") + kernel.Setting("k1.blocks_per_row") == blocks);

  int wrong = 0;
  ForEach(results.at("top").sizes, [&, dim = dim, length = sizes[dim]](Sizes at) {
    const double total = results.at("top").Get(at).f;
    double sum = 0;
    for (; at[dim] < length; ++at[dim]) {
      wrong += results.at("z").Get(at).f != total - sum;
      sum += tensors.at("x").Get(at).f;
      wrong += results.at("y").Get(at).f != sum;
    }
    wrong += sum != total;
  });
  CHECK(wrong == 0);
}

TEST_CASE("A gradient reads the statistics that it is told are known, and folds them no more") {
  HostTensors tensors = {{"x", Filled(kBFloat16, {9, 70})}, {"t", Filled(kInt64, {9})}};
  const std::string forward =
      "f = cast(x, float32) / 8; m = amax(f, 1, True); s = sum(exp(f - m), 1, True)\n"
      "c = norm_mean(f, 1); v = norm_var(f, 1)\n";
  const HostTensors saved =
      Must(HostKernel(ProgramRequest(forward, {"m", "s", "c", "v"}, tensors)).Run(tensors));
  for (const std::string name : {"m", "s", "c", "v"}) tensors["saved_" + name] = saved.at(name);
  const auto request = ProgramRequest(forward +
                                          "a = known(m, saved_m); a = known(s, saved_s); a = "
                                          "known(c, saved_c); a = known(v, saved_v)\n"
                                          "dx = grad(cross_entropy(f, t, reduction='none'), x, "
                                          "select(f, 1, 0)); y = layer_norm(f, 70)",
                                      {"dx", "y"}, tensors);
  HostKernel kernel(request);
  CHECK(Verdict(request, Must(kernel.Run(tensors))) == kRight);
  // All but the last only looks for targets that are out of range.
  CHECK(kernel.Setting("kernels") == "2");
  CHECK(kernel.Setting("k2.walk") == "flat");
}

TEST_CASE("A deterministic scatter gives the same bits for its terms in any order") {
  const DType dtype = GENERATE(kFloat32, kFloat64);
  const HostTensors tensors = {
      {"x", Filled(dtype, {70, 2})}, {"t", Filled(kInt64, {500})}, {"g", Filled(dtype, {500, 2})}};
  // Each place has a scale of its own, and place 7 has an infinite term.
  v1::CompileKernelRequest request = ProgramRequest(
      "u = unsqueeze(t, 1); terms = (g / 7 - 4) * exp2(cast(u * 4 - 120, float32)) / (u != 7)\n"
      "y = index_add(x * 0, 0, t, terms); z = index_add(x * 0, 0, flip(t, 0), flip(terms, 0))",
      {"y", "z"}, tensors);
  const auto differences = [&](bool deterministic) {
    request.mutable_program()->set_deterministic(deterministic);
    const HostTensors results = Must(HostKernel(request).Run(tensors));
    CHECK(Verdict(request, results) == kRight);
    int count = 0;
    ForEach({70, 2}, [&](const Sizes& at) {
      count += at[0] != 7 && results.at("y").Get(at).f != results.at("z").Get(at).f;
    });
    return count;
  };
  CHECK(differences(false) > 0);
  CHECK(differences(true) == 0);
}

TEST_CASE("Views and gathers reach elements past 2^32") {
  constexpr int64_t kFar = (int64_t{1} << 32) + 64;
  const HostTensor x = HostTensor::Make(kUint8, {3, 5}, {kFar, 1});
  ForEach(x.sizes, [&](const Sizes& at) { x.Set(at, static_cast<int>(1 + at[0] * 5 + at[1])); });
  const HostTensors tensors = {{"x", x}, {"t", Filled(kInt64, {4})}};
  const auto request = ProgramRequest(
      "last = select(x, 0, 2) + 1; back = flip(x, [0, 1]); some = x[t % 3]\n"
      "total = sum(reshape(x, [5, 3]), 1) + select(x, 0, 1)",
      {"last", "back", "some", "total"}, tensors);
  const HostTensors results = Must(HostKernel(request).Run(tensors));
  CHECK(results.at("back").Get({0, 0}).i == 15);
  CHECK(Verdict(request, results) == kRight);
}

TEST_CASE("Each kernel of a program has knobs of its own, and every candidate is right") {
  const Layer& layer = kLayers[0];
  const HostTensors dense =
      layer.Tensors([](DType dtype, auto& shape) { return Filled(dtype, shape); });
  v1::CompileKernelRequest request = ProgramRequest(layer.code, layer.outputs, dense);
  const std::vector<std::string> candidates = Must(ListCandidates(request, {}));
  for (const char* kernel : {"k1.", "k2."}) {
    CHECK(std::ranges::any_of(candidates, [&](auto& each) { return each.starts_with(kernel); }));
  }
  for (const std::string& candidate : candidates) {
    CAPTURE(candidate);
    request.set_configuration(candidate);
    CHECK(Verdict(request, Must(HostKernel(request).Run(dense))) == kRight);
  }
}

TEST_CASE("One variant of a program serves new sizes, unless a view of them loses its alignment") {
  const auto tensors = [](int64_t rows, int64_t width) {
    return HostTensors{{"x", Filled(kBFloat16, {rows, width})},
                       {"c", Filled(kBFloat16, {rows, width})},
                       {"s", Filled(kBFloat16, {rows, width})}};
  };
  const v1::CompileKernelRequest request = ProgramRequest(kRope, {"y"}, tensors(4, 32));
  HostKernel kernel(request);
  const auto variants_after = [&](int64_t rows, int64_t width) {
    CAPTURE(rows, width);
    CHECK(Verdict(request, Must(kernel.Run(tensors(rows, width)))) == kRight);
    return kernel.variants();
  };
  CHECK(variants_after(4, 32) == 1);
  CHECK(kernel.Setting("run_width") == "8");
  CHECK(variants_after(77, 128) == 1);
  CHECK(variants_after(3, 24) == 2);
  CHECK(variants_after(3, 7) == 3);
  CHECK(variants_after(1, 2) == 4);
  CHECK(variants_after(0, 32) == 5);
}

// {0} and {1} are values, {2} and {3} dimensions, and {4} is a small number. Many draws are
// refused.
constexpr std::array kSteps = {"{0} * 0.5 + {1}",
                               "where({0} > 20, {1}, -{0})",
                               "{0} + arange(size({0}, -1))",
                               "transpose({0}, {2}, {3})",
                               "reshape({0}, [{4}, -1])",
                               "reshape({0}, [size({1}, {2}), -1, 2])",
                               "unsqueeze({0}, {2})",
                               "expand(unsqueeze({0}, -1), [-1, -1, {4}])",
                               "slice({0}, {2}, {3}, None, {4})",
                               "slice({0}, {2}, 0, size({0}, {2}) // 2)",
                               "slice({0}, {2}, 8)",
                               "select({0}, {2}, {3})",
                               "cat([{0}, {1}, {0} * 2], {2})",
                               "stack([{0}, {1}], {2})",
                               "pad({0}, [{4}, {3}], 7)",
                               "pad({0}, [0, 8, {2}, {4}])",
                               "roll({0}, {4}, {2})",
                               "flip({0}, {2})",
                               "repeat_interleave({0}, {4}, {2})",
                               "index_select({0}, {2}, t % size({0}, {2}))",
                               "gather({0}, {2}, argmax({1} > 30, {2}, True))",
                               "sum({0}, {2})",
                               "cumsum({0}, {2})",
                               "unfold({0}, {2}, {4}, 2)",
                               "max_pool({0}, [3, {4}], [2, 1], [1, 0], ceil_mode=True)",
                               "avg_pool({0}, {4}, 2)",
                               "index_add({0}, 0, t % size({0}, 0), index_select({1}, 0, t % 2))",
                               "{0} - amax({1}, {2}, True)",
                               "{0} * mean({0}, [{2}, {3}], True)",
                               "softmax({0} / 16, {2})",
                               "layer_norm({0}, size({0}, -1), eps=1)",
                               "grad({0}, x, {0})",
                               "grad(sum({0} * {1}), y)"};

HostTensors RandomInputs(std::mt19937_64& random, std::span<const DType> dtypes, size_t rank) {
  constexpr std::array<int64_t, 10> kSizes = {1, 2, 3, 4, 6, 8, 8, 16, 24, 40};
  Sizes shape(rank);
  for (int64_t& size : shape) size = random() % 40 == 0 ? 0 : kSizes[random() % kSizes.size()];
  const auto make = [&](DType dtype, const Sizes& sizes) {
    return random() % 2 == 0 ? Filled(dtype, sizes) : RandomView(random, dtype, sizes);
  };
  return {{"x", make(dtypes[0], shape)},
          {"y", make(dtypes[1], {shape.begin() + (rank > 2), shape.end()})},
          {"t", make(kInt64, {3})}};
}

// KCD_TEST_PROGRAMS sets how many there are.
TEST_CASE("A random program's GPU schedules give the reference's values, also at other sizes") {
  const char* count = std::getenv("KCD_TEST_PROGRAMS");
  const int seed = GENERATE_COPY(range(0, count ? std::stoi(count) : 40));
  std::mt19937_64 random(seed);
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  const std::array dtypes = {pick(std::array{kBFloat16, kFloat32}),
                             pick(std::array{kBFloat16, kFloat64})};
  const size_t rank = 1 + random() % 3;
  HostTensors tensors = RandomInputs(random, dtypes, rank);

  std::string code;
  Names names = {"y", "x"};
  for (const size_t steps = 2 + random() % 6; names.size() < 2 + steps;) {
    const Names values = {random() % 4 != 0 ? names.back() : pick(names), pick(names)};
    const std::array numbers = {random() % 4, random() % 4, random() % 4};
    const std::string name = fmt::format("v{}", names.size());
    const std::string line =
        fmt::format("{} = {}\n", name,
                    fmt::format(fmt::runtime(pick(kSteps)), values[0], values[1],
                                static_cast<int>(numbers[0]) - 2, static_cast<int>(numbers[1]) - 2,
                                numbers[2] + 1));
    const absl::Status status = PlanKernel(ProgramRequest(code + line, {name}, tensors)).status();
    REQUIRE((status.ok() || absl::IsInvalidArgument(status)));
    if (!status.ok()) continue;
    code += line;
    names.push_back(name);
  }

  const Names outputs(names.end() - 2, names.end());
  v1::CompileKernelRequest first = ProgramRequest(code, outputs, tensors);
  if (seed % 3 == 0) first.set_configuration("from_source=1");
  HostKernel kernel(first);
  for (int run = 0; run < 3; ++run, tensors = RandomInputs(random, dtypes, rank)) {
    const v1::CompileKernelRequest request = ProgramRequest(code, outputs, tensors);
    CAPTURE(seed, run, request.DebugString());
    const absl::StatusOr<HostTensors> results = kernel.Run(tensors);
    // Only an index into an empty dimension can be a fault.
    if (absl::IsOutOfRange(results.status())) continue;
    REQUIRE(results.status() == PlanKernel(request).status());
    if (results.ok()) CHECK(Verdict(request, *results) == kRight);
  }
}

std::string Chain(const std::string& step, int count) {
  std::string code = "y = x\n";
  for (int i = 0; i < count; ++i) code += "y = " + step + "\n";
  return code;
}

TEST_CASE("A deep chain of views is stored as it goes, in buffers that are used again") {
  const HostTensors tensors = {{"x", Filled(kInt32, {16, 16})}};
  const auto request = ProgramRequest(Chain("transpose(y, 0, 1) * 3 + x", 250), {"y"}, tensors);
  HostKernel kernel(request);
  CHECK(Verdict(request, Must(kernel.Run(tensors))) == kRight);
  CHECK(kernel.Setting("kernels") == "6");
  CHECK(kernel.workspace_bytes() == 2 * sizeof(int32_t) * 16 * 16);
}

TEST_CASE("The code of a long chain of folds grows in step with its length") {
  const HostTensors tensors = {{"x", Filled(kFloat32, {4, 6})}};
  const auto request = [&](int count) {
    const std::string chain = Chain("softmax(y + x / 16, 1)", count);
    return ProgramRequest(chain + "dx = grad(y, x, x)", {"dx"}, tensors);
  };
  const auto longest = [&](int count) {
    const v1::Artifact artifact = Must(PlanKernel(request(count))).artifact;
    size_t most = 0;
    for (const v1::Module& module : artifact.modules()) {
      most = std::max(most, module.inputs().source().text().size());
    }
    return most;
  };
  CHECK(longest(60) < 2 * longest(15));
  CHECK(Verdict(request(10), Must(HostKernel(request(10)).Run(tensors))) == kRight);
}

TEST_CASE("A chain of stencils does not grow without bound") {
  const HostTensors tensors = {{"x", Filled(kInt32, {300})}};
  const std::string step = "slice(y, 0, 1) * 3 + slice(y, 0, 0, -1)";
  const auto request = ProgramRequest(Chain(step, 100), {"y"}, tensors);
  const v1::Artifact artifact = Must(PlanKernel(request)).artifact;
  CHECK(artifact.plan().steps_size() < 100);
  for (const v1::Module& module : artifact.modules())
    CHECK(module.inputs().source().text().size() < 50'000);

  const std::string padded = "maximum(pad(slice(y, 0, 1), [0, 1]), y - 1)";
  CHECK_THAT(Failure(PlanKernel(ProgramRequest(Chain(padded, 90), {"y"}, tensors))),
             Has("kernels, past the limit of 512; split it"));
}

}  // namespace
}  // namespace kcd::test
