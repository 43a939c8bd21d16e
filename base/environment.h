// Reads the process's environment.

#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace kcd {

// The variable's value, which may be empty, or nothing if it is not set.
inline std::optional<std::string> FindVariable(const char* name) {
  const char* value = std::getenv(name);
  return value ? std::optional<std::string>(value) : std::nullopt;
}

// The variable's value, or "" if it is not set.
inline std::string VariableOrEmpty(const char* name) { return FindVariable(name).value_or(""); }

}  // namespace kcd
