#include "proto/support/request_file.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/support/artifact_file.h"
#include "proto/support/json_check.h"

namespace kcd {
namespace {

namespace pb = google::protobuf;

std::string Extension(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

// The text between the `n`th pair of double quotes.
std::string_view QuotedPart(std::string_view text, int n) {
  for (int i = 0; i <= 2 * n; ++i)
    text.remove_prefix(std::min(text.find('"'), text.size() - 1) + 1);
  return text.substr(0, text.find('"'));
}

// Keeps the text format parser's first complaint.
class FirstError : public pb::io::ErrorCollector {
 public:
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view message) override {
#else
  void AddError(int line, int column, const std::string& message) override {
#endif
    if (!status_.ok()) return;
    status_ = InvalidArgument("line {}, column {}: {}", line + 1, column + 1,
                              Explain({message.data(), message.size()}));
  }

  const absl::Status& status() const { return status_; }

 private:
  static std::string Explain(std::string_view message) {
    if (message.find("has no field named") != std::string_view::npos) {
      const std::string type_name(QuotedPart(message, 0));
      if (const auto* type =
              pb::DescriptorPool::generated_pool()->FindMessageTypeByName(type_name)) {
        return DescribeUnknownField(*type, QuotedPart(message, 1));
      }
    }
    if (message.starts_with("Interpreting non ascii")) return std::string(kNotAscii);
    constexpr size_t kLongest = 300;
    return Printable(message.substr(0, kLongest));
  }

  absl::Status status_;
};

absl::StatusOr<v1::CompileKernelRequest> ParseTextFormat(const std::string& text) {
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  v1::CompileKernelRequest request;
  const bool parsed = parser.ParseFromString(text, &request);
  KCD_RETURN_IF_ERROR(error.status());
  if (!parsed) return InvalidArgument("this is not a request in protobuf's text format");
  return request;
}

absl::StatusOr<v1::CompileKernelRequest> ParseJson(const std::string& text) {
  v1::CompileKernelRequest request;
  KCD_RETURN_IF_ERROR(CheckJson(text, *request.GetDescriptor()));
  if (const auto status = pb::util::JsonStringToMessage(text, &request); !status.ok()) {
    return InvalidArgument("{}", Printable(std::string(status.message())));
  }
  return request;
}

absl::StatusOr<v1::CompileKernelRequest> ParseAnyFormat(std::string_view bytes,
                                                        const std::filesystem::path& name) {
  if (Extension(name) == ".cu") {
    v1::CompileKernelRequest request;
    SourceText code = DecodeSource(bytes);
    request.mutable_source()->set_code(std::move(code.text));
    if (code.latin1) request.mutable_source()->mutable_tree()->set_latin1_code(true);
    // A name that the compiler could take for something else is only for messages anyway.
    std::string& plain = *request.mutable_source()->mutable_name() =
        Printable(name.filename().native());
    std::ranges::replace_if(plain, [](char c) { return c == '"' || c == '\\'; }, '_');
    if (plain.starts_with('-')) plain[0] = '_';
    return request;
  }
  KCD_ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  const size_t first = text.find_first_not_of(" \t\n");
  if (first == std::string::npos) {
    return InvalidArgument("the request is empty; it needs `tensors` and a kernel");
  }
  const bool is_json = text[first] == '{' || text[first] == '[' || Extension(name) == ".json";
  return is_json ? ParseJson(text) : ParseTextFormat(text);
}

}  // namespace

bool HasRequestExtension(const std::filesystem::path& path) {
  const std::string extension = Extension(path);
  return extension == ".json" || extension == ".textproto" || extension == ".txtpb";
}

absl::StatusOr<v1::CompileKernelRequest> ReadRequestFile(const std::filesystem::path& path,
                                                         const IncludeSearch& search) {
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxRequestFileBytes));
  auto request = ParseRequest(bytes, path, search);
  KCD_RETURN_IF_ERROR(At(Printable(path.native()), request.status()));
  return request;
}

absl::StatusOr<v1::CompileKernelRequest> ParseRequest(std::string_view bytes,
                                                      const std::filesystem::path& name,
                                                      const IncludeSearch& search) {
  if (bytes.size() > kMaxRequestFileBytes) {
    return InvalidArgument("the request has {} bytes, and the limit is 64 MiB", bytes.size());
  }
  if (LooksLikeArtifact(bytes)) {
    return InvalidArgument("this is a compiled artifact; give the request that it came from");
  }
  KCD_ASSIGN_OR_RETURN(v1::CompileKernelRequest request, ParseAnyFormat(bytes, name));
  if (request.has_source() && !name.empty()) {
    KCD_RETURN_IF_ERROR(GatherIncludes(name, search, *request.mutable_source()));
  }
  return request;
}

}  // namespace kcd
