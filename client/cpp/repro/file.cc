#include "client/cpp/repro/file.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <vector>

#include "absl/strings/escaping.h"
#include "base/sha256.h"
#include "base/text.h"
#include "client/cpp/common/message.h"

namespace kcd::client::repro {
namespace {

namespace pb = google::protobuf;

constexpr std::string_view kTitle = "# kcd repro, format ";
constexpr std::string_view kFormat = "1";
constexpr std::string_view kChecksum = "# checksum: ";
constexpr std::string_view kAttachment = "# attachment: ";
constexpr std::string_view kData = "#|";
constexpr std::string_view kEnd = "# end";
constexpr size_t kDataWidth = 96;

std::string_view Trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\n") + 1);
}

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return Trimmed(line);
}

std::string_view TakeFilledLine(std::string_view& text) {
  std::string_view line;
  while (line.empty() && !text.empty()) line = TakeLine(text);
  return line;
}

std::string ChecksumOf(std::string_view text) {
  Sha256 sum;
  for (std::string_view line; !(line = TakeFilledLine(text)).empty();) sum.Add(line).Add("\n");
  return Hex(sum.Finish());
}

class LinePrinter : public pb::TextFormat::FastFieldValuePrinter {
 public:
  void PrintString(const std::string& text, pb::TextFormat::BaseTextGenerator* out) const override {
    const bool several = text.find('\n') != text.npos;
    size_t start = 0;
    do {
      const size_t end = std::min(text.find('\n', start), text.size() - 1) + 1;
      if (several) out->PrintString("\n");
      // The text format reads Printable's escapes back as the bytes that they stand for.
      const std::string line = Printable(absl::Utf8SafeCEscape(text.substr(start, end - start)));
      out->PrintString(fmt::format("{}\"{}\"", several ? "  " : "", line));
      start = end;
    } while (start < text.size());
  }
};

struct Complaints : pb::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int, absl::string_view message) override {
#else
  void AddError(int line, int, const std::string& message) override {
#endif
    if (first.empty()) first = fmt::format("line {}: {}", line + 1, std::string(message, 0, 300));
  }

  std::string first;
};

absl::Status Damaged(std::string_view how) {
  return DataLoss("the repro is damaged ({}); get the file again", how);
}

absl::Status CheckWhole(std::string_view text) {
  const std::string_view title = TakeFilledLine(text);
  if (!title.starts_with(kTitle)) return Damaged("its first line is not a repro's");
  if (const std::string_view format = title.substr(kTitle.size()); format != kFormat) {
    return FailedPrecondition("the repro has format {}, and this kcd reads {}; upgrade kcd",
                              Quoted(format), kFormat);
  }
  if (!Trimmed(text).ends_with(kEnd))
    return Damaged("it is cut short: `# end` is not its last line");
  const std::string_view line = TakeFilledLine(text);
  if (!line.starts_with(kChecksum)) return Damaged("its second line is not a checksum");
  const std::string_view checksum = line.substr(kChecksum.size());
  if (checksum == "edited" || checksum == ChecksumOf(text)) return absl::OkStatus();
  return DataLoss(
      "the repro is damaged (its checksum does not match); get the file again, or if you changed "
      "it on purpose, make its second line `{}edited`",
      kChecksum);
}

absl::Status ReadAttachments(std::string_view text, Repro& repro) {
  for (std::string_view line = TakeFilledLine(text); !text.empty() || line != kEnd;) {
    if (!line.starts_with(kAttachment)) return Damaged(Quoted(line) + " is among its attachments");
    const std::string name(line.substr(kAttachment.size()));
    std::string digits;
    while ((line = TakeFilledLine(text)).starts_with(kData)) digits += line.substr(kData.size());
    std::string bytes;
    if (repro.Find(name) || !absl::Base64Unescape(digits, &bytes)) {
      return Damaged(fmt::format("the attachment {} is repeated, or is not base64", Quoted(name)));
    }
    repro.Attach(name, std::move(bytes));
  }
  return absl::OkStatus();
}

}  // namespace

Failure MakeFailure(Failure::Kind kind, std::string_view message) {
  Failure failure;
  failure.set_kind(kind);
  failure.set_message(PrintableLines(message));
  return failure;
}

Failure::Kind KindOfCompileError(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return Failure::KIND_REFUSED;
  if (absl::IsInternal(status)) return Failure::KIND_COMPILER;
  // These codes also stand for a daemon that is slow to answer, or whose queue is full.
  if (!Message(status).starts_with("the compile ")) return Failure::KIND_UNSPECIFIED;
  if (absl::IsDeadlineExceeded(status)) return Failure::KIND_TIMED_OUT;
  return absl::IsResourceExhausted(status) ? Failure::KIND_OUT_OF_MEMORY
                                           : Failure::KIND_UNSPECIFIED;
}

const std::string* Repro::Find(const std::string& name) const {
  const auto found = attachments.find(name);
  return found == attachments.end() ? nullptr : found->second.get();
}

void Repro::Attach(const std::string& name, std::string bytes) {
  attachments[name] = std::make_shared<const std::string>(std::move(bytes));
}

void Repro::LimitInputs(uint64_t bytes) {
  std::multimap<size_t, std::string> by_size;
  for (const auto& [name, content] : attachments) {
    if (name.starts_with(InputName(""))) by_size.emplace(content->size(), name);
  }
  uint64_t total = 0;
  for (const auto& [size, name] : by_size) {
    if (total += size; total > bytes) attachments.erase(name);
  }
}

std::string ReadableText(const pb::Message& message) {
  pb::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetDefaultFieldValuePrinter(new LinePrinter);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

std::string Encode(const Repro& repro) {
  const std::string head = fmt::format("{}{}\n{}", kTitle, kFormat, kChecksum);
  const size_t body = head.size() + Hex({}).size();
  std::string text = head + Hex({}) + "\n# Repeat it with `kcdctl replay FILE`.\n\n";
  text += ReadableText(repro.record) + "\n";
  for (const auto& [name, bytes] : repro.attachments) {
    text += fmt::format("{}{}\n", kAttachment, name);
    const std::string digits = absl::Base64Escape(*bytes);
    for (size_t at = 0; at < digits.size(); at += kDataWidth) {
      text.append(kData).append(digits, at, kDataWidth) += '\n';
    }
  }
  text.append(kEnd) += '\n';
  return text.replace(head.size(), body - head.size(),
                      ChecksumOf(std::string_view(text).substr(body)));
}

bool LooksLikeRepro(std::string_view bytes) {
  std::string ascii(bytes.substr(0, 1024));
  std::erase_if(ascii, [](unsigned char c) { return c == 0 || c == '\r' || c >= 0x80; });
  return Trimmed(ascii).starts_with("# kcd repro");
}

absl::StatusOr<Repro> Decode(std::string_view bytes) {
  // Most are large and plain, and decoding would take most of a check's time.
  const bool plain =
      std::ranges::all_of(bytes, [](unsigned char c) { return c > 0 && c < 0x80 && c != '\r'; });
  const absl::StatusOr<std::string> decoded = plain ? std::string() : DecodeText(bytes);
  if (!decoded.ok()) return Damaged(Message(decoded.status()));
  const std::string_view text = plain ? bytes : *decoded;
  KCD_RETURN_IF_ERROR(CheckWhole(text));

  std::string_view tail = text;
  for (std::string_view rest = tail; !rest.empty(); tail = rest) {
    if (const auto line = TakeLine(rest); line.starts_with(kAttachment) || line == kEnd) break;
  }
  Repro repro;
  Complaints complaints;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&complaints);
  if (!parser.ParseFromString(std::string(text, 0, text.size() - tail.size()), &repro.record)) {
    return FailedPrecondition("{} If the repro was not edited, a newer kcd wrote it; upgrade kcd",
                              Printable(complaints.first));
  }
  KCD_RETURN_IF_ERROR(ReadAttachments(Trimmed(tail), repro));
  return repro;
}

}  // namespace kcd::client::repro
