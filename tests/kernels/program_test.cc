// Programs as a GPU would run them, against a reference that knows nothing of kernels.
// tests/gpu/test_programs.py and the tests of kcd.fuse hold their meaning to eager PyTorch's.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <regex>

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
    {"a batch norm and its gradients",
     "y = batch_norm(x, w); dx = grad(y, x, g); dw = grad(y, w, g)",
     {"y", "dx", "dw"},
     1,
     {{"x", {700, 16}}, {"w", {16}}, {"g", {700, 16}}}},
    {"upsampling and a join",
     "y = relu(cat([repeat_interleave(repeat_interleave(x, 2, 2), 2, 3), r], 1) - 9)",
     {"y"},
     2,
     {{"x", {2, 3, 4, 8}}, {"r", {2, 5, 8, 16}}}},
    {"a pad and a roll",
     "y = roll(pad(x, [0, 0, 0, 3]), -2, 1) * 2; dx = grad(y, x, g)",
     {"y", "dx"},
     5,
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
    {"a sum along a join",
     "y = sum(cat([x * 2, r], 1) * arange(29), 1)",
     {"y"},
     3,
     {{"x", {6, 24}}, {"r", {6, 5}}}},
};

TEST_CASE("Ordinary layers take few kernels, whose GPU schedules give the reference's values") {
  const Layer& layer = GENERATE(from_range(kLayers));
  CAPTURE(layer.name);
  const HostTensors dense =
      layer.Tensors([](DType dtype, auto& shape) { return Filled(dtype, shape); });
  const v1::CompileKernelRequest request = ProgramRequest(layer.code, layer.outputs, dense);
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
  CHECK(Verdict(request, Must(kernel.Run(views))) == kRight);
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
  HostKernel kernel(ProgramRequest(code, outputs, tensors));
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
  CHECK_THAT(Failure(PlanKernel(ProgramRequest(Chain(padded, 40), {"y"}, tensors))),
             Has("kernels, past the limit of 128; split it"));
}

}  // namespace
}  // namespace kcd::test
