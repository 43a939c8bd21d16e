#include <algorithm>
#include <cstring>
#include <functional>
#include <random>

#include "kernels/expr/interpreter.h"
#include "kernels/planner.h"
#include "proto/support/request_file.h"
#include "tests/kernels/host_kernel.h"
#include "tests/support/nvrtc.h"
#include "tests/support/test.h"

namespace kcd::test {
namespace {

using enum DType;

double ValueAt(const HostTensor& tensor, const Sizes& at) {
  return expr::Convert(tensor.Get(at), tensor.dtype, kFloat64).f;
}

void CheckEach(const HostTensor& tensor, const std::function<double(const Sizes&)>& expected) {
  int wrong = 0;
  ForEach(tensor.sizes, [&](const Sizes& at) { wrong += ValueAt(tensor, at) != expected(at); });
  CHECK(wrong == 0);
}

HostKernel SumKernel(const HostTensors& tensors) {
  return HostKernel(PointwiseRequest("out = x + 2 * y", {"out"}, tensors));
}

HostTensor CheckSum(HostKernel& kernel, const HostTensors& tensors) {
  HostTensor out = Must(kernel.Run(tensors)).at("out");
  const HostTensor& x = tensors.at("x");
  const HostTensor& y = tensors.at("y");
  CheckEach(out, [&](const Sizes& at) { return ValueAt(x, at) + 2 * ValueAt(y, at); });
  return out;
}

v1::ModuleInputs InputsFor(const v1::CompileKernelRequest& request) {
  return Must(PlanKernel(request)).artifact.modules(0).inputs();
}

TEST_CASE("One artifact serves every size of a layout, empty ones too") {
  const auto tensors = [](const Sizes& sizes) {
    return HostTensors{{"x", Filled(kBFloat16, sizes)}, {"y", Filled(kBFloat16, sizes)}};
  };
  HostKernel kernel = SumKernel(tensors({64, 64}));
  for (const Sizes& sizes :
       std::vector<Sizes>{{64, 64}, {1, 1}, {7, 1}, {1, 9}, {0, 3}, {5, 0}, {33, 1023}}) {
    CHECK(CheckSum(kernel, tensors(sizes)).sizes == sizes);
  }
  CHECK(kernel.variants() == 1);
  CHECK(kernel.Setting("dimensions") == "1");
  CHECK(kernel.Setting("run_width") == "8");
  CHECK(kernel.Setting("read.x") == "vector");
}

TEST_CASE("Contiguous operands of one size need one variant, which is right at any length") {
  for (const DType dtype : {kUint8, kInt16, kBFloat16, kFloat32, kFloat64}) {
    const HostTensor x = Filled(dtype, {48});
    const HostTensors example = {
        {"x", x}, {"y", Filled(dtype, {48})}, {"out", Filled(dtype, {48})}};
    const auto request = PointwiseRequest("out = x + 2 * y", {"out"}, example);
    HostKernel kernel(request);
    for (int64_t length = 1; length < 48; ++length) {
      HostTensors tensors = example;
      for (auto& [name, tensor] : tensors) tensor.sizes = {length};
      const HostTensor& out = example.at("out");
      out.Set({length}, 200);
      CheckSum(kernel, tensors);
      CHECK(ValueAt(out, {length}) == 200);
    }
    CHECK(kernel.variants() == 1);
  }
}

TEST_CASE("A kernel made for aligned data is right on data that starts a few elements in") {
  HostTensors tensors = {{"x", Filled(kFloat32, {999})}, {"y", Filled(kFloat32, {999})}};
  HostKernel kernel = SumKernel(tensors);
  for (const int misalign : {0, 1, 2, 3, 0}) {
    tensors["x"] = Filled(kFloat32, {999}, {}, misalign);
    CheckSum(kernel, tensors);
    CHECK(kernel.Setting("read.x") == (misalign == 0 ? "vector" : "unaligned"));
    CHECK(kernel.Setting("write.out") == "vector");
  }
  CHECK(kernel.variants() == 2);
}

TEST_CASE("Broadcasts, slices and transposes keep their vector accesses") {
  const HostTensor x = Filled(kBFloat16, {3, 72, 136});
  HostKernel kernel = SumKernel({{"x", x}, {"y", x}});
  const std::vector<std::pair<HostTensor, std::string>> cases = {
      {Filled(kBFloat16, {1, 1, 136}), "vector"},
      {Filled(kBFloat16, {3, 72, 1}), "broadcast"},
      {Filled(kBFloat16, {3, 72, 136}, {16000, 144, 1}), "vector"},
      {Filled(kBFloat16, {3, 72, 136}, {16000, 137, 1}), "unaligned"},
      {Filled(kBFloat16, {3, 72, 136}, {9792, 1, 72}), "transposed vector"},
      {Filled(kBFloat16, {3, 72, 136}, {9792, 1, 72}, 1), "transposed unaligned"},
      {Filled(kBFloat16, {3, 72, 136}, {20000, 272, 2}), "strided"}};
  for (const auto& [y, access] : cases) {
    CheckSum(kernel, {{"x", x}, {"y", y}});
    CHECK(kernel.Setting("read.y") == access);
    CHECK(kernel.Setting("read.x") == "vector");
  }
}

TEST_CASE("A new output is laid out as the inputs are") {
  const HostTensors tensors = {{"x", Filled(kInt32, {3, 1, 1})},
                               {"y", Filled(kInt32, {2, 3, 4, 5}, {60, 1, 15, 3})}};
  HostKernel kernel = SumKernel(tensors);
  CHECK(CheckSum(kernel, tensors).strides == Sizes{60, 1, 15, 3});
}

TEST_CASE("Random layouts give right values, and nothing between an output's elements changes") {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    std::mt19937_64 random(seed);
    const auto pick = [&](const Sizes& from) { return from[random() % from.size()]; };
    const auto view = [&](DType dtype, const Sizes& sizes) {
      return RandomView(random, dtype, sizes);
    };
    constexpr std::array kTypes = {kUint8, kInt16, kBFloat16, kFloat32, kFloat64};
    const DType dtype = kTypes[seed % kTypes.size()];
    std::optional<HostKernel> kernel;
    for (int round = 0; round < 3; ++round) {
      INFO("seed " << seed << ", round " << round);
      Sizes sizes(seed == 0 ? 0 : 2 + seed % 2);
      for (int64_t& size : sizes) size = pick({1, 3, 16, 24, 67});
      Sizes part = sizes;
      for (int64_t& size : part) size = pick({size, size, size, 1});
      const HostTensors tensors = {{"x", view(dtype, sizes)},
                                   {"y", view(seed % 3 == 0 ? kBool : dtype, part)},
                                   {"out", view(seed % 3 == 0 ? kFloat32 : dtype, sizes)}};
      if (!kernel) kernel = SumKernel(tensors);
      const HostTensor& out = tensors.at("out");
      std::string before(out.data.get(), out.Extent() * SizeOf(out.dtype));
      CheckSum(*kernel, tensors);
      ForEach(sizes, [&](const Sizes& at) {
        std::memcpy(&before[out.At(at) - out.data.get()], out.At(at), SizeOf(out.dtype));
      });
      CHECK(std::memcmp(before.data(), out.data.get(), before.size()) == 0);
    }
  }
}

TEST_CASE("Counts and offsets past 2^31 get 64-bit indices") {
  HostKernel kernel = SumKernel({{"x", Filled(kUint8, {2, 16})}, {"y", Filled(kUint8, {2, 16})}});
  const HostTensor far = HostTensor::Make(kUint8, {2, 16}, {int64_t{1} << 32, 1});
  *far.At({1, 15}) = 9;
  CheckSum(kernel, {{"x", far}, {"y", Filled(kUint8, {2, 16})}});
  CHECK(kernel.Setting("index_bits") == "64");

  const HostTensors tensors = {{"x", Filled(kUint8, {65537, 1})},
                               {"y", Filled(kUint8, {1, 65552})}};
  const Sizes last = {65536, 65551};
  CHECK(ValueAt(Must(kernel.Run(tensors, {}, 1)).at("out"), last) ==
        ValueAt(tensors.at("x"), last) + 2 * ValueAt(tensors.at("y"), last));
}

TEST_CASE("Several outputs share one pass, with coordinates and scalars") {
  const HostTensors tensors = {{"x", Filled(kFloat32, {5, 1, 12})}};
  auto request =
      PointwiseRequest("t = x * k; big = t > 9; place = index(0) * 100 + index(-1); one = 1.0",
                       {"place", "big", "t", "one"}, tensors);
  v1::Scalar& scalar = *request.add_scalars();
  scalar.set_name("k");
  scalar.set_dtype("float32");
  const HostTensors results = Must(HostKernel(request).Run(tensors, {{"k", 0.5}}));
  const HostTensor& x = tensors.at("x");
  CheckEach(results.at("t"), [&](const Sizes& at) { return ValueAt(x, at) / 2; });
  CheckEach(results.at("big"), [&](const Sizes& at) { return ValueAt(x, at) > 18; });
  CheckEach(results.at("place"), [](const Sizes& at) { return at[0] * 100 + at[2]; });
  CheckEach(results.at("one"), [](const Sizes&) { return 1; });
  CHECK(results.at("big").dtype == kBool);
  CHECK(results.at("one").dtype == kFloat32);
}

TEST_CASE("A table takes no part in broadcasting, and a bad index is reported") {
  HostTensors tensors = {{"ids", Filled(kInt64, {301})}, {"table", Filled(kBFloat16, {61}, {3})}};
  HostKernel kernel(PointwiseRequest("out = table[ids]", {"out"}, tensors));
  CheckEach(Must(kernel.Run(tensors)).at("out"),
            [&](const Sizes& at) { return ValueAt(tensors["table"], {tensors["ids"].Get(at).i}); });
  tensors["table"] = Filled(kBFloat16, {8});
  CHECK_THAT(Failure(kernel.Run(tensors), absl::StatusCode::kOutOfRange),
             Has("line 1, column 7: an index is out of range for dimension 0 of `table`"));
  tensors["table"] = Filled(kBFloat16, {0});
  CHECK_THAT(Failure(kernel.Run(tensors), absl::StatusCode::kOutOfRange), Has("is empty"));
}

TEST_CASE("The idle lanes past a tensor's end report no division by zero") {
  const HostTensors tensors = {{"x", Filled(kInt32, {5})}};
  ForEach({5}, [&](const Sizes& at) { *tensors.at("x").At(at) = 4; });
  HostKernel kernel(PointwiseRequest("out = -9 // x", {"out"}, tensors));
  CheckEach(Must(kernel.Run(tensors)).at("out"), [](const Sizes&) { return -3; });
  *tensors.at("x").At({4}) = 0;
  CHECK_THAT(Failure(kernel.Run(tensors), absl::StatusCode::kOutOfRange), Has("divided by zero"));
}

TEST_CASE("An output may be the same tensor as an input, but not as a table") {
  const HostTensor x = Filled(kInt32, {100});
  const double first = ValueAt(x, {0});
  Must(
      HostKernel(PointwiseRequest("out = x + 1", {"out"}, {{"x", x}})).Run({{"x", x}, {"out", x}}));
  CHECK(ValueAt(x, {0}) == first + 1);
  HostKernel reverse(PointwiseRequest("out = x + x[-1 - index(0)]", {"out"}, {{"x", x}}));
  CHECK_THAT(Failure(reverse.Run({{"x", x}, {"out", x}})), Has("`out`") && Has("`x`"));
}

TEST_CASE("A tensor that is read and assigned is changed in place") {
  const HostTensors tensors = {{"x", Filled(kInt32, {4, 6})}, {"y", Filled(kInt32, {1, 6})}};
  HostKernel kernel(PointwiseRequest("old = x; x += y", {"x", "old"}, tensors));
  const HostTensor old = Must(kernel.Run(tensors)).at("old");
  CheckEach(tensors.at("x"),
            [&](const Sizes& at) { return ValueAt(old, at) + ValueAt(tensors.at("y"), at); });
  CHECK_THAT(Failure(kernel.Run({{"x", tensors.at("y")}, {"y", tensors.at("x")}})),
             Has("written in place"));
}

TEST_CASE("With no input to broadcast, the caller's output gives the shape") {
  const HostTensors tensors = {{"out", Filled(kInt64, {37})}};
  Must(HostKernel(PointwiseRequest("out = index(0) ** 2", {"out"}, tensors)).Run(tensors));
  CheckEach(tensors.at("out"), [](const Sizes& at) { return at[0] * at[0]; });
}

TEST_CASE("Shapes that do not broadcast are refused at planning and at launch") {
  const HostTensors wrong = {{"x", Filled(kInt32, {2, 3})}, {"y", Filled(kInt32, {4})}};
  const auto says_so = Has("`y` has size 4 in its dimension 0, where `x` has 3");
  CHECK_THAT(Failure(SumKernel(wrong).Run(wrong)), says_so);
  CHECK_THAT(Failure(SumKernel({{"x", wrong.at("x")}, {"y", Filled(kInt32, {3})}}).Run(wrong)),
             says_so);
}

TEST_CASE("A wrong request is refused with its cure") {
  const HostTensor x = Filled(kFloat32, {2, 3});
  const auto error = [&](const std::string& code, const std::vector<std::string>& outputs,
                         HostTensors more = {}) {
    more.emplace("x", x);
    return Failure(PlanKernel(PointwiseRequest(code, outputs, more)));
  };
  CHECK_THAT(error("out = x", {}), Has("pointwise.outputs") && Has("list the names"));
  CHECK_THAT(error("out = x", {"out", "out"}), Has("twice"));
  CHECK_THAT(error("result = x", {"reslt"}), Has("did you mean `result`"));
  CHECK_THAT(error("x + 1", {"out"}), Has("pointwise.code") && Has("`out = ...`"));
  CHECK_THAT(error("out = x + index(2)", {"out"}), Has("dimension 2, but the result has 2"));
  CHECK_THAT(error("x = x[0, 0]", {"x"}), Has("looked up"));
  CHECK_THAT(error("t = x; x += 1", {"t", "x"}), Has("list it before `t`"));
  CHECK_THAT(error("out = x", {"out"}, {{"out", Filled(kInt32, {2, 3})}}), Has("cast(..., int32)"));
  CHECK_THAT(error("out = x", {"out"}, {{"out", Filled(kFloat32, {3, 2})}}), Has("[2, 3]"));
  CHECK_THAT(error("out = x", {"out"}, {{"out", Filled(kFloat32, {2, 3}, {0, 1})}}),
             Has("overlaps itself"));
  std::vector<std::string> many(200);
  std::ranges::generate(many, [n = 0]() mutable { return fmt::format("o{}", n++); });
  CHECK_THAT(error("out = x", many), Has("limit of 128"));
}

TEST_CASE("Other names, spacing and sizes give the same source") {
  const HostTensor large = HostTensor::Make(kFloat32, {512, 64});
  const HostTensor small = HostTensor::Make(kFloat32, {3, 7});
  CHECK(InputsFor(PointwiseRequest("out = x * 2", {"out"}, {{"x", large}})).source().text() ==
        InputsFor(PointwiseRequest("# y\ny=input*2", {"y"}, {{"input", small}})).source().text());
}

TEST_CASE("The fast sigmoid is used only where 16-bit rounding hides its error") {
  const auto is_fast = [](const std::string& code, DType dtype) {
    const auto inputs =
        InputsFor(PointwiseRequest(code, {"out"}, {{"x", HostTensor::Make(dtype, {8})}}));
    return inputs.source().text().find("kApproximate") != std::string::npos;
  };
  CHECK(is_fast("out = silu(x) * x", kBFloat16));
  CHECK(!is_fast("out = silu(x) * x", kFloat32));
  CHECK(!is_fast("out = sigmoid(x) - 0.5", kBFloat16));
  CHECK(!is_fast("out = cast(sigmoid(x) * 100, int16)", kFloat32));
  CHECK(!is_fast("s = sigmoid(x); out = where(s > 0.5, s, 0)", kBFloat16));
}

TEST_CASE("A long expression is not unrolled, and calls one copy of each long operation") {
  std::string code = "out = x";
  for (int i = 0; i < 101; ++i) code += "; out = -sqrt(out * out)";
  const HostTensors tensors = {{"x", Filled(kFloat32, {300})}};
  const auto request = PointwiseRequest(code, {"out"}, tensors);
  HostKernel kernel(request);
  CheckEach(Must(kernel.Run(tensors)).at("out"),
            [&](const Sizes& at) { return -ValueAt(tensors.at("x"), at); });
  CHECK(kernel.Setting("run_width") == "1");
  CHECK_THAT(InputsFor(request).source().text(), Has("Outlined"));
}

TEST_CASE("Every kind of kernel compiles for the GPU with no warning, global, stack or spill") {
  const HostTensor x = HostTensor::Make(kFloat16, {128, 128});
  const HostTensor ids = HostTensor::Make(kInt64, {128, 1});
  std::vector<v1::CompileKernelRequest> requests = {
      Must(ReadRequestFile(KCD_SOURCE_DIR "/examples/swiglu.json")),
      Must(ReadRequestFile(KCD_SOURCE_DIR "/examples/unaligned.json")),
      PointwiseRequest("out = x < y", {"out"},
                       {{"x", x}, {"y", HostTensor::Make(kBool, {128, 128}, {1, 128})}}),
      PointwiseRequest("out = x[ids, index(1)] * x", {"out"}, {{"x", x}, {"ids", ids}}),
      PointwiseRequest("out = cast(x, float8_e5m2)", {"out"},
                       {{"x", HostTensor::Make(kFloat64, {2, 3}, {1 << 28, 2})}}),
      PointwiseRequest("out = x + y", {"out"},
                       {{"x", HostTensor::Make(kUint8, {1 << 16, 1})},
                        {"y", HostTensor::Make(kUint8, {1 << 16})}}),
      PointwiseRequest("out = 1", {"out"}, {})};
  for (const DType dtype : {kBool, kFloat8E4M3, kInt16, kFloat32, kFloat64}) {
    requests.push_back(PointwiseRequest("out = x", {"out"}, {{"x", HostTensor::Make(dtype, {9})}}));
  }
  for (v1::CompileKernelRequest& request : requests) {
    for (const char* target : {"sm_75", "sm_90a"}) {
      request.set_target(target);
      CHECK_THAT(Must(CompileWithNvrtc(InputsFor(request), target)).log,
                 !Has("warning") && Has(" 0 bytes gmem") &&
                     Has(" 0 bytes stack frame, 0 bytes spill stores"));
    }
  }
}

}  // namespace
}  // namespace kcd::test
