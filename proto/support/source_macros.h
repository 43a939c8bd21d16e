// Bounds the file names that macros can make, without running a preprocessor.
//
// Whatever definitions are in force, an expansion consists of tokens from the operand and from the
// macros that those reach. So a name is a string literal among them, or some of them joined.

#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "proto/support/source_scan.h"

namespace kcd {

// Holds every definition that each macro has anywhere.
class MacroTable {
 public:
  void Add(const std::vector<MacroDefinition>& definitions);

  // `__has_include` and the macros that may expand to it are the probes.
  std::set<std::string> Probes() const;

  // The names that `operand` may expand to. One that is joined from tokens is given only if it is a
  // file's name, absolute or relative to one of `folders`.
  std::set<std::string> NamesFor(const Tokens& operand,
                                 const std::vector<std::filesystem::path>& folders) const;

 private:
  using TokenSet = std::set<std::string, std::less<>>;

  TokenSet Reachable(const Tokens& operand) const;

  std::map<std::string, TokenSet, std::less<>> macros_;
};

// Each use of one of `probes` in a condition, with its arguments.
std::vector<Tokens> UsesOf(const std::set<std::string>& probes, const Tokens& condition);

}  // namespace kcd
