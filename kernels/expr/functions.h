// The operators and functions of the language, built from the primitives of ops.h.
//
// They follow eager PyTorch in these corners too. A shift by a negative count, or by the width or
// more, shifts every bit out. A Python number wraps to an integer tensor's dtype, so for a uint8 x,
// x < 300 means x < 44. hardtanh and threshold keep an integer dtype and truncate their parameters,
// while clamp promotes. A float alpha for integers is an error. minimum, maximum and clamp give NaN
// if any argument is NaN.

#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/expr/eager_builder.h"

namespace kcd::expr {

// Gives one argument for each of `parameters`, of which the first `required` must be among `args`.
// If they do not suit, it fails in `builder` and gives nothing.
std::optional<std::vector<Argument>> MatchArguments(EagerBuilder& builder, std::string_view name,
                                                    std::span<const std::string_view> parameters,
                                                    size_t required,
                                                    std::span<const Argument> args);

// `spelling` is the operator as Term::text has it.
TypedNode ApplyOperator(EagerBuilder& builder, std::string_view spelling,
                        std::span<const TypedNode> args);

// Fails in `builder` if there is no such function, or the arguments do not suit it. The message may
// suggest one of `other_names`, which are the functions that the caller defines.
TypedNode CallFunction(EagerBuilder& builder, std::string_view name, std::span<const Argument> args,
                       std::span<const std::string> other_names = {});

// The names of all functions, in alphabetical order.
std::vector<std::string> FunctionNames();

}  // namespace kcd::expr
