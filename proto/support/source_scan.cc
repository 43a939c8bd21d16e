#include "proto/support/source_scan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace kcd {
namespace {

bool IsWordByte(char c) { return absl::ascii_isalnum(c) || c == '_' || c == '$'; }

// Reads text whose spliced lines are already joined.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  SourceScan Run() && {
    while (!rest_.empty()) {
      if (TakeToken() == "#") ReadDirective();
      if (rest_.starts_with('\n')) Take(1);
    }
    return std::move(scan_);
  }

 private:
  void ReadDirective() {
    const std::string_view directive = TakeToken();
    if (directive == "include" || directive == "include_next") {
      if (!TakeInclude(directive)) scan_.computed_includes.push_back(TakeLine());
    } else if (directive == "define") {
      ReadDefinition();
    } else if (directive == "if" || directive == "elif") {
      scan_.conditions.push_back(TakeLine(/*is_condition=*/true));
    }
  }

  void ReadDefinition() {
    MacroDefinition& macro = scan_.macros.emplace_back();
    macro.name = TakeToken();
    std::set<std::string_view> parameters = {"__VA_ARGS__", "__VA_OPT__"};
    if (rest_.starts_with('(')) {
      for (std::string_view token; token = TakeToken(), !token.empty() && token != ")";) {
        if (IsWordByte(token[0])) parameters.insert(token);
      }
    }
    macro.tokens = TakeLine();
    std::erase_if(macro.tokens,
                  [&](const std::string& token) { return parameters.contains(token); });
  }

  // A `__has_include` in a macro searches from wherever the macro is used, so only one in a
  // condition can go into the list of includes.
  Tokens TakeLine(bool is_condition = false) {
    Tokens tokens;
    for (std::string_view token; !(token = TakeToken()).empty();) {
      const std::string_view after = rest_;
      if (is_condition && token == "defined") {
        if (TakeToken() == "(" && !TakeToken().empty()) TakeToken();
      } else if (!(is_condition && IsHasInclude(token) && TakeToken() == "(" &&
                   TakeInclude(token))) {
        rest_ = after;
        tokens.emplace_back(token);
      }
    }
    return tokens;
  }

  // False if no "name" or <name> follows.
  bool TakeInclude(std::string_view keyword) {
    SkipSpace();
    const bool angled = rest_.starts_with('<');
    if (!angled && !rest_.starts_with('"')) return false;
    const size_t close = rest_.find_first_of(angled ? ">\n" : "\"\n", 1);
    if (close == rest_.npos || rest_[close] == '\n') return false;
    scan_.includes.push_back({.name = std::string(Take(close + 1).substr(1, close - 1)),
                              .angled = angled,
                              .next = keyword.ends_with("_next")});
    return true;
  }

  std::string_view Take(size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void SkipThrough(std::string_view end, size_t from) {
    Take(std::min(rest_.find(end, from), rest_.size()) + end.size());
  }

  // Stops at the end of the line.
  void SkipSpace() {
    while (!rest_.empty() && rest_[0] != '\n') {
      if (absl::ascii_isspace(rest_[0]) || rest_[0] == '\0') {
        Take(1);
      } else if (rest_.starts_with("/*")) {
        SkipThrough("*/", 2);
      } else if (rest_.starts_with("//")) {
        Take(rest_.find('\n'));
      } else {
        return;
      }
    }
  }

  // Empty at the end of the line, which it does not pass.
  std::string_view TakeToken() {
    SkipSpace();
    if (rest_.empty() || rest_[0] == '\n') return {};
    const char first = rest_[0];
    if (first == '"' || first == '\'') return TakeLiteral();
    if (!IsWordByte(first)) return TakePunctuation();
    size_t end = 1;
    // In a number, an apostrophe parts digits.
    while (end < rest_.size() &&
           (IsWordByte(rest_[end]) || (rest_[end] == '\'' && absl::ascii_isdigit(first)))) {
      ++end;
    }
    const std::string_view word = Take(end);
    if (word == "R" || word == "LR" || word == "uR" || word == "UR" || word == "u8R") {
      SkipRawString();
    }
    return word;
  }

  std::string_view TakeLiteral() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != '\n') {
      if (rest_[end] == rest_[0]) return Take(end + 1);
      end += rest_[end] == '\\' ? 2 : 1;
    }
    return Take(end);
  }

  std::string_view TakePunctuation() {
    constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
        {"%:%:", "##"}, {"%:", "#"}, {"##", "##"}, {"...", "..."}, {"..", ".."}};
    for (const auto& [spelling, token] : kSpellings) {
      if (!rest_.starts_with(spelling)) continue;
      Take(spelling.size());
      return token;
    }
    return Take(1);
  }

  void SkipRawString() {
    constexpr size_t kLongestOpening = 18;
    const size_t open = rest_.substr(0, kLongestOpening).find('(');
    if (!rest_.starts_with('"') || open == rest_.npos) return;
    SkipThrough(")" + std::string(rest_.substr(1, open - 1)) + '"', open);
  }

  std::string_view rest_;
  SourceScan scan_;
};

}  // namespace

SourceScan ScanSource(std::string_view text) {
  const std::string joined =
      absl::StrReplaceAll({text.data(), text.size()}, {{"\\\n", ""}, {"\\\r\n", ""}});
  return Scanner(joined).Run();
}

SourceScan ScanOptions(const google::protobuf::RepeatedPtrField<std::string>& options) {
  std::string text;
  for (const std::string& option : options) {
    for (const std::string_view flag : {"-D", "--define-macro="}) {
      if (!option.starts_with(flag)) continue;
      // A macro that is given no value is 1.
      text += "#define " + option.substr(flag.size()) +
              (option.find('=', flag.size()) == option.npos ? " 1\n" : "\n");
    }
  }
  return ScanSource(text);
}

bool IsHasInclude(std::string_view token) {
  return token == "__has_include" || token == "__has_include_next";
}

}  // namespace kcd
