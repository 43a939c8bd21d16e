#include "client/cpp/tuning/comparer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"
#include "proto/support/kind.h"

namespace kcd::client {
namespace {

// The reductions' outputs. A NaN or an infinity that only one side has makes `worst` one too.
constexpr std::array kMeasures = {"worst", "largest", "noise", "energy"};
constexpr uint64_t kMeasureSpacing = 16;
constexpr const char* kForFloats = R"(
x = cast(found, float64)
y = cast(expected, float64)
gap = where((x == y) | ((x != x) & (y != y)), 0.0, abs(x - y))
size = where(abs(y) < inf, abs(y), 0.0)
worst = amax(gap); largest = amax(size); noise = sum(gap * gap); energy = sum(size * size)
)";
constexpr const char* kForBytes = R"(
gap = cast(found != expected, float64)
worst = amax(gap); largest = worst * 0; noise = worst * 0; energy = worst * 0
)";

struct Output {
  int index;
  // Bytes stand for all that must be exact.
  DType dtype;
  std::array<int64_t, 1> count;
};

std::vector<Output> OutputsOf(const BoundPlan& bound) {
  std::vector<Output> outputs;
  for (int i = 0; i < bound.plan->tensors_size(); ++i) {
    const auto bytes = static_cast<int64_t>(bound.tensors[i].extent_bytes);
    if (!IsWritten(bound.plan->tensors(i)) || bytes == 0) continue;
    DType dtype = *ParseDType(bound.plan->tensors(i).dtype());
    if (!IsFloat(dtype)) dtype = DType::kUint8;
    outputs.push_back({i, dtype, {bytes / SizeOf(dtype)}});
  }
  return outputs;
}

// The gap between 1 and the next number. For the wide types, what a long sum in another order
// costs.
double Rounding(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E5M2:
      return 0x1p-2;
    case DType::kFloat8E4M3:
      return 0x1p-3;
    case DType::kBFloat16:
      return 0x1p-7;
    case DType::kFloat16:
      return 0x1p-10;
    case DType::kFloat32:
      return 0x1p-17;
    default:
      return 0x1p-44;
  }
}

double RoundingOf(const Output& output, const v1::Artifact& artifact) {
  const v1::CompileKernelRequest& request = artifact.provenance().request();
  double rounding = Rounding(output.dtype);
  // A kernel may round the operands of its products, whatever an output's own dtype is.
  for (const v1::TensorOperand& tensor : artifact.plan().tensors()) {
    if (tensor.name() != TraitsOf(request).rounds_like) continue;
    rounding = std::max({rounding, Rounding(*ParseDType(tensor.dtype())),
                         HasOption(request, "allow_tf32") ? Rounding(DType::kFloat16) : 0});
  }
  return rounding;
}

v1::CompileKernelRequest RequestToCompare(const Output& output, const Binding& kernel) {
  v1::CompileKernelRequest request;
  request.set_target(kernel.artifact().target());
  if (const cuda::Driver* driver = kernel.device().driver) {
    request.mutable_call()->set_driver_version(driver->version);
  }
  for (const char* name : {"found", "expected"}) {
    v1::Tensor& tensor = *request.add_tensors();
    tensor.set_name(name);
    tensor.set_dtype(std::string(Name(output.dtype)));
    tensor.add_shape(output.count[0]);
  }
  request.mutable_reduction()->set_code(IsFloat(output.dtype) ? kForFloats : kForBytes);
  request.mutable_reduction()->mutable_outputs()->Add(kMeasures.begin(), kMeasures.end());
  return request;
}

}  // namespace

absl::StatusOr<Comparer> Comparer::Compile(const Binding& kernel, const Compiler& compiler,
                                           const Hooks& hooks) {
  Comparer comparer(kernel);
  for (const Output& output : OutputsOf(kernel.bound())) {
    std::unique_ptr<Kernel>& reduction = comparer.reductions_[output.dtype];
    if (reduction) continue;
    KCD_ASSIGN_OR_RETURN(reduction,
                         Kernel::Compile(RequestToCompare(output, kernel), compiler, hooks));
  }
  return comparer;
}

absl::StatusOr<std::string> Comparer::Difference(std::span<const Word> found,
                                                 std::span<const Word> expected,
                                                 BenchmarkStream& bench, const Hooks& hooks) {
  std::array<std::array<double, kMeasureSpacing / sizeof(double)>, kMeasures.size()> read{};
  if (measures_ == 0) {
    KCD_ASSIGN_OR_RETURN(measures_, bench.Allocate(sizeof read));
  }
  for (const Output& output : OutputsOf(kernel_->bound())) {
    std::vector<TensorArgument> tensors = {
        {"found", Name(output.dtype), found[output.index], output.count},
        {"expected", Name(output.dtype), expected[output.index], output.count}};
    for (size_t i = 0; i < kMeasures.size(); ++i) {
      tensors.push_back({kMeasures[i], "float64", measures_ + i * kMeasureSpacing});
    }
    Kernel& reduction = *reductions_[output.dtype];
    KCD_ASSIGN_OR_RETURN(const Operands operands,
                         MatchOperands(reduction.artifact().plan(), tensors, {}));
    KCD_ASSIGN_OR_RETURN(const auto binding,
                         reduction.Bind(bench.device().ordinal, operands, hooks));
    KCD_RETURN_IF_ERROR(binding->Launch(operands.words, 0, bench.stream()));
    KCD_RETURN_IF_ERROR(bench.Read(read.data(), measures_, sizeof read));

    // The first catches a few elements that are far off, and the second many that are a little.
    const double worst = read[0][0], largest = read[1][0], noise = read[2][0], energy = read[3][0];
    const double rounding = RoundingOf(output, kernel_->artifact());
    if (worst <= 4 * rounding * largest && std::sqrt(noise) <= 2 * rounding * std::sqrt(energy)) {
      continue;
    }
    const std::string name = Quoted(kernel_->bound().plan->tensors(output.index).name());
    if (!IsFloat(output.dtype)) return fmt::format("its {} is not the default's", name);
    return fmt::format("its {} is up to {:.3g} from the default's, whose largest value is {:.3g}",
                       name, worst, largest);
  }
  return std::string();
}

}  // namespace kcd::client
