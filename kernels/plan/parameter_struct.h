// A kernel's parameter, declared once for both sides: it writes the C++ struct that device code
// reads, and the plan's recipe for that struct's bytes.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kcd/v1/plan.pb.h"
#include "kernels/plan/plan_builder.h"

namespace kcd {

// Members are laid out in the order in which they are added. Their names reach the source, so they
// must be the planner's own and never the user's.
class ParameterStruct {
 public:
  ParameterStruct(PlanBuilder& plan, std::string name) : plan_(plan), name_(std::move(name)) {}

  void Int32(std::string_view name, SymInt value) { Integers("int", name, 4, {&value, 1}, false); }
  void Uint32(std::string_view name, SymInt value) {
    Integers("unsigned", name, 4, {&value, 1}, false);
  }
  void Int64(std::string_view name, SymInt value) {
    Integers("long long", name, 8, {&value, 1}, false);
  }
  // An array, with one unused element if `values` is empty. `type` takes `bytes`, 4 or 8.
  void Array(std::string_view type, std::string_view name, uint32_t bytes,
             std::span<const SymInt> values) {
    Integers(type, name, bytes, values, true);
  }
  void Float(std::string_view name, float value);
  // A bool, int, long long, float or double.
  void Scalar(std::string_view name, const PlanScalar& scalar);
  // `type` is the whole type, such as "const float*". Without an address it is null.
  void Pointer(std::string_view type, std::string_view name,
               const std::optional<v1::Address>& address);
  // A member whose type device code defines, with the same members as `inner`.
  void Struct(std::string_view name, const ParameterStruct& inner);
  // An array of such structs, which all have the same members. `type` is their whole name.
  void Structs(std::string_view type, std::string_view name,
               std::span<const ParameterStruct* const> inner);
  // Needs the type `TensorMap` of kernels/device/tma.cuh.
  void TensorMap(std::string_view name, const v1::TensorMap& map);

  // Adds unused bytes up to this size, which is a multiple of 8, and no less than the present one.
  void PadTo(uint32_t bytes);

  // The struct's C++ definition.
  std::string Declaration() const;
  v1::Parameter Recipe() const;
  uint32_t Size() const;
  bool Has(const std::string& name) const { return offsets_.contains(name); }
  // Where a member starts, in bytes.
  uint32_t OffsetOf(std::string_view name) const { return offsets_.at(std::string(name)); }

 private:
  void Integers(std::string_view type, std::string_view name, uint32_t bytes,
                std::span<const SymInt> values, bool array);
  v1::Field& AddField(uint32_t bytes);
  uint32_t Reserve(uint32_t bytes, uint32_t alignment);
  void Declare(std::string_view type, std::string_view name);
  void AddFieldsOf(const ParameterStruct& inner);

  PlanBuilder& plan_;
  std::string name_;
  std::string members_;
  v1::Parameter parameter_;
  std::map<std::string, uint32_t> offsets_;
  // The member that was declared last, until it has its offset.
  std::string unplaced_;
  uint32_t end_ = 0;
  uint32_t alignment_ = 1;
};

}  // namespace kcd
