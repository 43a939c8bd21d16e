// The launcher and kernels on the stand-in driver, directly and through the C API.

#include <atomic>
#include <bit>
#include <cstring>
#include <thread>

#include "client/cpp/runtime/kernel.h"
#include "kcd/kcd.hpp"
#include "proto/support/artifact_file.h"
#include "tests/client/artifacts.h"
#include "tests/client/stand_in_cuda.h"
#include "tests/support/scratch.h"

namespace kcd::test {
namespace {

using Lines = std::vector<std::string>;
using Floats = std::array<float, 4>;

void* Stream(size_t number) { return std::bit_cast<void*>(number); }

// The log without module loads, which depend on what the process has loaded before.
Lines TakeWork() {
  Lines lines = stand_in::TakeLog();
  std::erase_if(lines, [](const std::string& line) { return line.starts_with("load"); });
  return lines;
}

// A kernel from the C API whose daemon does not exist.
Kernel Load(const v1::Artifact& artifact) {
  const ScratchFolder folder;
  stand_in::TakeLog();
  return Client((folder / "none.sock").c_str()).Load(EncodeArtifact(artifact));
}

template <class Action>
std::string Thrown(int code, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    INFO(error.what());
    REQUIRE(error.code() == code);
    return error.what();
  }
  FAIL("nothing was thrown");
  return "";
}

// Makes a new context current.
class OwnContext {
 public:
  explicit OwnContext(int device) : handle_(stand_in::CreateContext(device)) {
    driver_->push_context(handle_);
  }
  ~OwnContext() { driver_->pop_context(&handle_); }

  std::string Label() const {
    unsigned long long id = 0;
    driver_->get_context_id(handle_, &id);
    return fmt::format("context={}", id);
  }

  bool IsCurrent() const {
    void* current = nullptr;
    driver_->get_current_context(&current);
    return current == handle_;
  }

 private:
  const client::cuda::Driver* driver_ = Must(client::cuda::OpenDriver());
  void* handle_;
};

struct Affine {
  alignas(16) std::array<float, 8> x = {1, 2, 3, 4, 5, 6, 7, 8};
  alignas(16) Floats out{};

  std::vector<Operand> Operands(int b = 0) {
    return {Tensor("x", "float32", x.data(), {4}), Tensor("out", "float32", out.data(), {4}),
            Scalar("a", 2.0), Scalar("b", b)};
  }
};

struct Steps {
  alignas(256) std::array<uint32_t, 256> workspace{};
  alignas(16) std::array<uint16_t, 512> x{};
  Kernel kernel = Load(ReadArtifact("steps"));

  Binding Bind(int64_t rows = 2, const std::vector<int64_t>& sizes = {8, 64}) {
    return kernel.Bind({Tensor("x", "float16", x.data(), sizes), Scalar("rows", rows)});
  }
};

TEST_CASE("A binding launches again with other addresses and numbers") {
  Affine data;
  Binding binding = Load(ReadArtifact("affine")).Bind(data.Operands(1));
  binding.Launch(Stream(7));
  CHECK(data.out == Floats{3, 5, 7, 9});
  CHECK(TakeWork() == Lines{"launch affine context=1 stream=7 grid=4,1,1 block=1,1,1 shared=0"});

  binding["x"].address = &data.x[4];
  binding["a"].real = 0.5;
  binding.Launch();
  CHECK(data.out == Floats{3.5, 4, 4.5, 5});

  binding["x"].address = &data.x[1];
  CHECK_THAT(Thrown(KCD_BIND_AGAIN, [&] { binding.Launch(); }), Has("multiple of 16"));
  binding["x"].address = data.x.data();
  binding["b"].integer = int64_t{1} << 32;
  CHECK_THAT(Thrown(KCD_INVALID_ARGUMENT, [&] { binding.Launch(); }), Has("`b` is int32"));
  CHECK(data.out == Floats{3.5, 4, 4.5, 5});
}

TEST_CASE("A call allocates the outputs that were left out") {
  Affine data;
  Load(ReadArtifact("affine"))
      .Call({Tensor("x", "float32", data.x.data(), {3}), Scalar("a", 3)}, nullptr,
            [&](const Operand& output) {
              CHECK(output.name == "out");
              CHECK(output.sizes == std::vector<int64_t>{3});
              return data.out.data();
            });
  CHECK(data.out == Floats{3, 6, 9, 0});
}

TEST_CASE("Every kind of step and field reaches the driver") {
  Steps steps;
  const Binding binding = steps.Bind();
  CHECK(binding.workspace_bytes() == 768);
  binding.Launch(Stream(3), steps.workspace.data());
  CHECK(TakeWork() ==
        Lines{"fill stream=3 words=2",
              "launch first context=1 stream=3 grid=2,1,1 block=256,1,1 shared=0",
              "launch second context=1 stream=3 grid=132,2,1 block=256,1,1 shared=200000 "
              "cluster=2,1,1 early"});
  CHECK(std::vector(&steps.workspace[63], &steps.workspace[67]) ==
        std::vector<uint32_t>{0, 0xdeadbeef, 0xdeadbeef, 0});

  std::string expected = fmt::format("{} type=1 sizes=64,8 strides=128 box=64,8 swizzle=3 l2=2",
                                     std::bit_cast<size_t>(steps.x.data()));
  expected.resize(160);
  const auto address = std::bit_cast<uint64_t>(&steps.workspace[64]);
  const double scale = 0.1;
  std::memcpy(&expected[128], &address, 8);
  std::memcpy(&expected[136], &scale, 8);
  expected[144] = 1;
  expected.replace(146, 3, "kcd");
  CHECK(stand_in::LastParameters() == Lines{expected, "\xff\xff\xff\xff"});
}

TEST_CASE("Empty work is skipped, and the step after it does not start early") {
  Steps steps;
  steps.Bind(0, {0, 64}).Launch(nullptr, steps.workspace.data());
  CHECK(TakeWork() == Lines{"launch second context=1 stream=0 grid=132,2,1 block=256,1,1 "
                            "shared=200000 cluster=2,1,1"});
  CHECK(stand_in::LastParameters()[0].substr(0, 128) == std::string(128, '\0'));
}

TEST_CASE("Without a workspace, one is borrowed in stream order") {
  Steps steps;
  steps.Bind().Launch(Stream(5));
  const Lines work = TakeWork();
  REQUIRE(work.size() == 5);
  CHECK(work.front() == "allocate stream=5 bytes=768");
  CHECK(work.back() == "free stream=5");
  CHECK_THAT(
      Thrown(KCD_INVALID_ARGUMENT, [&] { steps.Bind().Launch(nullptr, &steps.workspace[1]); }),
      Has("multiple of 256"));
}

TEST_CASE("An integer that the plan reads may change, unless it needs more memory") {
  Steps steps;
  Binding binding = steps.Bind(2);
  binding["rows"].integer = 1;
  binding.Launch(nullptr, steps.workspace.data());
  CHECK_THAT(TakeWork().at(1), Has("grid=1,1,1"));
  binding["rows"].integer = 3;
  Thrown(KCD_BIND_AGAIN, [&] { binding.Launch(nullptr, steps.workspace.data()); });
  CHECK(steps.Bind(3).workspace_bytes() == 1024);
}

TEST_CASE("A tensor map that the driver refuses leaves the stream as it was") {
  Steps steps;
  CHECK_THAT(Thrown(KCD_FAILED_PRECONDITION,
                    [&] { steps.Bind(2, {8, 63}).Launch(nullptr, steps.workspace.data()); }),
             Has("sizes [63, 8] and byte strides [126]"));
  CHECK(TakeWork().empty());
}

TEST_CASE("A fault is raised once, by the next launch or by a check") {
  Affine data;
  Steps other;
  // The kernel is gone by the time that its fault is seen.
  Load(ReadArtifact("affine")).Call(data.Operands(-1));
  CHECK_THAT(Thrown(KCD_FAULT, Check), Has("b is negative"));
  Check();

  Load(ReadArtifact("affine")).Call(data.Operands(-1));
  TakeWork();
  CHECK_THAT(Thrown(KCD_FAULT, [&] { other.Bind().Launch(); }), Has("b is negative"));
  CHECK(TakeWork().empty());
  other.Bind().Launch();
}

TEST_CASE("An artifact for another GPU or driver is refused before loading, naming both") {
  Affine data;
  v1::Artifact artifact = ReadArtifact("affine");
  CHECK_THAT(Thrown(KCD_FAILED_PRECONDITION, [&] { Load(artifact).Bind(data.Operands(), 1); }),
             Has("compiled for sm_90a, but cuda:1 (Stand-in A100) is sm_80"));
  CHECK(stand_in::TakeLog().empty());

  artifact.mutable_provenance()->mutable_compiler()->set_min_driver_version(14010);
  CHECK_THAT(Thrown(KCD_FAILED_PRECONDITION, [&] { Load(artifact).Bind(data.Operands()); }),
             Has("a driver for CUDA 14.1, but this one is for CUDA 13.9"));
  CHECK(stand_in::TakeLog().empty());
  CHECK_THAT(Thrown(KCD_INVALID_ARGUMENT, [&] { Load(artifact).Bind(data.Operands(), 2); }),
             Has("there is no cuda:2"));
}

TEST_CASE("An artifact that needs more shared memory than the GPU has is refused before loading") {
  v1::Artifact artifact = ReadArtifact("affine");
  v1::LaunchPlan& plan = *artifact.mutable_plan();
  plan.mutable_steps(0)->mutable_launch()->set_shared_bytes(plan.values_size());
  v1::Value& bytes = *plan.add_values();
  bytes.set_op(v1::Value::OP_CONSTANT);
  bytes.set_constant(300000);
  CHECK_THAT(Thrown(KCD_FAILED_PRECONDITION, [&] { Load(artifact).Bind(Affine().Operands()); }),
             Has("with 300000 bytes of shared memory, but cuda:0"));
  CHECK(stand_in::TakeLog().empty());
}

TEST_CASE("A plan that disagrees with its kernel's parameters is refused") {
  v1::Artifact artifact = ReadArtifact("affine");
  artifact.mutable_modules(0)->set_image("stand-in 64");
  CHECK_THAT(Thrown(KCD_DAMAGED, [&] { Load(artifact).Bind(Affine().Operands()); }),
             Has("has 64 bytes, but its plan gives 56"));
}

TEST_CASE("A launch uses the caller's context, and leaves one on another device alone") {
  Affine data;
  const Kernel kernel = Load(ReadArtifact("affine"));
  const Binding binding = kernel.Bind(data.Operands(), 0);
  {
    const OwnContext own(0);
    stand_in::TakeLog();
    binding.Launch();
    Load(ReadArtifact("affine")).Call(data.Operands());
    const Lines log = stand_in::TakeLog();
    REQUIRE(log.size() == 1);
    CHECK_THAT(log[0], Has("launch affine " + own.Label()));
  }
  const OwnContext elsewhere(1);
  binding.Launch();
  CHECK_THAT(TakeWork().at(0), Has("context=1 "));
  CHECK(elsewhere.IsCurrent());
}

TEST_CASE("Even the first call in a context can be captured in a graph") {
  Affine data;
  const OwnContext fresh(0);
  const Kernel kernel = Load(ReadArtifact("affine"));
  stand_in::SetCapturing(true);
  CHECK_NOTHROW(kernel.Call(data.Operands()));
  stand_in::SetCapturing(false);
  CHECK(data.out == Floats{2, 4, 6, 8});
}

TEST_CASE("Threads share a kernel") {
  const Kernel kernel = Load(ReadArtifact("affine"));
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int b = 0; b < 8; ++b) {
      threads.emplace_back([&, b] {
        for (int i = 0; i < 200; ++i) {
          Affine data;
          kernel.Call(data.Operands(b + i));
          right += data.out[3] == static_cast<float>(8 + b + i);
        }
      });
    }
  }
  CHECK(right == 1600);
}

TEST_CASE("Structs from older and newer headers are told apart by their size") {
  const ScratchFolder folder;
  const std::string address = folder / "none.sock";
  struct Newer {
    kcd_client_options known;
    int64_t added;
  } options{{sizeof(Newer), address.c_str()}, 0};
  kcd_client* client = nullptr;
  const auto create = [&] { detail::Must(kcd_client_create(&options.known, &client)); };
  create();
  kcd_client_free(client);
  options.added = 1;
  CHECK_THAT(Thrown(KCD_FAILED_PRECONDITION, create), Has("upgrade kcd"));
  options.known.size = 0;
  CHECK_THAT(Thrown(KCD_INVALID_ARGUMENT, create), Has("sizeof"));
  Thrown(KCD_INVALID_ARGUMENT,
         [] { detail::Must(kcd_launch(nullptr, nullptr, nullptr, nullptr)); });
}

// Answers with the affine artifact, made as general as the request's `x` calls for.
struct Variants {
  std::vector<v1::CompileKernelRequest> requests;
  std::function<void(v1::Artifact&)> spoil;
  std::unique_ptr<client::Kernel> kernel;

  explicit Variants(const std::string& target) {
    v1::CompileKernelRequest request = ReadArtifact("affine").provenance().request();
    request.set_target(target);
    kernel = Must(client::Kernel::Compile(
        request, [this](const auto& asked, const auto&) { return Answer(asked); }, {}));
  }

  std::string Answer(const v1::CompileKernelRequest& request) {
    requests.push_back(request);
    v1::Artifact artifact = ReadArtifact("affine");
    artifact.set_target(request.target());
    const v1::Tensor& x = request.tensors(0);
    if (x.alignment() != 0)
      artifact.mutable_plan()->mutable_tensors(0)->set_alignment(x.alignment());
    if (!x.strides().empty() && x.strides(0) != 1)
      artifact.mutable_plan()->mutable_guards()->RemoveLast();
    if (spoil) spoil(artifact);
    return EncodeArtifact(artifact);
  }

  absl::StatusOr<Floats> Run(int first, int64_t stride = 1, int device = 0) const {
    Affine data;
    const std::array<int64_t, 1> sizes = {4};
    const std::array<client::TensorArgument, 1> x = {
        {{"x", "float32", std::bit_cast<uint64_t>(&data.x[first]), sizes, {&stride, 1}}}};
    const std::array<client::ScalarArgument, 1> a = {{{"a", 1.0}}};
    KCD_ASSIGN_OR_RETURN(auto operands, client::MatchOperands(kernel->artifact().plan(), x, a));
    KCD_ASSIGN_OR_RETURN(const auto binding, kernel->Bind(device, operands, {}));
    operands.words[1] = std::bit_cast<uint64_t>(data.out.data());
    KCD_RETURN_IF_ERROR(binding->Launch(operands.words, 0, nullptr));
    return data.out;
  }
};

TEST_CASE("A view that starts 1, 2 or 3 elements in costs one more artifact") {
  Variants variants("sm_90a");
  for (const int first : {0, 1, 2, 3, 4, 1}) {
    const auto base = static_cast<float>(first);
    CHECK(Must(variants.Run(first)) == Floats{base + 1, base + 2, base + 3, base + 4});
  }
  REQUIRE(variants.requests.size() == 2);
  CHECK(variants.requests[1].tensors(0).alignment() == 4);
  CHECK(variants.requests[1].call().driver_version() == 13090);

  CHECK(Must(variants.Run(0, 2)) == Floats{1, 3, 5, 7});
  CHECK(Must(variants.Run(4, 0)) == Floats{5, 5, 5, 5});
  CHECK(variants.requests.size() == 3);
}

TEST_CASE("A kernel with no target follows its operands to another kind of GPU") {
  Variants variants("");
  CHECK(Must(variants.Run(0, 1, 1)) == Floats{1, 2, 3, 4});
  CHECK(Must(variants.Run(0, 1, 0)) == Floats{1, 2, 3, 4});
  REQUIRE(variants.requests.size() == 2);
  CHECK(variants.requests[0].target() == "sm_90a");
  CHECK(variants.requests[1].target() == "sm_80");
}

TEST_CASE("A new variant that does not serve is an error, and is not asked for again and again") {
  Variants variants("sm_90a");
  variants.spoil = [](v1::Artifact& a) { a.mutable_plan()->mutable_tensors(0)->set_alignment(16); };
  CHECK_THAT(Failure(variants.Run(1), absl::StatusCode::kFailedPrecondition), Has("no variant"));
  variants.spoil = [](v1::Artifact& a) { a.mutable_plan()->mutable_scalars()->SwapElements(0, 1); };
  CHECK_THAT(Failure(variants.Run(1), absl::StatusCode::kFailedPrecondition),
             Has("another signature"));
  CHECK(variants.requests.size() == 3);
}

}  // namespace
}  // namespace kcd::test
