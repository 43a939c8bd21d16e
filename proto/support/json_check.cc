#include "proto/support/json_check.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace kcd {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using nlohmann::json;

constexpr std::string_view kSpace = " \t\n";

// Tells its owner how far the parser has read, which nlohmann's events do not say.
struct TrackedIterator {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;

  reference operator*() const { return *at; }
  TrackedIterator& operator++() {
    ++at;
    ++*consumed;
    return *this;
  }
  bool operator==(const TrackedIterator& other) const { return at == other.at; }

  std::string_view::const_iterator at;
  size_t* consumed;
};

bool StartsWithAny(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return text.starts_with(start); });
}

// The usual slips of someone who types JSON, or pastes it from Python.
// `before` ends with the last good token or separator, and `rest` starts with the bad token.
std::optional<std::string> NameSlip(std::string_view before, std::string_view rest) {
  if (rest.empty()) return "the text ends too soon; a closing bracket is missing, or it was cut";
  if (before.ends_with(',') && StartsWithAny(rest, {"]", "}"})) {
    return fmt::format("JSON allows no comma before `{}`; remove it", rest[0]);
  }
  if (!absl::ascii_isascii(rest[0])) return std::string(kNotAscii);
  if (rest.starts_with('\'')) return "JSON takes double quotes (\"), not single ones";
  if (StartsWithAny(rest, {"//", "/*", "#"})) {
    return "JSON has no comments; remove this one, or write the request as a .textproto file";
  }
  if (StartsWithAny(rest, {"True", "False", "None"})) {
    return "JSON spells these true, false and null";
  }
  if (StartsWithAny(rest, {"NaN", "nan", "Infinity", "-Infinity", "inf", "-inf"})) {
    return R"(JSON has no such number; write "NaN", "Infinity" or "-Infinity", with the quotes)";
  }
  if (rest.starts_with('(')) return "JSON writes a list in square brackets";
  return std::nullopt;
}

template <class T>
std::optional<T> ParseWhole(std::string_view text) {
  T value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && stop == text.data() + text.size() ? std::optional(value)
                                                                   : std::nullopt;
}

// Protobuf also takes a whole number that is written as 64.0 or 1e3, where that is exact.
template <class T>
bool Fits(std::string_view text, bool in_quotes) {
  if (ParseWhole<T>(text)) return true;
  const std::optional<double> value = in_quotes ? std::nullopt : ParseWhole<double>(text);
  return value && std::trunc(*value) == *value && std::abs(*value) <= 0x1p53 &&
         *value >= static_cast<double>(std::numeric_limits<T>::min()) &&
         *value <= static_cast<double>(std::numeric_limits<T>::max());
}

// What one element of `field` must be.
std::string Expected(const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return "an object in braces";
    case FieldDescriptor::CPPTYPE_STRING:
    case FieldDescriptor::CPPTYPE_ENUM:
      return "a string in double quotes";
    case FieldDescriptor::CPPTYPE_BOOL:
      return "true or false";
    case FieldDescriptor::CPPTYPE_DOUBLE:
    case FieldDescriptor::CPPTYPE_FLOAT:
      return "a number";
    case FieldDescriptor::CPPTYPE_UINT32:
      return "a whole number from 0 to 2^32 - 1";
    case FieldDescriptor::CPPTYPE_INT32:
      return "a whole number that fits in 32 bits";
    default:
      return "a whole number that fits in 64 bits";
  }
}

enum class Kind { kNull, kBool, kNumber, kString, kObject, kList };

bool Accepts(const FieldDescriptor& field, Kind kind, std::string_view text) {
  const bool in_quotes = kind == Kind::kString;
  const bool numeric = kind == Kind::kNumber || in_quotes;
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return kind == Kind::kObject;
    case FieldDescriptor::CPPTYPE_STRING:
      return in_quotes;
    case FieldDescriptor::CPPTYPE_ENUM:
      return numeric;
    case FieldDescriptor::CPPTYPE_BOOL:
      return kind == Kind::kBool || (in_quotes && (text == "true" || text == "false"));
    case FieldDescriptor::CPPTYPE_DOUBLE:
    case FieldDescriptor::CPPTYPE_FLOAT:
      return numeric && (std::isfinite(ParseWhole<double>(text).value_or(NAN)) || text == "NaN" ||
                         text == "Infinity" || text == "-Infinity");
    case FieldDescriptor::CPPTYPE_INT32:
      return numeric && Fits<int32_t>(text, in_quotes);
    case FieldDescriptor::CPPTYPE_UINT32:
      return numeric && Fits<uint32_t>(text, in_quotes);
    case FieldDescriptor::CPPTYPE_INT64:
      return numeric && Fits<int64_t>(text, in_quotes);
    case FieldDescriptor::CPPTYPE_UINT64:
      return numeric && Fits<uint64_t>(text, in_quotes);
  }
  return false;
}

const FieldDescriptor* FindField(const Descriptor& type, std::string_view name) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (std::string(field->name()) == name || std::string(field->json_name()) == name) return field;
  }
  return nullptr;
}

// Follows the parser's events through the message type, so it nests no deeper than that does.
class Checker : public nlohmann::json_sax<json> {
 public:
  Checker(std::string_view text, const Descriptor& root) : text_(text), root_(root) {}

  absl::Status Run() {
    json::sax_parse(TrackedIterator{text_.begin(), &consumed_},
                    TrackedIterator{text_.end(), &consumed_}, this);
    return status_;
  }

  bool null() override { return Value(Kind::kNull, "null"); }
  bool boolean(bool value) override { return Value(Kind::kBool, value ? "true" : "false"); }
  bool number_integer(int64_t n) override { return Value(Kind::kNumber, std::to_string(n)); }
  bool number_unsigned(uint64_t n) override { return Value(Kind::kNumber, std::to_string(n)); }
  bool number_float(double, const std::string& text) override { return Value(Kind::kNumber, text); }
  bool string(std::string& text) override { return Value(Kind::kString, text); }
  bool binary(binary_t&) override { return false; }

  bool start_object(size_t) override {
    if (!Value(Kind::kObject, "{")) return false;
    open_.push_back({.type = open_.empty() ? &root_ : open_.back().field->message_type()});
    return true;
  }

  bool key(std::string& name) override {
    Object& object = open_.back();
    object.field = nullptr;
    const FieldDescriptor* field = FindField(*object.type, name);
    if (!field) return Fail(DescribeUnknownField(*object.type, name));
    if (std::ranges::count(object.seen, field) > 0) {
      return Fail(fmt::format("{} is given twice; keep one", Quoted(name)));
    }
    object.seen.push_back(field);
    object.field = field;
    return Next();
  }

  bool end_object() override {
    open_.pop_back();
    return Next();
  }

  bool start_array(size_t) override {
    if (!Value(Kind::kList, "[")) return false;
    open_.back().elements = 0;
    return true;
  }

  bool end_array() override {
    open_.back().elements.reset();
    return Next();
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    const size_t start = TokenStart();
    const std::string_view rest = text_.substr(start);
    std::string_view before = text_.substr(0, start);
    before = before.substr(0, before.find_last_not_of(kSpace) + 1);
    const bool finished = open_.empty() && token_end_ > 0;
    open_.clear();
    if (auto slip = NameSlip(before, rest)) return Fail(*slip);
    if (finished) return Fail("more text follows the request; a file holds one request");

    std::string_view reason = error.what();
    const auto says = [&](std::string_view part) { return reason.find(part) != reason.npos; };
    if (says("U+000A") || says("missing closing quote")) {
      return Fail("this string does not end on its line; close it, and write a line break as \\n");
    }
    if (says("number overflow")) return Fail("this number is too large");
    if (!StartsWithAny(rest, {"]", "}"}) && !says("invalid") && !before.ends_with(',') &&
        (says("expected ']'") || says("expected '}'"))) {
      return Fail("a comma or a closing bracket is missing before this");
    }
    if (says("invalid literal")) {
      return Fail(fmt::format("{} is not JSON; names and strings go in double quotes",
                              Quoted(rest.substr(0, rest.find_first_of(" \t\n:,]}", 1)))));
    }
    if (says(" - ")) reason.remove_prefix(reason.find(" - ") + 3);
    return Fail("malformed JSON: " + Printable(reason.substr(0, reason.find("; last read"))));
  }

 private:
  struct Object {
    const Descriptor* type;
    std::vector<const FieldDescriptor*> seen;
    // Those of `seen` that belong to a oneof and are not null.
    std::vector<const FieldDescriptor*> chosen;
    const FieldDescriptor* field = nullptr;
    // How many elements have begun, while inside `field`'s list.
    std::optional<int> elements;
  };

  bool Value(Kind kind, std::string_view text) {
    if (open_.empty()) {
      return kind == Kind::kObject ? Next() : Fail("a request is one JSON object, in braces");
    }
    Object& object = open_.back();
    const FieldDescriptor& field = *object.field;
    if (object.elements) {
      ++*object.elements;
    } else if (kind == Kind::kNull) {
      return Next();
    } else if (field.is_repeated()) {
      return kind == Kind::kList ? Next() : Mismatch("a list in square brackets", kind, text);
    }
    if (!Accepts(field, kind, text)) return Mismatch(Expected(field), kind, text);
    if (field.containing_oneof()) {
      for (const FieldDescriptor* other : object.chosen) {
        if (other->containing_oneof() != field.containing_oneof()) continue;
        return Fail(fmt::format("`{}` is given too; keep one", std::string(other->name())));
      }
      object.chosen.push_back(&field);
    }
    return Next();
  }

  bool Mismatch(std::string_view expected, Kind kind, std::string_view text) {
    const std::string found = kind == Kind::kObject   ? "an object"
                              : kind == Kind::kList   ? "a list"
                              : kind == Kind::kString ? "the string " + Quoted(text)
                                                      : Quoted(text);
    return Fail(fmt::format("expected {}, but found {}", expected, found));
  }

  bool Next() {
    token_end_ = consumed_;
    return true;
  }

  // Where the token after the last good one starts.
  size_t TokenStart() const {
    size_t at = token_end_;
    // The parser finds a number's end by reading one character past it.
    const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
    if (at >= 2 && is_digit(text_[at - 2]) && !std::strchr("\"]}", text_[at - 1])) --at;
    at = std::min(text_.find_first_not_of(kSpace, at), text_.size());
    if (at < text_.size() && (text_[at] == ',' || text_[at] == ':')) ++at;
    return std::min(text_.find_first_not_of(kSpace, at), text_.size());
  }

  bool Fail(std::string_view problem) {
    const std::string_view before = text_.substr(0, TokenStart());
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    std::string path;
    for (const Object& object : open_) {
      if (!object.field) continue;
      path += (path.empty() ? "" : ".") + std::string(object.field->name());
      if (object.elements) path += fmt::format("[{}]", *object.elements - 1);
    }
    status_ = InvalidArgument(
        "line {}, column {}: {}{}{}", std::ranges::count(before, '\n') + 1,
        std::ranges::count_if(line, [](char byte) { return (byte & 0xc0) != 0x80; }) + 1, path,
        path.empty() ? "" : ": ", problem);
    return false;
  }

  const std::string_view text_;
  const Descriptor& root_;
  size_t consumed_ = 0;
  size_t token_end_ = 0;
  std::vector<Object> open_;
  absl::Status status_;
};

}  // namespace

absl::Status CheckJson(std::string_view text, const Descriptor& type) {
  return Checker(text, type).Run();
}

std::string DescribeUnknownField(const Descriptor& type, std::string_view name) {
  std::vector<std::string> names;
  std::string cure;
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    names.emplace_back(field.name());
    if (cure.empty() && field.message_type() && FindField(*field.message_type(), name)) {
      cure = fmt::format("; it belongs inside `{}`", names.back());
    }
  }
  if (cure.empty()) cure = DidYouMean(name, names);
  if (cure.empty()) cure = "; the fields here are " + absl::StrJoin(names, ", ");
  return fmt::format("unknown field {}{}", Quoted(name), cure);
}

}  // namespace kcd
