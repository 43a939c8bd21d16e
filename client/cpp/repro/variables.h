// The environment variables that a repro records.

#pragma once

#include <span>

namespace kcd::client::repro {

struct Variable {
  const char* name;
  // Whether a replay sets it. These take a number or a word, and name no file, program or host.
  bool replayed = false;
};

// The variables are listed by name, and not matched by a pattern, so that no secret gets into a
// repro.
std::span<const Variable> RecordedVariables();

}  // namespace kcd::client::repro
