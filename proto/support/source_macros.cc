#include "proto/support/source_macros.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

// These end the search among folders that links or `..` join in a ring.
constexpr int kMostFoldersInName = 12;
constexpr int kMostParentsFromMacros = 4;

// Joins tokens into names.
class Speller {
 public:
  explicit Speller(const std::set<std::string, std::less<>>& tokens)
      : tokens_(tokens), any_number_(std::ranges::any_of(tokens, MayBeCompilersNumber)) {}

  bool CanSpell(std::string_view name) const {
    std::vector<bool> reached(name.size() + 1);
    reached[0] = true;
    for (size_t from = 0; from < name.size(); ++from) {
      if (!reached[from]) continue;
      if (name[from] == ' ' || (any_number_ && absl::ascii_isdigit(name[from]))) {
        reached[from + 1] = true;
      }
      for (size_t to = from + 1; to <= name.size(); ++to) {
        if (tokens_.contains(name.substr(from, to - from))) reached[to] = true;
      }
    }
    return reached.back();
  }

  // Adds the names that start with `start` and lead from `folder` to a file, through at most
  // `parents` more of `..`.
  void FindFiles(const fs::path& folder, const fs::path& start, std::set<std::string>& names,
                 int parents, int folders = 0) const {
    const bool may_descend = tokens_.contains("/") && folders < kMostFoldersInName;
    if (may_descend && parents > 0) {
      FindFiles(folder, start / "..", names, parents - 1, folders + 1);
    }
    std::error_code error;
    for (fs::directory_iterator it(folder / start, error); !error && it != fs::end(it);
         it.increment(error)) {
      const std::string name = it->path().filename();
      if (!CanSpell(name) || Printable(name) != name) continue;
      if (std::error_code gone; it->is_regular_file(gone)) {
        names.insert(start / name);
      } else if (may_descend && it->is_directory(gone)) {
        FindFiles(folder, start / name, names, parents, folders + 1);
      }
    }
  }

 private:
  // The compiler defines macros such as __CUDA_ARCH__, whose values are not known here.
  static bool MayBeCompilersNumber(std::string_view token) {
    return token.starts_with("__") && !IsHasInclude(token);
  }

  const std::set<std::string, std::less<>>& tokens_;
  const bool any_number_;
};

}  // namespace

void MacroTable::Add(const std::vector<MacroDefinition>& definitions) {
  for (const auto& [name, tokens] : definitions) macros_[name].insert(tokens.begin(), tokens.end());
}

std::set<std::string> MacroTable::Probes() const {
  std::set<std::string> probes = {"__has_include", "__has_include_next"};
  const auto is_probe = [&](const std::string& token) { return probes.contains(token); };
  for (size_t known = 0; std::exchange(known, probes.size()) != probes.size();) {
    for (const auto& [name, tokens] : macros_) {
      if (std::ranges::any_of(tokens, is_probe)) probes.insert(name);
    }
  }
  return probes;
}

MacroTable::TokenSet MacroTable::Reachable(const Tokens& operand) const {
  TokenSet reached;
  Tokens pending = operand;
  while (!pending.empty()) {
    const auto [token, added] = reached.insert(std::move(pending.back()));
    pending.pop_back();
    if (const auto macro = macros_.find(*token); added && macro != macros_.end()) {
      pending.insert(pending.end(), macro->second.begin(), macro->second.end());
    }
    if (!pending.empty() || !reached.contains("##")) continue;
    // Pasting can make the name of another macro.
    const Speller speller(reached);
    for (const auto& [name, tokens] : macros_) {
      if (!reached.contains(name) && speller.CanSpell(name)) pending.push_back(name);
    }
  }
  return reached;
}

std::set<std::string> MacroTable::NamesFor(const Tokens& operand,
                                           const std::vector<fs::path>& folders) const {
  const TokenSet tokens = Reachable(operand);
  std::set<std::string> names;
  for (const std::string& token : tokens) {
    if (token.size() > 2 && token.starts_with('"')) names.insert(token.substr(1, token.size() - 2));
  }
  if (!tokens.contains("<") && !tokens.contains("#")) return names;
  const Speller speller(tokens);
  const bool macro_has_parent = std::ranges::any_of(tokens, [&](const std::string& token) {
    const auto macro = macros_.find(token);
    return macro != macros_.end() && macro->second.contains("..");
  });
  const int parents = static_cast<int>(std::ranges::count(operand, "..")) +
                      (macro_has_parent ? kMostParentsFromMacros : 0);
  for (const fs::path& folder : folders) speller.FindFiles(folder, "", names, parents);
  if (tokens.contains("/")) speller.FindFiles("/", "/", names, 0);
  return names;
}

std::vector<Tokens> UsesOf(const std::set<std::string>& probes, const Tokens& condition) {
  std::vector<Tokens> uses;
  for (auto token = condition.begin(); token != condition.end();) {
    if (!probes.contains(*token++)) continue;
    Tokens& use = uses.emplace_back(Tokens{token[-1]});
    for (int depth = 0; token != condition.end() && (depth > 0 || *token == "("); ++token) {
      depth += (*token == "(") - (*token == ")");
      use.push_back(*token);
    }
  }
  return uses;
}

}  // namespace kcd
