#include "kernels/plan/assembly.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "kernels/plan/device_headers.h"

namespace kcd {
namespace {

constexpr std::string_view kInline = "kcd_inline ";
constexpr std::string_view kOperand = "kcd_operand_";
constexpr std::string_view kEntry = ".entry ";
constexpr size_t kEnd = std::string_view::npos;

std::string_view Trimmed(std::string_view text) {
  const auto trimmed = absl::StripAsciiWhitespace({text.data(), text.size()});
  return {trimmed.data(), trimmed.size()};
}

// What stands before the next `end`, which is taken too.
std::string_view TakeUntil(std::string_view& text, std::string_view end) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + end.size(), text.size()));
  return taken;
}

// Without comments, empty lines, and the directives that start a file.
std::string Bare(std::string_view ptx) {
  std::string bare;
  bare.reserve(ptx.size());
  while (!ptx.empty()) {
    std::string_view line = TakeUntil(ptx, "\n");
    line = Trimmed(TakeUntil(line, "//"));
    if (line.empty() || line.starts_with(".version") || line.starts_with(".target") ||
        line.starts_with(".address_size")) {
      continue;
    }
    (bare += line) += '\n';
  }
  return bare;
}

// A declaration or a definition, outside any function.
struct Item {
  std::string_view head;
  // With its braces. It is empty unless this defines a function.
  std::string_view body;

  // Empty unless it is a kernel.
  std::string_view KernelName() const {
    std::string_view rest = head;
    TakeUntil(rest, kEntry);
    return TakeUntil(rest, "(");
  }
};

Item TakeItem(std::string_view& ptx) {
  const size_t mark = std::min(ptx.find_first_of("{=;"), ptx.size() - 1);
  const bool is_function = ptx[mark] == '{';
  size_t last = is_function ? mark : ptx.find(';', mark);
  for (int depth = is_function ? 1 : 0; depth > 0 && last != kEnd;) {
    last = ptx.find_first_of("{}", last + 1);
    if (last != kEnd) depth += ptx[last] == '{' ? 1 : -1;
  }
  const std::string_view whole = ptx.substr(0, last == kEnd ? kEnd : last + 1);
  ptx = Trimmed(ptx.substr(whole.size()));
  return is_function ? Item{whole.substr(0, mark), whole.substr(mark)} : Item{whole};
}

// Gives the functions of a part names of their own. The compiler fits each to the calls that it
// sees, so the same function of another part may take or do something else.
std::string WithOwnFunctions(const std::string& ptx, size_t part) {
  std::map<std::string, std::string> names;
  for (std::string_view rest = ptx; !rest.empty();) {
    const Item item = TakeItem(rest);
    if (item.body.empty() || !item.KernelName().empty()) continue;
    std::string_view head = item.head;
    TakeUntil(head, ".func");
    if (Trimmed(head).starts_with('(')) TakeUntil(head, ")");
    const std::string name(Trimmed(TakeUntil(head, "(")));
    names[name] = fmt::format("{}_of_{}", name, part);
  }
  return absl::StrReplaceAll(ptx, names);
}

// A routine's body, as a block that ends at its brace and hides no register of its user's.
std::string AsBlock(std::string_view body) {
  std::vector<std::pair<std::string, std::string>> replacements;
  for (std::string_view rest = body; TakeUntil(rest, ".reg "), !rest.empty();) {
    std::string_view declaration = TakeUntil(rest, ";");
    TakeUntil(declaration, "%");
    if (declaration.find('<') == kEnd) continue;
    const std::string_view name = TakeUntil(declaration, "<");
    for (const char next : std::string_view("<0123456789")) {
      replacements.emplace_back(fmt::format("%{}{}", name, next),
                                fmt::format("%_{}{}", name, next));
    }
  }
  body.remove_suffix(1);
  constexpr std::string_view kReturn = "ret;\n";
  if (body.ends_with(kReturn)) body.remove_suffix(kReturn.size());
  const bool returns_early = body.find(kReturn) != kEnd;
  replacements.emplace_back(kReturn, "bra $L_return;\n");
  return absl::StrReplaceAll({body.data(), body.size()}, replacements) +
         (returns_early ? "$L_return:\n}" : "}");
}

class Joiner {
 public:
  // Keeps the routines of `ptx`, which must outlive the joiner, and all else that is new.
  void Add(std::string_view ptx) {
    while (!ptx.empty()) {
      const Item item = TakeItem(ptx);
      if (item.KernelName().starts_with(kRoutinePrefix)) {
        routines_[item.KernelName()] = AsBlock(item.body);
      } else if (heads_.insert(item.head).second) {
        items_.push_back(item);
      }
    }
  }

  absl::StatusOr<std::string> Join() const {
    std::string ptx;
    for (const Item& item : items_) {
      ptx += item.head;
      std::string_view rest = item.body;
      while (ptx += TakeUntil(rest, kInline), !rest.empty()) {
        KCD_RETURN_IF_ERROR(Inline(TakeUntil(rest, ";"), item.KernelName(), ptx));
      }
      ptx += '\n';
    }
    return ptx;
  }

 private:
  absl::Status Inline(std::string_view use, std::string_view kernel, std::string& ptx) const {
    const std::string_view name = TakeUntil(use, " ");
    const auto routine = routines_.find(name);
    if (routine == routines_.end()) return Lacks(name);
    std::vector<std::string_view> operands;
    while (!use.empty()) operands.push_back(TakeUntil(use, ","));

    const std::string block = absl::StrReplaceAll(
        routine->second, {{fmt::format("{}_param_", name), fmt::format("{}_param_", kernel)}});
    for (std::string_view rest = block; ptx += TakeUntil(rest, kOperand), !rest.empty();) {
      size_t number = operands.size();
      rest.remove_prefix(std::from_chars(rest.begin(), rest.end(), number).ptr - rest.begin());
      if (number >= operands.size()) return Lacks(name);
      ptx += operands[number];
    }
    return absl::OkStatus();
  }

  static absl::Status Lacks(std::string_view routine) {
    return absl::InternalError(
        fmt::format("the compiled parts lack the routine {} as it is used; set `configuration` to "
                    "\"from_source=1\"",
                    routine));
  }

  std::map<std::string_view, std::string> routines_;
  // Two parts may both have a table of the math library's.
  std::set<std::string_view> heads_;
  std::vector<Item> items_;
};

}  // namespace

v1::ModuleInputs InputsOfPart(const v1::ModuleInputs& whole, const v1::SourceFile& part) {
  v1::ModuleInputs inputs;
  *inputs.mutable_source() = part;
  AddDeviceHeaders(inputs);
  *inputs.mutable_options() = whole.options();
  inputs.set_ptx(true);
  return inputs;
}

bool IsPart(const v1::Module& module) {
  return !module.image().starts_with("\177ELF") && module.image().find(kRoutinePrefix) != kEnd;
}

absl::StatusOr<std::string> JoinPtx(std::string_view own, std::span<const std::string> parts) {
  std::vector<std::string> texts;
  for (const std::string& part : parts) texts.push_back(WithOwnFunctions(Bare(part), texts.size()));
  texts.push_back(Bare(own));
  Joiner joiner;
  for (const std::string& text : texts) joiner.Add(text);
  return joiner.Join();
}

}  // namespace kcd
