#include "client/cpp/runtime/plan_check.h"

#include <algorithm>
#include <bit>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "client/cpp/runtime/operands.h"
#include "proto/support/artifact_file.h"
#include "proto/support/dtype.h"
#include "proto/support/target.h"
#include "proto/support/values.h"

namespace kcd::client {
namespace {

using v1::TensorOperand;

// CUDA's limit on all of a kernel's parameters together.
constexpr uint64_t kMaxParameterBytes = 32764;
// With the limit above, this bounds what binding allocates.
constexpr int kMaxSteps = 1024;
constexpr int kMaxParameters = 1024;

bool IsWord(std::string_view text) {
  return !text.empty() &&
         std::ranges::all_of(text, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

bool IsAny(uint32_t value, std::initializer_list<uint32_t> allowed) {
  return std::ranges::count(allowed, value) > 0;
}

bool IsIndex(uint32_t index, int count) { return std::cmp_less(index, count); }

std::optional<DType> MainDType(const std::string& text) {
  const absl::StatusOr<DType> dtype = ParseDType(text);
  return dtype.ok() && Name(*dtype) == text ? std::optional(*dtype) : std::nullopt;
}

// Each method gives the first rule that is broken, or null.
class Rules {
 public:
  explicit Rules(const v1::Artifact& artifact) : artifact_(artifact), plan_(artifact.plan()) {}

  const char* Module(const v1::Module& module) {
    if (!IsWord(module.name())) return "its name is not letters, digits and underscores";
    if (!module_names_.insert(module.name()).second) return "its name is used twice";
    return module.image().empty() ? "it has no image" : nullptr;
  }

  const char* Tensor(const TensorOperand& tensor) {
    if (const char* broken = OperandName(tensor.name())) return broken;
    if (!MainDType(tensor.dtype())) return "its dtype is unknown";
    if (tensor.rank() > kMaxRank) return "it has too many dimensions";
    if (!std::has_single_bit(tensor.alignment())) return "its alignment is not a power of two";
    if (tensor.access() == TensorOperand::ACCESS_UNSPECIFIED ||
        !TensorOperand::Access_IsValid(tensor.access())) {
      return "its access is unknown";
    }
    const int described = IsAllocatable(tensor) ? static_cast<int>(tensor.rank()) : 0;
    if (tensor.sizes_size() != described || tensor.strides_size() != described) {
      return "it has the wrong number of sizes or strides";
    }
    if (!AreValues(tensor.sizes()) || !AreValues(tensor.strides())) return kNoValue;
    for (const uint32_t other : tensor.may_replace()) {
      if (!IsIndex(other, plan_.tensors_size()) || !IsWritten(tensor) ||
          IsWritten(plan_.tensors(static_cast<int>(other)))) {
        return "only a written tensor may replace another, and only a read one";
      }
    }
    return nullptr;
  }

  const char* Scalar(const v1::ScalarOperand& scalar) {
    if (const char* broken = OperandName(scalar.name())) return broken;
    const std::optional<DType> dtype = MainDType(scalar.dtype());
    if (!dtype || (*dtype != DType::kBool && SizeOf(*dtype) < 4)) return "no scalar has its dtype";
    if (scalar.has_default_value() && !ScalarWord(scalar, scalar.default_value()).ok()) {
      return "its default does not fit its dtype";
    }
    return nullptr;
  }

  // Takes the values in order.
  const char* Value(const v1::Value& value) {
    const uint32_t index = values_seen_++;
    if (ArgumentCount(value.op()) != value.args_size()) {
      return "its operation is unknown, or has the wrong number of arguments";
    }
    if (std::ranges::any_of(value.args(), [&](uint32_t arg) { return arg >= index; })) {
      return "it uses a value that does not come before it";
    }
    const auto operand = static_cast<int>(value.operand());
    if (value.op() == v1::Value::OP_SCALAR) {
      if (!IsIndex(value.operand(), plan_.scalars_size())) return kNoOperand;
      if (IsFloat(*MainDType(plan_.scalars(operand).dtype()))) return "it reads a float scalar";
    }
    if (value.op() == v1::Value::OP_SIZE || value.op() == v1::Value::OP_STRIDE) {
      if (!IsIndex(value.operand(), plan_.tensors_size())) return kNoOperand;
      const TensorOperand& tensor = plan_.tensors(operand);
      if (value.dim() >= tensor.rank()) return "it reads a dimension that its tensor lacks";
      const auto& given = value.op() == v1::Value::OP_SIZE ? tensor.sizes() : tensor.strides();
      if (IsAllocatable(tensor) && given[static_cast<int>(value.dim())] >= index) {
        return "it reads an output's layout before that is computed";
      }
    }
    return nullptr;
  }

  const char* Guard(const v1::Guard& guard) const {
    if (guard.kind() != v1::Guard::KIND_INVALID && guard.kind() != v1::Guard::KIND_RESPECIALISE) {
      return "its kind is unknown";
    }
    return IsValue(guard.condition()) && AreValues(guard.message_args()) ? nullptr : kNoValue;
  }

  const char* Step(const v1::Step& step) const {
    if (step.has_launch()) return Launch(step.launch());
    if (!step.has_fill()) return "its action is unknown";
    const v1::Address& address = step.fill().address();
    if (const char* broken = Address(address)) return broken;
    if (address.has_tensor() && !IsWritten(plan_.tensors(static_cast<int>(address.tensor())))) {
      return "it fills a tensor that is only to be read";
    }
    return IsValue(step.fill().words()) ? nullptr : kNoValue;
  }

  bool IsValue(uint32_t index) const { return IsIndex(index, plan_.values_size()); }

 private:
  static constexpr const char* kNoValue = "it names a value that does not exist";
  static constexpr const char* kNoOperand = "it names an operand that does not exist";

  bool AreValues(const google::protobuf::RepeatedField<uint32_t>& indices) const {
    return std::ranges::all_of(indices, [&](uint32_t index) { return IsValue(index); });
  }

  const char* OperandName(const std::string& name) {
    if (name.empty() || Printable(name) != name) return "its name is not an identifier";
    return operand_names_.insert(name).second ? nullptr : "its name is used twice";
  }

  const char* Address(const v1::Address& address) const {
    if (address.has_tensor()) {
      if (!IsIndex(address.tensor(), plan_.tensors_size())) return kNoOperand;
    } else if (!address.workspace() && !address.fault_word()) {
      return "an address has no base";
    }
    return IsValue(address.offset()) ? nullptr : kNoValue;
  }

  const char* TensorMap(const v1::TensorMap& map) const {
    const int rank = map.sizes_size();
    if (rank < 1 || rank > 5 || map.strides_size() != rank - 1 || map.box_size() != rank) {
      return "a tensor map has the wrong number of sizes, strides or box sizes";
    }
    if (!IsAny(map.element_bytes(), {1, 2, 4, 8}) ||
        !IsAny(map.swizzle_bytes(), {0, 32, 64, 128}) ||
        !IsAny(map.l2_promotion_bytes(), {0, 64, 128, 256})) {
      return "a tensor map has an unknown element size, swizzle or L2 promotion";
    }
    if (!AreValues(map.sizes()) || !AreValues(map.strides())) return kNoValue;
    return Address(map.address());
  }

  const char* Field(const v1::Field& field, size_t& bytes) const {
    switch (field.content_case()) {
      case v1::Field::kInt32Value:
        bytes = 4;
        return IsValue(field.int32_value()) ? nullptr : kNoValue;
      case v1::Field::kInt64Value:
        bytes = 8;
        return IsValue(field.int64_value()) ? nullptr : kNoValue;
      case v1::Field::kScalar:
        if (!IsIndex(field.scalar(), plan_.scalars_size())) return kNoOperand;
        bytes = SizeOf(*MainDType(plan_.scalars(static_cast<int>(field.scalar())).dtype()));
        return nullptr;
      case v1::Field::kAddress:
        bytes = 8;
        return Address(field.address());
      case v1::Field::kTensorMap:
        bytes = 128;
        return TensorMap(field.tensor_map());
      case v1::Field::kConstant:
        bytes = field.constant().size();
        return nullptr;
      default:
        return "a field's content is unknown";
    }
  }

  const char* Parameter(const v1::Parameter& parameter) const {
    if (parameter.bytes() == 0) return "a parameter is empty";
    std::vector<std::pair<size_t, size_t>> spans;
    for (const v1::Field& field : parameter.fields()) {
      size_t bytes = 0;
      if (const char* broken = Field(field, bytes)) return broken;
      spans.emplace_back(field.offset(), field.offset() + bytes);
    }
    std::ranges::sort(spans);
    size_t covered = 0;
    for (const auto& [start, end] : spans) {
      if (start < covered) return "two fields of a parameter overlap";
      covered = end;
    }
    return covered > parameter.bytes() ? "a field ends past its parameter" : nullptr;
  }

  const char* Launch(const v1::Launch& launch) const {
    if (!IsIndex(launch.module(), artifact_.modules_size())) return "its module does not exist";
    if (!IsWord(launch.symbol())) return "its symbol is not an identifier";
    for (const auto* dims : {&launch.grid(), &launch.block(), &launch.cluster()}) {
      if (dims->size() > 3 || (dims->empty() && dims != &launch.cluster())) {
        return "its grid, block and cluster must have one to three dimensions";
      }
      if (!AreValues(*dims)) return kNoValue;
    }
    if (!IsValue(launch.shared_bytes())) return kNoValue;
    uint64_t bytes = 0;
    for (const v1::Parameter& parameter : launch.parameters()) {
      if (const char* broken = Parameter(parameter)) return broken;
      bytes += parameter.bytes();
    }
    const bool fits = bytes <= kMaxParameterBytes && launch.parameters_size() <= kMaxParameters;
    return fits ? nullptr : "its parameters are too large for any GPU";
  }

  const v1::Artifact& artifact_;
  const v1::LaunchPlan& plan_;
  std::set<std::string> module_names_;
  std::set<std::string> operand_names_;
  uint32_t values_seen_ = 0;
};

absl::Status Malformed(std::string_view problem) {
  return DataLoss("the artifact is malformed ({}); compile it again", problem);
}

template <class Items, class Rule>
absl::Status CheckEach(Rules& rules, std::string_view name, const Items& items, Rule rule) {
  for (int i = 0; i < items.size(); ++i) {
    if (const char* broken = (rules.*rule)(items[i])) {
      return Malformed(fmt::format("{}[{}]: {}", name, i, broken));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckArtifact(const v1::Artifact& artifact) {
  if (artifact.plan_version() > kPlanVersion) {
    return FailedPrecondition(
        "the artifact needs plan version {} but this kcd runs up to {}; upgrade kcd, or compile "
        "the request again with this one",
        artifact.plan_version(), kPlanVersion);
  }
  const v1::LaunchPlan& plan = artifact.plan();
  Rules rules(artifact);
  if (artifact.plan_version() == 0) return Malformed("it has no plan version");
  if (const auto target = ParseTarget(artifact.target()); !target.ok()) {
    return FailedPrecondition("the artifact is for {}, which this kcd does not know; upgrade kcd",
                              Quoted(artifact.target()));
  }
  if (plan.steps_size() > kMaxSteps) return Malformed("it has too many steps");
  if (!rules.IsValue(plan.workspace_bytes())) return Malformed("its workspace has no size");
  // Later rules rely on the earlier ones.
  KCD_RETURN_IF_ERROR(CheckEach(rules, "modules", artifact.modules(), &Rules::Module));
  KCD_RETURN_IF_ERROR(CheckEach(rules, "tensors", plan.tensors(), &Rules::Tensor));
  KCD_RETURN_IF_ERROR(CheckEach(rules, "scalars", plan.scalars(), &Rules::Scalar));
  KCD_RETURN_IF_ERROR(CheckEach(rules, "values", plan.values(), &Rules::Value));
  KCD_RETURN_IF_ERROR(CheckEach(rules, "guards", plan.guards(), &Rules::Guard));
  return CheckEach(rules, "steps", plan.steps(), &Rules::Step);
}

absl::StatusOr<v1::Artifact> DecodeAndCheck(std::string_view bytes) {
  KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, DecodeArtifact(bytes));
  KCD_RETURN_IF_ERROR(CheckArtifact(artifact));
  return artifact;
}

}  // namespace kcd::client
