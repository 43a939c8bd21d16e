// Passes that take code as lines and tokens.

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "client/cli/repro/passes.h"
#include "proto/support/kind.h"

namespace kcd::cli {
namespace {

constexpr size_t kFewLines = 5;
// Each token costs several compiles.
constexpr size_t kMostTokens = 600;

// Bytes of a code field, and what takes their place.
struct Cut {
  size_t field = 0;
  size_t begin = 0;
  size_t end = 0;
  std::string_view replacement;

  auto operator<=>(const Cut&) const = default;
};
using Edit = std::vector<Cut>;

struct Line {
  Cut whole;
  std::string text;
  // Of its brackets, comments and conditionals: those that it closes, and that it leaves open.
  int closes = 0;
  int opens = 0;
};

// Roughly C++'s, without the white space and the comments that end with their line.
std::vector<std::string_view> Tokens(std::string_view line) {
  std::vector<std::string_view> tokens;
  const auto in_word = [](char c) { return absl::ascii_isalnum(c) || c == '_' || (c & 0x80) != 0; };
  while (!line.empty() && !line.starts_with("//")) {
    size_t length = line.starts_with("/*") || line.starts_with("*/") ? 2 : 1;
    while (in_word(line[0]) && length < line.size() && in_word(line[length])) ++length;
    if (const size_t close = line.find(line[0], 1); line[0] == '"' && close != line.npos) {
      length = close + 1;
    }
    if (!absl::ascii_isspace(line[0])) tokens.push_back(line.substr(0, length));
    line.remove_prefix(length);
  }
  return tokens;
}

std::vector<Line> Lines(const Repro& repro) {
  std::vector<Line> lines;
  const std::vector<std::string> texts = CodeOf(repro.record.request());
  for (size_t field = 0; field < texts.size(); ++field) {
    const std::string& text = texts[field];
    bool in_comment = false;
    for (size_t begin = 0; begin < text.size(); begin = lines.back().whole.end) {
      const size_t end = std::min(text.find('\n', begin), text.size() - 1) + 1;
      Line& line = lines.emplace_back(Line{{field, begin, end}, text.substr(begin, end - begin)});
      std::string_view previous;
      for (const std::string_view token : Tokens(line.text)) {
        const bool directive = std::exchange(previous, token) == "#";
        if (in_comment && token != "*/") continue;
        in_comment = token == "/*";
        if (token == "{" || token == "(" || token == "/*" ||
            (directive && token.starts_with("if"))) {
          ++line.opens;
        } else if (token == "}" || token == ")" || token == "*/" ||
                   (directive && token == "endif")) {
          line.opens > 0 ? --line.opens : ++line.closes;
        }
      }
    }
  }
  return lines;
}

// The last comes first, since code depends on what stands before it.
Edits Offer(const Repro& repro, std::vector<Edit> edits, bool combine) {
  std::ranges::reverse(edits);
  const size_t count = edits.size();
  const auto make = [&repro, edits = std::move(edits)](size_t begin, size_t end) {
    std::set<Cut> cuts;
    for (size_t i = begin; i < end; ++i) cuts.insert(edits[i].begin(), edits[i].end());
    Repro candidate = repro;
    std::vector<std::string> fields = CodeOf(repro.record.request());
    auto cut = cuts.begin();
    for (size_t field = 0; field < fields.size(); ++field) {
      std::string kept;
      size_t done = 0;
      for (; cut != cuts.end() && cut->field == field; done = (cut++)->end) {
        kept.append(fields[field], done, cut->begin - done).append(cut->replacement);
      }
      fields[field] = kept.append(fields[field], done);
    }
    SetCode(fields, *candidate.record.mutable_request());
    return candidate;
  };
  return {count, make, combine};
}

Cut Within(const Line& line, std::string_view first, std::string_view last) {
  const auto offset = [&](const char* at) { return line.whole.begin + (at - line.text.data()); };
  return {line.whole.field, offset(first.data()), offset(last.data() + last.size())};
}

Edit Whole(std::span<const Line> lines) {
  Edit edit;
  for (const Line& line : lines) edit.push_back(line.whole);
  return edit;
}

}  // namespace

size_t CountLines(const Repro& repro) { return Lines(repro).size(); }

// Sparing the lines that open or close something lets a long stretch go at once.
Edits DropLines(const Repro& repro) {
  std::vector<Edit> edits;
  for (const Line& line : Lines(repro)) {
    if (line.opens == 0 && line.closes == 0) edits.push_back({line.whole});
  }
  return Offer(repro, std::move(edits), true);
}

// A block with all that is in it, or only its first and last lines.
Edits DropBlocks(const Repro& repro) {
  const std::vector<Line> lines = Lines(repro);
  std::vector<Edit> edits;
  std::vector<size_t> open;
  for (size_t last = 0; last < lines.size(); ++last) {
    std::optional<size_t> first;
    for (int n = 0; n < lines[last].closes && !open.empty(); ++n, open.pop_back())
      first = open.back();
    // A line such as `} else {` goes on with the same block.
    open.insert(open.end(), lines[last].opens, first.value_or(last));
    if (lines[last].opens > 0 && first) edits.push_back({lines[last].whole});
    if (!first || lines[last].opens > 0) continue;
    // A block's head may begin on the lines before its bracket.
    for (size_t head = *first - std::min<size_t>(*first, 2); head <= *first; ++head) {
      edits.push_back(Whole({&lines[head], *first + 1 - head}));
      edits.back().push_back(lines[last].whole);
      edits.push_back(Whole({&lines[head], last + 1 - head}));
    }
  }
  return Offer(repro, std::move(edits), false);
}

Edits DropRunsOfLines(const Repro& repro) {
  const std::vector<Line> lines = Lines(repro);
  std::vector<Edit> edits;
  for (size_t first = 0; first < lines.size(); ++first) {
    for (size_t length = 1; length <= 3 && first + length <= lines.size(); ++length) {
      edits.push_back(Whole({&lines[first], length}));
    }
  }
  return Offer(repro, std::move(edits), false);
}

// `x = y + z;` becomes `x = 0;`, after which `y` and `z` can go.
Edits ZeroValues(const Repro& repro) {
  const std::vector<Line> lines = Lines(repro);
  std::vector<Edit> edits;
  for (const Line& line : lines.size() > kFewLines ? std::span(lines) : std::span<const Line>()) {
    const std::vector<std::string_view> tokens = Tokens(line.text);
    const auto start =
        std::ranges::find_if(tokens, [](auto t) { return t == "=" || t == "return"; });
    const auto end = std::find(start, tokens.end(), ";");
    if (end == tokens.end() || end - start < 2) continue;
    edits.push_back({Within(line, start[1], end[-1])});
    edits.back()[0].replacement = "0";
  }
  return Offer(repro, std::move(edits), true);
}

// The uses of one name become 0, after which the line that first has it can go.
Edits ZeroNames(const Repro& repro) {
  const std::vector<Line> lines = Lines(repro);
  if (lines.size() <= kFewLines) return {};
  std::map<std::string_view, const Line*> first_lines;
  std::map<std::string_view, Edit> uses;
  for (const Line& line : lines) {
    for (const std::string_view token : Tokens(line.text)) {
      if (!absl::ascii_isalpha(token[0]) && token[0] != '_') continue;
      if (first_lines.try_emplace(token, &line).first->second == &line) continue;
      uses[token].emplace_back(Within(line, token, token)).replacement = "0";
    }
  }
  std::vector<Edit> edits;
  edits.reserve(uses.size());
  for (auto& [name, edit] : uses) edits.push_back(std::move(edit));
  return Offer(repro, std::move(edits), false);
}

Edits DropTokens(const Repro& repro) {
  const std::vector<Line> lines = Lines(repro);
  if (repro.record.request().has_source() && lines.size() <= kFewLines) return {};
  std::vector<Edit> edits;
  size_t total = 0;
  for (const Line& line : lines) {
    const std::vector<std::string_view> tokens = Tokens(line.text);
    if (total += tokens.size(); total > kMostTokens) return {};
    for (size_t first = 0; first < tokens.size(); ++first) {
      int depth = 0;
      // Runs of up to four tokens or bracketed groups.
      for (size_t last = first, parts = 0; last < tokens.size() && parts < 4; ++last) {
        depth += std::string_view("([{").find(tokens[last]) != std::string_view::npos;
        depth -= std::string_view(")]}").find(tokens[last]) != std::string_view::npos;
        if (depth < 0) break;
        if (depth > 0) continue;
        ++parts;
        edits.push_back({Within(line, tokens[first], tokens[last])});
      }
    }
  }
  return Offer(repro, std::move(edits), false);
}

}  // namespace kcd::cli
