#include "kernels/expr/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/text.h"

namespace kcd::expr {
namespace {

constexpr std::string_view kByteOrderMark = "\ufeff";
// Code that is copied from a web page often has these in place of spaces.
constexpr std::string_view kNoBreakSpace = "\u00a0";

// Longer symbols come first, since the lexer takes the first that matches.
constexpr auto kSymbols = std::to_array<std::string_view>(
    {"**=", "//=", "<<=", ">>=", "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "+=",
     "-=",  "*=",  "/=",  "%=",  "&=", "|=", "^=", "+",  "-",  "*",  "/",  "%",  "&",
     "|",   "^",   "~",   "<",   ">",  "=",  "(",  ")",  "[",  "]",  ","});
constexpr auto kKeywords = std::to_array<std::string_view>(
    {"and", "or", "not", "if", "else", "True", "False", "None", "return", "def"});

struct Mistake {
  std::string_view text;
  std::string_view cure;
};
constexpr auto kMistakes = std::to_array<Mistake>({
    {"&&", "write `and` or `&`"},
    {"||", "write `or` or `|`"},
    {"!", "write `not` or `~`"},
    {"?", "write `a if c else b`"},
    {".", "there are no modules or methods, so write `exp(x)` for `torch.exp(x)` or `x.exp()`"},
    {":", "there are no slices or blocks, so give one integer for each dimension"},
});

bool IsWord(char c) { return absl::ascii_isalnum(c) || c == '_'; }

size_t LineEndBytes(std::string_view text) {
  if (text.starts_with("\r\n")) return 2;
  return text.starts_with('\n') || text.starts_with('\r') ? 1 : 0;
}

int BaseOf(std::string_view number) {
  if (number.size() < 2 || number[0] != '0') return 10;
  const char letter = absl::ascii_tolower(number[1]);
  if (letter == 'x') return 16;
  if (letter == 'o') return 8;
  return letter == 'b' ? 2 : 10;
}

}  // namespace

Lexer::Lexer(Source source) : source_(source), rest_(source.text) {
  if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
}

void Lexer::SkipSpace() {
  while (!rest_.empty()) {
    const char c = rest_[0];
    if (c == ' ' || c == '\t' || c == '\f' || (open_brackets_ > 0 && LineEndBytes(rest_) > 0)) {
      rest_.remove_prefix(1);
    } else if (c == '#') {
      rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    } else if (c == '\\' && LineEndBytes(rest_.substr(1)) > 0) {
      rest_.remove_prefix(1 + LineEndBytes(rest_.substr(1)));
    } else if (rest_.starts_with(kNoBreakSpace)) {
      rest_.remove_prefix(kNoBreakSpace.size());
    } else {
      return;
    }
  }
}

Token Lexer::Take(Token::Kind kind, size_t bytes) {
  const Token token{kind, source_.text.size() - rest_.size(), rest_.substr(0, bytes)};
  rest_.remove_prefix(bytes);
  return token;
}

absl::StatusOr<Token> Lexer::Next() {
  SkipSpace();
  if (rest_.empty()) return Take(Token::Kind::kEnd, 0);
  const char c = rest_[0];
  if (c == ';' || LineEndBytes(rest_) > 0) {
    return Take(Token::Kind::kSeparator, std::min(rest_.find_first_not_of(";\r\n"), rest_.size()));
  }
  if (absl::ascii_isdigit(c) || (c == '.' && rest_.size() > 1 && absl::ascii_isdigit(rest_[1]))) {
    return TakeNumber();
  }
  if (IsWord(c)) {
    Token token = Take(Token::Kind::kName, std::ranges::find_if_not(rest_, IsWord) - rest_.begin());
    if (std::ranges::count(kKeywords, token.text) != 0) token.kind = Token::Kind::kSymbol;
    return token;
  }
  if (c == '"' || c == '\'') {
    const size_t end = rest_.find_first_of(std::string{c, '\r', '\n'}, 1);
    const bool closed = end != std::string_view::npos && rest_[end] == c;
    Token token = Take(Token::Kind::kString, closed ? end + 1 : 1);
    if (!closed) return source_.Error(token.offset, "this quote is never closed");
    token.text = token.text.substr(1, end - 1);
    return token;
  }
  return TakeSymbol();
}

absl::StatusOr<Token> Lexer::TakeNumber() {
  const int base = BaseOf(rest_);
  size_t bytes = 1;
  for (; bytes < rest_.size(); ++bytes) {
    const char c = rest_[bytes];
    const bool exponent_sign =
        base == 10 && (c == '+' || c == '-') && absl::ascii_tolower(rest_[bytes - 1]) == 'e';
    if (!IsWord(c) && c != '.' && !exponent_sign) break;
  }
  Token token = Take(Token::Kind::kInteger, bytes);
  std::string digits(token.text.substr(base == 10 ? 0 : 2));
  std::erase(digits, '_');

  if (base == 10 && digits.find_first_of(".eE") != std::string::npos) {
    token.kind = Token::Kind::kFloat;
    if (absl::SimpleAtod(digits, &token.number.f)) return token;
  } else {
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, token.number.i, base);
    if (error == std::errc::result_out_of_range) {
      return source_.Error(token.offset, "this integer does not fit an int64; write it as a float");
    }
    if (base == 10 && digits[0] == '0' && token.number.i != 0) {
      return source_.Error(token.offset, "an integer cannot start with 0; write 0o for octal");
    }
    if (error == std::errc{} && stop == end) return token;
  }
  return source_.Error(token.offset,
                       fmt::format("{} is not a number; write one as Python does, with no suffix",
                                   Quoted(token.text)));
}

absl::StatusOr<Token> Lexer::TakeSymbol() {
  const auto is_next = [&](std::string_view text) { return rest_.starts_with(text); };
  const auto* mistake = std::ranges::find_if(kMistakes, is_next, &Mistake::text);
  if (mistake != kMistakes.end() && !is_next("!=")) {
    return source_.Error(Take(Token::Kind::kSymbol, 0).offset,
                         fmt::format("`{}` has no meaning here; {}", mistake->text, mistake->cure));
  }
  if (const auto* symbol = std::ranges::find_if(kSymbols, is_next); symbol != kSymbols.end()) {
    if (*symbol == "(" || *symbol == "[") ++open_brackets_;
    if (*symbol == ")" || *symbol == "]") --open_brackets_;
    return Take(Token::Kind::kSymbol, symbol->size());
  }
  size_t bytes = 1;
  while (bytes < std::min<size_t>(4, rest_.size()) && (rest_[bytes] & 0xc0) == 0x80) ++bytes;
  const Token token = Take(Token::Kind::kSymbol, bytes);
  return source_.Error(token.offset,
                       fmt::format("{} has no meaning here; {}", Quoted(token.text),
                                   bytes > 1 ? "outside comments, use ASCII alone" : "remove it"));
}

}  // namespace kcd::expr
