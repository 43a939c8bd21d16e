// Finds the directives by which CUDA source takes files from outside itself. It passes over
// comments and literals, and evaluates no `#if`, so it may find more than the compiler will use.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kcd/v1/request.pb.h"

namespace kcd {

using Tokens = std::vector<std::string>;

// The operand of an `#include` or a `__has_include`, where it is written out.
struct Include {
  std::string name;
  bool angled = false;
  // The directive is `#include_next` or `__has_include_next`.
  bool next = false;
};

struct MacroDefinition {
  std::string name;
  // Its replacement, without the names of its parameters.
  Tokens tokens;
};

struct SourceScan {
  std::vector<Include> includes;
  // The operand of each `#include` whose name is made by macros.
  std::vector<Tokens> computed_includes;
  // Of each `#if` and `#elif`, without the operands of `defined` and what is in `includes`.
  std::vector<Tokens> conditions;
  std::vector<MacroDefinition> macros;
};

SourceScan ScanSource(std::string_view text);

// Scans the macros that NVRTC's `options` define.
SourceScan ScanOptions(const google::protobuf::RepeatedPtrField<std::string>& options);

// Whether the token is `__has_include` or `__has_include_next`.
bool IsHasInclude(std::string_view token);

}  // namespace kcd
