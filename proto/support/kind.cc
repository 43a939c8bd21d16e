#include "proto/support/kind.h"

#include <array>
#include <limits>
#include <utility>

#include "base/text.h"

namespace kcd {
namespace {

namespace pb = google::protobuf;
using pb::FieldDescriptor;
using Request = v1::CompileKernelRequest;

// Null if the request names no kernel.
const FieldDescriptor* KindField(const Request& request) {
  return Request::descriptor()->FindFieldByNumber(request.kernel_case());
}

// The request names a kernel.
const pb::Message& KindMessage(const Request& request) {
  return Request::GetReflection()->GetMessage(request, KindField(request));
}
pb::Message& KindMessage(Request& request) {
  return *Request::GetReflection()->MutableMessage(&request, KindField(request));
}

// Null if the kind has no such field.
const FieldDescriptor* FindField(const Request& request, const std::string& name,
                                 FieldDescriptor::Type type, bool repeated) {
  const FieldDescriptor* kind = KindField(request);
  const FieldDescriptor* field = kind ? kind->message_type()->FindFieldByName(name) : nullptr;
  return field && field->type() == type && field->is_repeated() == repeated ? field : nullptr;
}

const FieldDescriptor* OutputsField(const Request& request) {
  return FindField(request, "outputs", FieldDescriptor::TYPE_STRING, /*repeated=*/true);
}

bool HoldsCode(const FieldDescriptor& field) {
  return field.type() == FieldDescriptor::TYPE_STRING && !field.is_repeated() &&
         (field.name() == "code" || field.name() == "text" || field.name().ends_with("_mod"));
}

using CodeField = std::pair<pb::Message*, const FieldDescriptor*>;

void AddCodeFields(pb::Message& message, std::vector<CodeField>& found) {
  const pb::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (HoldsCode(*field)) found.emplace_back(&message, field);
    if (!field->message_type()) continue;
    if (field->is_repeated()) {
      for (int element = 0; element < reflection.FieldSize(message, field); ++element) {
        AddCodeFields(*reflection.MutableRepeatedMessage(&message, field, element), found);
      }
    } else if (reflection.HasField(message, field)) {
      AddCodeFields(*reflection.MutableMessage(&message, field), found);
    }
  }
}

std::vector<CodeField> CodeFields(Request& request) {
  std::vector<CodeField> found;
  if (KindField(request)) AddCodeFields(KindMessage(request), found);
  return found;
}

}  // namespace

std::string KindName(const Request& request) {
  const FieldDescriptor* kind = KindField(request);
  return kind ? std::string(kind->name()) : "kernel";
}

bool HasOption(const Request& request, const std::string& name) {
  const auto* field = FindField(request, name, FieldDescriptor::TYPE_BOOL, /*repeated=*/false);
  if (!field) return false;
  const pb::Message& kind = KindMessage(request);
  return kind.GetReflection()->GetBool(kind, field);
}

std::vector<std::string> CodeOf(const Request& request) {
  Request copy = request;
  std::vector<std::string> code;
  for (const auto& [owner, field] : CodeFields(copy)) {
    code.push_back(owner->GetReflection()->GetString(*owner, field));
  }
  return code;
}

void SetCode(std::span<const std::string> code, Request& request) {
  auto text = code.begin();
  for (const auto& [owner, field] : CodeFields(request)) {
    owner->GetReflection()->SetString(owner, field, *text++);
  }
}

std::vector<std::string> OutputNames(const Request& request) {
  const FieldDescriptor* field = OutputsField(request);
  if (!field) return {};
  const pb::Message& kind = KindMessage(request);
  std::vector<std::string> names(kind.GetReflection()->FieldSize(kind, field));
  for (int i = 0; i < std::ssize(names); ++i) {
    names[i] = kind.GetReflection()->GetRepeatedString(kind, field, i);
  }
  return names;
}

void SetOutputNames(std::span<const std::string> names, Request& request) {
  const FieldDescriptor* field = OutputsField(request);
  if (!field) return;
  pb::Message& kind = KindMessage(request);
  kind.GetReflection()->ClearField(&kind, field);
  for (const std::string& name : names) kind.GetReflection()->AddString(&kind, field, name);
}

std::string DescribeKind(const Request& request) {
  std::string text = "the " + KindName(request);
  switch (request.kernel_case()) {
    case Request::KERNEL_NOT_SET:
      return "a kernel";
    case Request::kAttention: {
      const v1::Attention& own = request.attention();
      text = own.backward() ? "attention's backward pass" : "attention";
      if (!own.score_mod().empty()) text += " with the scores " + Quoted(own.score_mod());
      if (!own.mask_mod().empty()) text += " under the mask " + Quoted(own.mask_mod());
      return text;
    }
    case Request::kBuildBlockMask:
      text = "the block mask";
      break;
    case Request::kProgram:
    case Request::kReduction:
    case Request::kSource:
      break;
    default:
      text += " kernel";
  }
  const std::vector<std::string> code = CodeOf(request);
  return code.empty() ? text : text + " " + Quoted(code[0]);
}

std::map<std::string, double> ImpliedScalars(const Request& request) {
  constexpr std::array kNames = {"batch", "heads", "query_length", "key_length"};
  const auto& shape = request.build_block_mask().shape();
  std::map<std::string, double> scalars;
  for (int dim = 0; dim < shape.size() && dim < std::ssize(kNames); ++dim) {
    scalars.emplace(kNames[dim], static_cast<double>(shape[dim]));
  }
  const v1::Sequences& sequences = request.attention().sequences();
  for (const std::string& name : {sequences.max_queries(), sequences.max_keys()}) {
    if (!name.empty() && std::ranges::count(request.scalars(), name, &v1::Scalar::name) == 0) {
      scalars.emplace(name, std::numeric_limits<int32_t>::max());
    }
  }
  return scalars;
}

const KindTraits& TraitsOf(const Request& request) {
  static const auto* const rows = new std::map<Request::KernelCase, KindTraits>{
      {Request::KERNEL_NOT_SET, {}},
      {Request::kAttention,
       {.has_reference = true, .exact_last_size = {"query", "value"}, .rounds_like = "query"}},
      {Request::kProgram, {.runs_on_host = true, .has_reference = true}},
      {Request::kPointwise, {.runs_on_host = true, .has_reference = true}},
      {Request::kReduction, {.runs_on_host = true, .has_reference = true}}};
  const auto row = rows->find(request.kernel_case());
  return row == rows->end() ? rows->at(Request::KERNEL_NOT_SET) : row->second;
}

}  // namespace kcd
