#include "client/cli/support/assignments.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/text.h"
#include "client/cli/support/npy.h"

namespace kcd::cli {

absl::StatusOr<Assignments> ParseAssignments(std::string_view flag,
                                             const std::vector<std::string>& given,
                                             const std::vector<std::string>& names) {
  Assignments assignments;
  for (const std::string& text : given) {
    const size_t equals = text.find('=');
    const std::string name(absl::StripAsciiWhitespace(text.substr(0, equals)));
    if (std::ranges::count(names, name) == 0) {
      std::string cure = DidYouMean(name, names);
      if (cure.empty())
        cure = names.empty() ? "; it has none" : "; use " + absl::StrJoin(names, ", ");
      return InvalidArgument("{} {}: the kernel has no such operand{}", flag, Quoted(name), cure);
    }
    if (!assignments.emplace(name, text.substr(equals + 1)).second) {
      return InvalidArgument("{} names {} twice; keep one", flag, Quoted(name));
    }
  }
  return assignments;
}

absl::StatusOr<client::Number> ParseNumber(const std::string& name, const std::string& given) {
  std::string text = absl::AsciiStrToLower(absl::StripAsciiWhitespace(given));
  if (text == "true" || text == "false") return int64_t{text == "true"};
  if (text.starts_with('+')) text.erase(0, 1);
  const auto parses = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  if (int64_t integer = 0; parses(integer) && text != "-0") return integer;
  if (double real = 0; parses(real)) return real;
  return InvalidArgument("--scalar {}: {} is not a number; write it as 3, -0.5, 1e-6 or true", name,
                         Quoted(given));
}

absl::StatusOr<Array> ReadArray(const std::string& path, DType dtype) {
  const size_t memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, memory_bytes));
  absl::StatusOr<Array> array = ParseNpy(bytes, dtype);
  if (array.ok()) array = Convert(*std::move(array), dtype);
  KCD_RETURN_IF_ERROR(At(Printable(path), array.status()));
  return array;
}

}  // namespace kcd::cli
