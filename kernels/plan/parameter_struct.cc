#include "kernels/plan/parameter_struct.h"

#include <algorithm>
#include <utility>

namespace kcd {
namespace {

uint32_t RoundUp(uint32_t bytes, uint32_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

void ParameterStruct::Float(std::string_view name, float value) {
  Declare("float", name);
  AddField(sizeof value).set_constant(&value, sizeof value);
}

void ParameterStruct::Scalar(std::string_view name, const PlanScalar& scalar) {
  const int bytes = SizeOf(scalar.dtype);
  if (IsFloat(scalar.dtype)) {
    Declare(bytes == 4 ? "float" : "double", name);
  } else {
    Declare(bytes == 1 ? "bool" : bytes == 4 ? "int" : "long long", name);
  }
  AddField(bytes).set_scalar(scalar.index);
}

void ParameterStruct::Pointer(std::string_view type, std::string_view name,
                              const std::optional<v1::Address>& address) {
  Declare(type, name);
  if (address) {
    *AddField(8).mutable_address() = *address;
  } else {
    Reserve(8, 8);
  }
}

void ParameterStruct::Struct(std::string_view name, const ParameterStruct& inner) {
  Declare(inner.name_, name);
  members_ += fmt::format("  static_assert(sizeof({}) == {});\n", name, inner.Size());
  AddFieldsOf(inner);
}

void ParameterStruct::Structs(std::string_view type, std::string_view name,
                              std::span<const ParameterStruct* const> inner) {
  Declare(type, fmt::format("{}[{}]", name, inner.size()));
  for (const ParameterStruct* each : inner) AddFieldsOf(*each);
}

void ParameterStruct::AddFieldsOf(const ParameterStruct& inner) {
  const uint32_t start = Reserve(inner.Size(), inner.alignment_);
  for (const v1::Field& field : inner.parameter_.fields()) {
    v1::Field& moved = *parameter_.add_fields() = field;
    moved.set_offset(start + field.offset());
  }
}

void ParameterStruct::TensorMap(std::string_view name, const v1::TensorMap& map) {
  Declare("TensorMap", name);
  *AddField(128).mutable_tensor_map() = map;
}

void ParameterStruct::PadTo(uint32_t bytes) {
  if (end_ == bytes) return;
  Declare("char", fmt::format("padding[{}]", bytes - end_));
  Reserve(bytes - end_, 1);
}

std::string ParameterStruct::Declaration() const {
  return fmt::format("struct {0} {{\n{1}}};\nstatic_assert(sizeof({0}) == {2});\n", name_, members_,
                     Size());
}

v1::Parameter ParameterStruct::Recipe() const {
  v1::Parameter parameter = parameter_;
  parameter.set_bytes(Size());
  return parameter;
}

void ParameterStruct::Integers(std::string_view type, std::string_view name, uint32_t bytes,
                               std::span<const SymInt> values, bool array) {
  const SymInt unused = 0;
  if (values.empty()) values = {&unused, 1};
  Declare(type, array ? fmt::format("{}[{}]", name, values.size()) : std::string(name));
  for (const SymInt value : values) {
    if (bytes == 4) {
      AddField(bytes).set_int32_value(plan_.Index(value));
    } else {
      AddField(bytes).set_int64_value(plan_.Index(value));
    }
  }
}

// Every field's alignment is its size.
v1::Field& ParameterStruct::AddField(uint32_t bytes) {
  v1::Field& field = *parameter_.add_fields();
  field.set_offset(Reserve(bytes, bytes));
  return field;
}

uint32_t ParameterStruct::Reserve(uint32_t bytes, uint32_t alignment) {
  const uint32_t offset = RoundUp(end_, alignment);
  offsets_.try_emplace(std::exchange(unplaced_, {}), offset);
  end_ = offset + bytes;
  alignment_ = std::max(alignment_, alignment);
  return offset;
}

void ParameterStruct::Declare(std::string_view type, std::string_view name) {
  members_ += fmt::format("  {} {};\n", type, name);
  unplaced_ = name.substr(0, name.find('['));
}

uint32_t ParameterStruct::Size() const { return std::max(RoundUp(end_, alignment_), 1U); }

}  // namespace kcd
