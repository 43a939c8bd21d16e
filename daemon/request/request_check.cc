#include "daemon/request/request_check.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/unknown_field_set.h>

#include <optional>
#include <string>
#include <vector>

#include "base/version.h"

namespace kcd {
namespace {

using google::protobuf::FieldDescriptor;

struct Unknown {
  // From the message in which the search began. Each step starts with a dot.
  std::string path;
  std::string what;
};

std::optional<Unknown> FindUnknown(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Unknown{"", fmt::format("field number {} of {}", unknown.field(0).number(),
                                   message.GetDescriptor()->name())};
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (!field->message_type() && !field->enum_type()) continue;
    const bool list = field->is_repeated();
    for (int i = 0; i < (list ? reflection.FieldSize(message, field) : 1); ++i) {
      std::optional<Unknown> found;
      if (field->message_type()) {
        found = FindUnknown(list ? reflection.GetRepeatedMessage(message, field, i)
                                 : reflection.GetMessage(message, field));
      } else if (const int value = list ? reflection.GetRepeatedEnumValue(message, field, i)
                                        : reflection.GetEnumValue(message, field);
                 !field->enum_type()->FindValueByNumber(value)) {
        found = Unknown{"", fmt::format("value {} of {}", value, field->enum_type()->name())};
      }
      if (!found) continue;
      found->path = list ? fmt::format(".{}[{}]{}", field->name(), i, found->path)
                         : fmt::format(".{}{}", field->name(), found->path);
      return found;
    }
  }
  return std::nullopt;
}

// A field of two bytes can take hundreds once it is parsed.
constexpr int kMostFields = 100'000;

// Counts at every depth, and stops soon after kMostFields. A packed list counts for its bytes.
// Damage is left for the parser to find.
void CountFields(std::string_view bytes, const google::protobuf::Descriptor& type, int& count) {
  enum WireType { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  while (const uint32_t tag = count++ <= kMostFields ? input.ReadTag() : 0) {
    const uint32_t kind = tag % 8;
    uint64_t number = 0;
    if ((kind == kVarint || kind == kDelimited) && !input.ReadVarint64(&number)) return;
    if (kind == kFixed64 || kind == kFixed32) input.Skip(kind == kFixed64 ? 8 : 4);
    if (kind != kDelimited) continue;
    const std::string_view body = bytes.substr(input.CurrentPosition(), number);
    input.Skip(static_cast<int>(body.size()));
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag / 8));
    if (field && field->message_type()) CountFields(body, *field->message_type(), count);
    if (field && field->is_packable()) count += static_cast<int>(body.size());
  }
}

}  // namespace

absl::Status CheckRequestSize(size_t bytes) {
  if (bytes <= kMaxRequestBytes) return absl::OkStatus();
  return InvalidArgument("the request has {} bytes, past the limit of {} MiB; make it smaller",
                         bytes, kMaxRequestBytes >> 20);
}

absl::StatusOr<v1::CompileKernelRequest> DecodeRequest(std::string_view bytes) {
  KCD_RETURN_IF_ERROR(CheckRequestSize(bytes.size()));
  int fields = 0;
  CountFields(bytes, *v1::CompileKernelRequest::descriptor(), fields);
  if (fields > kMostFields) {
    return InvalidArgument("the request has over {} fields and list items; make it smaller",
                           kMostFields);
  }
  v1::CompileKernelRequest request;
  if (!request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return InvalidArgument(
        "the request is not a CompileKernelRequest in protobuf's binary format, or one of its "
        "strings is not UTF-8");
  }
  KCD_RETURN_IF_ERROR(CheckAllKnown(request));
  return request;
}

absl::Status CheckAllKnown(const google::protobuf::Message& message) {
  const std::optional<Unknown> unknown = FindUnknown(message);
  if (!unknown) return absl::OkStatus();
  return InvalidArgument("{}: {} is unknown to kcd {}; upgrade the daemon, or leave it unset",
                         unknown->path.empty() ? "request" : unknown->path.substr(1), unknown->what,
                         kVersion);
}

absl::Status CheckPlanVersion(uint32_t needed, const v1::CallOptions& options) {
  if (options.plan_version() == 0 || options.plan_version() >= needed) return absl::OkStatus();
  return FailedPrecondition(
      "this kernel needs launch plan version {}, but the client runs up to {}; upgrade the client",
      needed, options.plan_version());
}

}  // namespace kcd
