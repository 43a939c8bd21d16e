#include "client/cli/repro/sameness.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace kcd::cli {
namespace {

using Failure = v1::Repro::Failure;

// Each number becomes `#`, but for those in names that are in backquotes, and unless `all`, those
// that do not follow "line ".
std::string WithoutNumbers(std::string_view text, bool all) {
  std::string result;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    quoted ^= text[i] == '`';
    if (absl::ascii_isdigit(text[i]) && !quoted && (all || result.ends_with("line "))) {
      while (i + 1 < text.size() && absl::ascii_isxdigit(text[i + 1])) ++i;
      result += '#';
    } else {
      result += text[i];
    }
  }
  return result;
}

struct Error {
  std::string place;
  std::string text;
  // The line of source that the compiler shows.
  std::string shown;
};

// NVRTC writes "k.cu(3): error: text", ptxas "ptxas fatal   : text", and GCC "k.cc:3:1: error:
// text".
std::vector<Error> ErrorsIn(const std::string& message, bool own_source) {
  const std::vector<std::string> lines = absl::StrSplit(message, '\n');
  std::vector<Error> errors;
  // The first line is kcd's own.
  for (size_t i = 1; i < lines.size(); ++i) {
    const std::string& line = lines[i];
    if (line.starts_with(' ')) continue;
    size_t start = line.starts_with("error") ? 0 : std::string::npos;
    for (const char* word : {" error:", " error ", " fatal "})
      start = std::min(start, line.find(word));
    if (start == std::string::npos || line.find(':', start) == std::string::npos ||
        line.find("detected in the compilation") != std::string::npos ||
        line.find("warning") < start) {
      continue;
    }
    size_t shown = i + 1;
    // A long message goes on over lines. The source comes just before the caret.
    for (size_t j = i + 2; j < lines.size() && lines[j].starts_with(' '); ++j) {
      if (absl::StripAsciiWhitespace(lines[j]) != "^") continue;
      shown = j - 1;
      break;
    }
    errors.push_back(
        {line.substr(0, start), WithoutNumbers(line.substr(start), !own_source),
         shown < lines.size() ? std::string(absl::StripAsciiWhitespace(lines[shown])) : ""});
  }
  return errors;
}

// What was wrong, without the sizes or the cure.
std::string Gist(const std::string& message) {
  return WithoutNumbers(message.substr(0, std::min(message.find('\n'), message.find("; "))), true);
}

}  // namespace

bool FailsAlike(const Failure& before, const Failure& now, bool own_source) {
  if (before.kind() != now.kind()) return false;
  if (now.kind() == Failure::KIND_TIMED_OUT || now.kind() == Failure::KIND_OUT_OF_MEMORY)
    return true;
  const std::vector<Error> known = ErrorsIn(before.message(), own_source);
  const std::vector<Error> found = ErrorsIn(now.message(), own_source);
  if (now.kind() != Failure::KIND_COMPILER || known.empty() || found.empty()) {
    return Gist(before.message()) == Gist(now.message());
  }
  const auto texts = [](const std::vector<Error>& errors) {
    std::multiset<std::string> all;
    for (const Error& error : errors) all.insert(error.text);
    return all;
  };
  const bool same_place = !own_source || !known[0].place.ends_with("):") ||
                          known[0].place == found[0].place || known[0].shown == found[0].shown;
  return known[0].text == found[0].text && same_place &&
         std::ranges::includes(texts(known), texts(found));
}

}  // namespace kcd::cli
