#include "client/cli/support/output.h"

#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "client/cpp/common/message.h"

namespace kcd::cli {
namespace {

using Field = google::protobuf::FieldDescriptor;
using Json = nlohmann::ordered_json;

Json ToJson(const google::protobuf::Message& message);

// `index` is -1 unless the field is repeated.
Json ToJson(const google::protobuf::Message& message, const Field* field, int index) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
#define KCD_GET(Type)                               \
  (index < 0 ? reflection.Get##Type(message, field) \
             : reflection.GetRepeated##Type(message, field, index))
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return KCD_GET(Int32);
    case Field::CPPTYPE_INT64:
      return KCD_GET(Int64);
    case Field::CPPTYPE_UINT32:
      return KCD_GET(UInt32);
    case Field::CPPTYPE_UINT64:
      return KCD_GET(UInt64);
    case Field::CPPTYPE_FLOAT:
    case Field::CPPTYPE_DOUBLE: {
      const double real =
          field->cpp_type() == Field::CPPTYPE_FLOAT ? KCD_GET(Float) : KCD_GET(Double);
      if (std::isfinite(real)) return real;
      return std::isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity";
    }
    case Field::CPPTYPE_BOOL:
      return KCD_GET(Bool);
    case Field::CPPTYPE_ENUM:
      return std::string(KCD_GET(Enum)->name());
    case Field::CPPTYPE_STRING:
      return KCD_GET(String);
    default:
      return ToJson(KCD_GET(Message));
  }
#undef KCD_GET
}

Json ToJson(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const Field* field = message.GetDescriptor()->field(i);
    const std::string name(field->name());
    if (field->type() == Field::TYPE_BYTES) continue;
    if (field->is_repeated()) {
      Json& list = object[name] = Json::array();
      for (int n = 0; n < reflection.FieldSize(message, field); ++n) {
        list.push_back(ToJson(message, field, n));
      }
    } else if (!field->has_presence() || reflection.HasField(message, field)) {
      object[name] = ToJson(message, field, -1);
    }
  }
  return object;
}

}  // namespace

void Complain(const absl::Status& status) {
  const std::string text = client::PrintableLines(Message(status));
  std::fflush(stdout);
  if (!text.empty()) std::fputs(("kcdctl: " + text + "\n").c_str(), stderr);
}

void Warn(std::string_view place, std::string_view warning) {
  Complain(absl::UnknownError(fmt::format("{}: warning: {}", Printable(place), warning)));
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto size = static_cast<double>(bytes) / 1000;
  const char* prefix = "kMGTPE";
  while (size >= 999.5) {
    size /= 1000;
    ++prefix;
  }
  return fmt::format("{:.3g} {}B", size, *prefix);
}

std::string FormatSeconds(double seconds) {
  if (seconds < 100) return fmt::format("{:.1f} s", seconds);
  if (seconds < 100 * 60) return fmt::format("{:.0f} min", seconds / 60);
  if (seconds < 48 * 3600) return fmt::format("{:.0f} h", seconds / 3600);
  return fmt::format("{:.0f} d", seconds / (24 * 3600));
}

std::string JsonLine(JsonStrings strings, const google::protobuf::Message* message) {
  Json object = Json::object();
  for (const auto& [name, text] : strings) object[std::string(name)] = text;
  if (message) object.update(ToJson(*message));
  return object.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace kcd::cli
