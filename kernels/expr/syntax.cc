#include "kernels/expr/syntax.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "kernels/expr/lexer.h"

namespace kcd::expr {
namespace {

using Kind = Term::Kind;

// More than any function or tensor takes.
constexpr size_t kMaxArguments = 16;
constexpr size_t kMaxListItems = 128;

// An operator with a higher number binds more tightly.
enum Precedence : uint8_t {
  kNoOperator = 0,
  kOr = 1,
  kAnd = 2,
  kNot = 3,
  kComparison = 4,
  kBitOr = 5,
  kBitXor = 6,
  kBitAnd = 7,
  kShift = 8,
  kSum = 9,
  kProduct = 10,
  kUnary = 11,
  kPower = 12,
};

Precedence BinaryPrecedence(std::string_view symbol) {
  static constexpr auto kBinary = std::to_array<std::pair<std::string_view, Precedence>>({
      {"or", kOr},        {"and", kAnd},       {"<", kComparison},  {"<=", kComparison},
      {">", kComparison}, {">=", kComparison}, {"==", kComparison}, {"!=", kComparison},
      {"|", kBitOr},      {"^", kBitXor},      {"&", kBitAnd},      {"<<", kShift},
      {">>", kShift},     {"+", kSum},         {"-", kSum},         {"*", kProduct},
      {"/", kProduct},    {"//", kProduct},    {"%", kProduct},     {"**", kPower},
  });
  for (const auto& [spelling, precedence] : kBinary) {
    if (spelling == symbol) return precedence;
  }
  return kNoOperator;
}

// Functions return the index of a term. After the first error every token is the end, so that they
// all return at once, and what they return is not used.
class Parser {
 public:
  explicit Parser(Source source) : lexer_(source), program_{.source = source} {}

  absl::StatusOr<Program> Run() && {
    Advance();
    while (token_.kind != Token::Kind::kEnd) {
      if (token_.kind == Token::Kind::kSeparator) {
        Advance();
      } else {
        Statement();
      }
    }
    KCD_RETURN_IF_ERROR(status_);
    return std::move(program_);
  }

 private:
  void Statement() {
    if (program_.ends_in_expression) {
      Fail(statement_offset_,
           "this value is never used; assign it to a name, or put brackets round an expression "
           "that goes on in the next line");
    }
    statement_offset_ = token_.offset;
    const Token name = token_;
    const Token next = Peek();
    if (name.kind == Token::Kind::kName && next.kind == Token::Kind::kSymbol &&
        next.text.ends_with('=') && BinaryPrecedence(next.text) == kNoOperator) {
      Advance();
      Advance();
      const int operations_before = operations_;
      const int old_value = next.Is("=") ? -1 : Add(Kind::kName, name);
      int value = Expression();
      if (!next.Is("=")) {
        Token symbol = next;
        symbol.text.remove_suffix(1);
        value = Operation(Kind::kOperator, symbol, {old_value, value});
        program_.terms[value].in_place = true;
      }
      if (operations_ == operations_before) CountOperation(name.offset);
      Add(Kind::kAssign, name, {value});
    } else {
      Expression();
      program_.ends_in_expression = true;
    }
    if (token_.Is("=")) {
      Fail(token_.offset, "only one plain name can be assigned to; to compare, write `==`");
    } else if (token_.kind != Token::Kind::kSeparator && token_.kind != Token::Kind::kEnd) {
      Expected("an operator or the end of the line");
    }
  }

  int Expression() {
    const int value = Binary(kOr);
    if (!token_.Is("if")) return value;
    const Token symbol = Advance();
    const int condition = Binary(kOr);
    if (!token_.Is("else")) Expected("`else`");
    const int otherwise = Nested(Advance(), [&] { return Expression(); });
    return Operation(Kind::kOperator, symbol, {condition, value, otherwise});
  }

  // Takes the operators that bind at least as tightly as `least`.
  int Binary(int least) {
    int left = Unary(least);
    int last_compared = -1;
    while (token_.kind == Token::Kind::kSymbol) {
      const Precedence precedence = BinaryPrecedence(token_.text);
      if (precedence < least) break;
      Token symbol = Advance();
      const int right = precedence == kPower ? Nested(symbol, [&] { return Binary(kUnary); })
                                             : Binary(precedence + 1);
      if (precedence == kComparison && last_compared >= 0) {
        const int link = Operation(Kind::kOperator, symbol, {last_compared, right});
        symbol.text = "and";
        left = Add(Kind::kOperator, symbol, {left, link});
      } else {
        left = Operation(Kind::kOperator, symbol, {left, right});
      }
      last_compared = precedence == kComparison ? right : -1;
    }
    return left;
  }

  int Unary(int least) {
    const bool is_not = token_.Is("not") && least <= kNot;
    if (!is_not && !token_.Is("-") && !token_.Is("+") && !token_.Is("~")) return Primary();
    const Token symbol = Advance();
    const int operand = Nested(symbol, [&] { return Binary(is_not ? kNot : kUnary); });
    return Operation(Kind::kOperator, symbol, {operand});
  }

  int Primary() {
    if (token_.kind == Token::Kind::kName) return Named();
    if (token_.kind == Token::Kind::kInteger) return Add(Kind::kInteger, Advance());
    if (token_.kind == Token::Kind::kFloat) return Add(Kind::kFloat, Advance());
    if (token_.kind == Token::Kind::kString) return Add(Kind::kString, Advance());
    if (token_.Is("None")) return Add(Kind::kNone, Advance());
    if (token_.Is("True") || token_.Is("False")) {
      token_.number.i = token_.Is("True") ? 1 : 0;
      return Add(Kind::kBool, Advance());
    }
    if (token_.Is("(")) {
      const Token open = Advance();
      const int value = Nested(open, [&] { return Expression(); });
      Close(open, ")");
      return value;
    }
    if (token_.Is("[")) {
      const Token open = token_;
      std::vector<int> items;
      List("]", items, kMaxListItems);
      return Operation(Kind::kList, open, std::move(items));
    }
    if (token_.Is("return") || token_.Is("def")) {
      Fail(token_.offset, fmt::format("there is no `{}`; write only the assignments and the "
                                      "expression of the function's body",
                                      token_.text));
    }
    Expected("a value");
    return Add(Kind::kNone, token_);
  }

  int Named() {
    const Token name = Advance();
    // `lambda` is not a keyword, since a scalar may well have that name.
    if (name.text == "lambda" && token_.kind == Token::Kind::kName) {
      Fail(name.offset, "there is no `lambda`; write only what follows its colon");
    }
    std::vector<int> children;
    if (token_.Is("(")) {
      List(")", children);
      // The dtype in cast(x, float32) is written as a name, but is not a value.
      for (size_t i = 0; name.text == "cast" && i < children.size(); ++i) {
        Term& argument = program_.terms[children[i]];
        const bool is_dtype = argument.keyword.empty() ? i == 1 : argument.keyword == "dtype";
        if (is_dtype && argument.kind == Kind::kName) argument.kind = Kind::kString;
      }
      return Operation(Kind::kCall, name, std::move(children));
    }
    if (!token_.Is("[")) return Add(Kind::kName, name);
    while (token_.Is("[")) {
      if (Peek().Is("]")) {
        Advance();
        Expected("an index");
      }
      List("]", children);
    }
    return Operation(Kind::kLookUp, name, std::move(children));
  }

  void List(std::string_view close, std::vector<int>& items, size_t most = kMaxArguments) {
    const Token open = Advance();
    while (!token_.Is(close) && token_.kind != Token::Kind::kEnd) {
      if (items.size() == most) Fail(token_.offset, "there are too many items here");
      std::string_view keyword;
      if (close == ")" && token_.kind == Token::Kind::kName && Peek().Is("=")) {
        keyword = Advance().text;
        Advance();
      }
      items.push_back(Nested(open, [&] { return Expression(); }));
      program_.terms[items.back()].keyword = keyword;
      if (!token_.Is(",")) break;
      Advance();
    }
    Close(open, close);
  }

  void Close(const Token& open, std::string_view close) {
    if (token_.kind == Token::Kind::kEnd) {
      Fail(open.offset, fmt::format("this `{}` is never closed", open.text));
    }
    if (!token_.Is(close)) Expected(fmt::format("an operator or `{}`", close));
    Advance();
  }

  template <class Parse>
  int Nested(const Token& opener, Parse parse) {
    if (++nesting_ > kMaxNesting) {
      Fail(opener.offset, fmt::format("this is nested past the limit of {} levels; assign parts "
                                      "of it to names",
                                      kMaxNesting));
    }
    const int term = parse();
    --nesting_;
    return term;
  }

  int Operation(Kind kind, const Token& token, std::vector<int> children) {
    CountOperation(token.offset);
    return Add(kind, token, std::move(children));
  }

  void CountOperation(size_t offset) {
    if (++operations_ <= kMaxOperations) return;
    Fail(offset, fmt::format("the code passes the limit of {} operations here; split the kernel",
                             kMaxOperations));
  }

  int Add(Kind kind, const Token& token, std::vector<int> children = {}) {
    program_.terms.push_back({kind, token.offset, token.text, token.number, std::move(children)});
    return static_cast<int>(program_.terms.size()) - 1;
  }

  // Moves to the next token, and returns the one that was current.
  Token Advance() {
    if (!status_.ok()) return token_;
    const absl::StatusOr<Token> next = lexer_.Next();
    status_ = next.status();
    return std::exchange(token_, next.value_or(Token{}));
  }

  Token Peek() const { return Lexer(lexer_).Next().value_or(Token{}); }

  void Expected(std::string_view what) {
    std::string found = Quoted(token_.text);
    if (token_.kind == Token::Kind::kEnd) found = "the end";
    if (token_.kind == Token::Kind::kSeparator) {
      found = token_.text.starts_with(';') ? "`;`" : "the end of the line";
    }
    Fail(token_.offset, fmt::format("expected {}, but found {}", what, found));
  }

  void Fail(size_t offset, std::string_view message) {
    if (status_.ok()) status_ = program_.source.Error(offset, message);
    token_ = {};
  }

  Lexer lexer_;
  Token token_;
  Program program_;
  absl::Status status_;
  size_t statement_offset_ = 0;
  int operations_ = 0;
  int nesting_ = 0;
};

bool UsedBeforeAssigned(const Program& program, Kind use, std::string_view name) {
  const auto first = std::ranges::find_if(program.terms, [&](const Term& term) {
    return (term.kind == use || term.kind == Kind::kAssign) && term.text == name;
  });
  return first != program.terms.end() && first->kind == use;
}

}  // namespace

bool Program::Reads(std::string_view name) const {
  return UsedBeforeAssigned(*this, Kind::kName, name);
}

bool Program::LooksUp(std::string_view name) const {
  return UsedBeforeAssigned(*this, Kind::kLookUp, name);
}

absl::StatusOr<Program> Parse(Source source) { return Parser(source).Run(); }

}  // namespace kcd::expr
