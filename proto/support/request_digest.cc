#include "proto/support/request_digest.h"

#include <google/protobuf/unknown_field_set.h>

#include <algorithm>
#include <bit>
#include <set>
#include <string>
#include <vector>

#include "proto/support/dtype.h"

namespace kcd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// These lists are part of version 1, whatever planners come to accept.
std::set<std::string> OptionalTensors(const v1::CompileKernelRequest& request) {
  if (!request.has_attention() && !request.has_build_block_mask()) return {};
  std::set<std::string> names = {"kv_num_blocks", "kv_indices", "full_kv_num_blocks",
                                 "full_kv_indices"};
  if (request.has_build_block_mask()) {
    names.insert({"q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"});
    return names;
  }
  names.insert(
      {"out", "lse", "max_scores", "grad_out", "grad_lse", "grad_query", "grad_key", "grad_value"});
  for (const std::string& name : request.attention().captured_gradients()) {
    names.insert("grad_" + name);
  }
  return names;
}

template <class Operand>
void Respell(Operand& operand) {
  if (const absl::StatusOr<DType> dtype = ParseDType(operand.dtype()); dtype.ok()) {
    operand.set_dtype(std::string(Name(*dtype)));
  }
}

v1::CompileKernelRequest WithoutExamples(v1::CompileKernelRequest request) {
  request.clear_target();
  request.clear_call();
  request.clear_configuration();
  const std::set<std::string> optional = OptionalTensors(request);
  auto& tensors = *request.mutable_tensors();
  const auto is_optional = [&](const v1::Tensor& each) { return optional.contains(each.name()); };
  tensors.erase(std::remove_if(tensors.begin(), tensors.end(), is_optional), tensors.end());
  for (v1::Tensor& tensor : tensors) {
    Respell(tensor);
    std::ranges::fill(*tensor.mutable_shape(), 0);
    tensor.clear_strides();
    tensor.clear_alignment();
  }
  for (v1::Scalar& scalar : *request.mutable_scalars()) {
    Respell(scalar);
    scalar.clear_value();
  }
  if (request.has_build_block_mask()) {
    std::ranges::fill(*request.mutable_build_block_mask()->mutable_shape(), 0);
  }
  return request;
}

Digest HashOf(const Message& message);

// `index` is negative for a field that is not repeated.
std::string ValueOf(const Message& message, const FieldDescriptor& field, int index) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
#define KCD_GET(Type)                                \
  (index < 0 ? reflection.Get##Type(message, &field) \
             : reflection.GetRepeated##Type(message, &field, index))
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return std::string(Bytes(HashOf(KCD_GET(Message))));
    case FieldDescriptor::CPPTYPE_STRING:
      return KCD_GET(String);
    case FieldDescriptor::CPPTYPE_BOOL:
      return KCD_GET(Bool) ? "1" : "0";
    case FieldDescriptor::CPPTYPE_ENUM:
      return std::to_string(KCD_GET(EnumValue));
    case FieldDescriptor::CPPTYPE_INT32:
      return std::to_string(KCD_GET(Int32));
    case FieldDescriptor::CPPTYPE_INT64:
      return std::to_string(KCD_GET(Int64));
    case FieldDescriptor::CPPTYPE_UINT32:
      return std::to_string(KCD_GET(UInt32));
    case FieldDescriptor::CPPTYPE_UINT64:
      return std::to_string(KCD_GET(UInt64));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return std::to_string(std::bit_cast<uint32_t>(KCD_GET(Float)));
    default:
      return std::to_string(std::bit_cast<uint64_t>(KCD_GET(Double)));
  }
#undef KCD_GET
}

Digest HashOf(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  // Those that are set, by number.
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  Sha256 hash;
  for (const FieldDescriptor* field : fields) {
    std::vector<std::string> values;
    if (!field->is_repeated()) values.push_back(ValueOf(message, *field, -1));
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      values.push_back(ValueOf(message, *field, i));
    }
    if (field->is_map()) std::ranges::sort(values);
    const std::string number = std::to_string(field->number());
    for (const std::string& value : values) hash.AddField(number).AddField(value);
  }
  // A later version's request must not pass for one that lacks its new fields.
  if (std::string unknown;
      reflection.GetUnknownFields(message).SerializeToString(&unknown) && !unknown.empty()) {
    hash.AddField("unknown").AddField(unknown);
  }
  return hash.Finish();
}

}  // namespace

Digest RequestDigest(const v1::CompileKernelRequest& request) {
  return Sha256()
      .AddField("kcd request 1")
      .AddField(Bytes(HashOf(WithoutExamples(request))))
      .Finish();
}

}  // namespace kcd
