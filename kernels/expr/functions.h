// The operators and functions of the language, built from the primitives of ops.h.

#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/expr/eager_builder.h"

namespace kcd::expr {

// An argument with neither a value nor a text is `None`.
struct Argument {
  std::optional<TypedNode> value;
  std::optional<std::string_view> text;
  std::string_view keyword;
};

// `spelling` is the operator as Term::text has it.
TypedNode ApplyOperator(EagerBuilder& builder, std::string_view spelling,
                        std::span<const TypedNode> args);

// Fails in `builder` if there is no such function, or the arguments do not suit it.
TypedNode CallFunction(EagerBuilder& builder, std::string_view name,
                       std::span<const Argument> args);

// The names of all functions, in alphabetical order.
std::vector<std::string> FunctionNames();

}  // namespace kcd::expr
