// The parser of the expression language (docs/expressions.md).

#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/expr/ops.h"
#include "kernels/expr/source.h"

namespace kcd::expr {

inline constexpr int kMaxOperations = 10'000;
inline constexpr int kMaxNesting = 200;

struct Term {
  enum class Kind {
    kBool,
    kInteger,
    kFloat,
    kString,
    kNone,
    kName,
    kOperator,  // `text` is its spelling, or "if" with the children (condition, then, else).
    kCall,      // `text` is the function.
    kLookUp,    // `text` is the tensor, and the children are its indices.
    kList,      // `[a, b]`, whose items are the children. Only a function can take one.
    kAssign,    // `text` is the name, and the child is the value.
  };

  Kind kind = Kind::kNone;
  size_t offset = 0;
  std::string_view text;
  Number number;
  std::vector<int> children;
  // The parameter's name, if this is a keyword argument.
  std::string_view keyword;
  // Whether this is the operator of a statement such as `x += y`.
  bool in_place = false;
};

// A program points into its source's text, which must outlive it.
struct Program {
  Source source;
  // In the order of evaluation, so children come first and no reader needs recursion.
  std::vector<Term> terms;
  // Whether the last statement is a bare expression, which is then the last term.
  bool ends_in_expression = false;

  // Whether `name` is read before anything is assigned to it: alone, or in a look-up.
  bool Reads(std::string_view name) const;
  bool LooksUp(std::string_view name) const;
  // Whether the code has only spaces and comments.
  bool empty() const { return terms.empty(); }
};

absl::StatusOr<Program> Parse(Source source);

}  // namespace kcd::expr
