// Passes that take expressions as graphs of operations, and write them out again.

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cli/repro/passes.h"
#include "kernels/expr/syntax.h"
#include "kernels/tools/tools.h"
#include "proto/support/kind.h"

namespace kcd::cli {
namespace {

using Kind = expr::Term::Kind;

// Every operator is written in brackets, whose nesting has a limit.
constexpr int kDeepest = 16;

// One field's code, with each assigned name resolved to its value. Children come first.
class Code {
 public:
  struct Node {
    Kind kind = Kind::kName;
    std::string text;
    std::vector<int> children;
    // For each child.
    std::vector<std::string> keywords;
    // The name that the user gave its value.
    std::string label;
  };
  // Which nodes take the place of others. Each comes before the one that it replaces, or is a leaf.
  using Swaps = std::map<int, int>;

  // It is empty if the text does not parse.
  Code(const std::string& text, const v1::CompileKernelRequest& request) {
    for (const v1::Tensor& tensor : request.tensors()) taken_.insert(tensor.name());
    for (const v1::Scalar& scalar : request.scalars()) taken_.insert(scalar.name());
    const absl::StatusOr<expr::Program> program = expr::Parse({"", text});
    if (!program.ok()) return;
    std::map<std::string_view, int> assigned;
    std::vector<int> node_of;
    for (const expr::Term& term : program->terms) {
      if (term.kind == Kind::kAssign) {
        node_of.push_back(assigned[term.text] = node_of[term.children[0]]);
        if (std::string& label = nodes_[node_of.back()].label; label.empty()) label = term.text;
      } else if (term.kind == Kind::kName && assigned.contains(term.text)) {
        node_of.push_back(assigned[term.text]);
      } else {
        node_of.push_back(Add(term.kind, std::string(term.text)));
        for (const int child : term.children) {
          nodes_.back().children.push_back(node_of[child]);
          nodes_.back().keywords.emplace_back(program->terms[child].keyword);
        }
      }
    }
    if (program->ends_in_expression) roots_.emplace_back("", node_of.back());
    for (const std::string& name : OutputNames(request)) {
      in_place_ |= program->Reads(name);
      taken_.insert(name);
      if (assigned.contains(name)) roots_.emplace_back(name, assigned[name]);
    }
  }

  const Node& operator[](int id) const { return nodes_[id]; }

  int Add(Kind kind, std::string text) {
    if (kind == Kind::kName || kind == Kind::kLookUp) taken_.insert(text);
    nodes_.push_back({kind, std::move(text)});
    return static_cast<int>(nodes_.size()) - 1;
  }

  std::string FreshName(const std::string& stem) { return Claim(stem, taken_); }
  void SetOnlyOutput(const std::string& name, int node) { roots_ = {{name, node}}; }

  // Those that reach an output, the last first.
  std::vector<int> Operations() const {
    const std::vector<int> uses = Uses({});
    std::vector<int> operations;
    for (int id = static_cast<int>(nodes_.size()) - 1; id >= 0; --id) {
      if (uses[id] > 0 && !nodes_[id].children.empty()) operations.push_back(id);
    }
    return operations;
  }

  std::string Write(const Swaps& swaps) const {
    const std::vector<int> uses = Uses(swaps);
    std::set<std::string> taken = taken_;
    std::vector<std::string> spelt(nodes_.size());
    std::vector<int> depth(nodes_.size());
    // One output may be written over an input that another reads.
    const bool stage_outputs = roots_.size() > 1 && in_place_;
    std::string text;
    const auto is_root = [&](int id) {
      return std::ranges::any_of(roots_,
                                 [&](auto& root) { return Resolve(root.second, swaps) == id; });
    };
    for (const bool leaves : {true, false}) {
      for (int id = 0; id < std::ssize(nodes_); ++id) {
        const Node& node = nodes_[id];
        if (uses[id] == 0 || node.children.empty() != leaves) continue;
        spelt[id] = Spell(node, spelt, swaps);
        for (const int child : node.children) {
          depth[id] = std::max(depth[id], depth[Resolve(child, swaps)] + 1);
        }
        const bool named = (!leaves && (uses[id] > 1 || depth[id] > kDeepest)) ||
                           (is_root(id) ? stage_outputs : !leaves && !node.label.empty());
        if (!named) continue;
        depth[id] = 0;
        const std::string name = Claim(node.label.empty() ? "t" : node.label, taken);
        text += fmt::format("{} = {}\n", name, Bare(std::exchange(spelt[id], name)));
      }
    }
    for (const auto& [name, id] : roots_) {
      text +=
          fmt::format("{}{}{}\n", name, name.empty() ? "" : " = ", Bare(spelt[Resolve(id, swaps)]));
    }
    return text.substr(0, text.size() - 1);
  }

 private:
  static std::string Claim(const std::string& stem, std::set<std::string>& taken) {
    std::string name = stem;
    for (size_t n = taken.size(); !taken.insert(name).second; ++n)
      name = fmt::format("{}{}", stem, n);
    return name;
  }

  static int Resolve(int id, const Swaps& swaps) {
    while (swaps.contains(id)) id = swaps.at(id);
    return id;
  }

  // Only an operator is spelt with a bracket first.
  static std::string Bare(const std::string& text) {
    return text.starts_with('(') ? text.substr(1, text.size() - 2) : text;
  }

  std::vector<int> Uses(const Swaps& swaps) const {
    std::vector<int> uses(nodes_.size());
    for (const auto& [name, id] : roots_) ++uses[Resolve(id, swaps)];
    for (size_t id = nodes_.size(); id-- > 0;) {
      if (uses[id] == 0) continue;
      for (const int child : nodes_[id].children) ++uses[Resolve(child, swaps)];
    }
    return uses;
  }

  static std::string Spell(const Node& node, const std::vector<std::string>& spelt,
                           const Swaps& swaps) {
    std::vector<std::string> parts;
    for (size_t i = 0; i < node.children.size(); ++i) {
      const std::string& part = spelt[Resolve(node.children[i], swaps)];
      const std::string keyword = node.keywords[i].empty() ? "" : node.keywords[i] + "=";
      parts.push_back(node.kind == Kind::kOperator ? part : keyword + Bare(part));
    }
    const std::string& text = node.text;
    if (node.kind == Kind::kString) return '"' + text + '"';
    if (node.kind == Kind::kCall) return fmt::format("{}({})", text, absl::StrJoin(parts, ", "));
    if (node.kind == Kind::kLookUp) return fmt::format("{}[{}]", text, absl::StrJoin(parts, ", "));
    if (node.kind == Kind::kList) return fmt::format("[{}]", absl::StrJoin(parts, ", "));
    if (node.kind != Kind::kOperator) return text;
    if (parts.size() == 3) return fmt::format("({} if {} else {})", parts[1], parts[0], parts[2]);
    if (parts.size() == 2) return fmt::format("({} {} {})", parts[0], text, parts[1]);
    return fmt::format("({}{}{})", text, text == "not" ? " " : "", parts[0]);
  }

  std::vector<Node> nodes_;
  // A mod's one root has no name.
  std::vector<std::pair<std::string, int>> roots_;
  std::set<std::string> taken_;
  bool in_place_ = false;
};

std::vector<Code> ReadCode(const Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  std::vector<Code> all;
  if (request.has_source()) return all;
  for (const std::string& text : CodeOf(request)) all.emplace_back(text, request);
  return all;
}

struct Swap {
  size_t field;
  int node;
  int replacement;
};

Edits Offer(const Repro& repro, std::vector<Code> codes, std::vector<Swap> swaps, bool combine) {
  const size_t count = swaps.size();
  const auto make = [&repro, codes = std::move(codes), swaps = std::move(swaps)](size_t begin,
                                                                                 size_t end) {
    std::map<size_t, Code::Swaps> by_field;
    for (size_t i = begin; i < end; ++i)
      by_field[swaps[i].field][swaps[i].node] = swaps[i].replacement;
    Repro candidate = repro;
    std::vector<std::string> fields = CodeOf(repro.record.request());
    for (const auto& [field, own] : by_field) fields[field] = codes[field].Write(own);
    SetCode(fields, *candidate.record.mutable_request());
    return candidate;
  };
  return {count, make, combine};
}

// How late a value is made: operations by their order, then names, and then literals.
int Lateness(const Code& code, int id) {
  return !code[id].children.empty() ? id + 2 : code[id].kind == Kind::kName;
}

}  // namespace

size_t CountOperations(const Repro& repro) {
  size_t count = 0;
  for (const Code& code : ReadCode(repro)) count += code.Operations().size();
  return count;
}

// Each operation gives way to its latest argument, so that a chain stays a chain.
Edits BypassOperations(const Repro& repro) {
  std::vector<Code> codes = ReadCode(repro);
  std::vector<Swap> swaps;
  for (size_t field = 0; field < codes.size(); ++field) {
    const Code& code = codes[field];
    for (const int id : code.Operations()) {
      const auto lateness = [&](int child) { return Lateness(code, child); };
      swaps.push_back({field, id, std::ranges::max(code[id].children, {}, lateness)});
    }
  }
  return Offer(repro, std::move(codes), std::move(swaps), true);
}

// By any one of its arguments, by a name that it is computed from, or by 1.
Edits ReplaceOperations(const Repro& repro) {
  std::vector<Code> codes = ReadCode(repro);
  std::vector<Swap> swaps;
  for (size_t field = 0; field < codes.size(); ++field) {
    Code& code = codes[field];
    const int one = code.Add(Kind::kInteger, "1");
    for (const int id : code.Operations()) {
      int leaf = id;
      while (!code[leaf].children.empty()) {
        leaf = std::ranges::max(code[leaf].children, {}, [&](int i) { return Lateness(code, i); });
      }
      swaps.push_back({field, id, leaf});
      for (const int child : code[id].children) {
        if (Lateness(code, child) > 0) swaps.push_back({field, id, child});
      }
      swaps.push_back({field, id, one});
    }
  }
  return Offer(repro, std::move(codes), std::move(swaps), false);
}

Edits BakeOperations(const Repro& repro, std::function<absl::StatusOr<Repro>(Repro)> compute) {
  const v1::CompileKernelRequest& request = repro.record.request();
  const std::optional<v1::CompileKernelRequest> form = tools::ToolsFor(request).Probe(request);
  if (!form) return {};
  const Code original = ReadCode(repro)[0];
  const std::vector<int> operations = original.Operations();
  const auto make = [&repro, form = *form, original, operations, compute = std::move(compute)](
                        size_t index, size_t) -> std::optional<Repro> {
    Code code = original;
    const std::string name = code.FreshName("baked");
    Code part = code;
    part.SetOnlyOutput(name, operations[index]);
    Repro probe = repro;
    v1::CompileKernelRequest& asked = *probe.record.mutable_request();
    asked = form;
    SetCode(std::array{part.Write({})}, asked);
    SetOutputNames({&name, 1}, asked);
    // An output that was passed would now be taken for an input.
    for (int i = asked.tensors_size(); i-- > 0;) {
      if (!repro.Find(client::repro::InputName(asked.tensors(i).name()))) {
        asked.mutable_tensors()->DeleteSubrange(i, 1);
      }
    }
    Tidy(probe);
    absl::StatusOr<Repro> computed = compute(std::move(probe));
    if (!computed.ok()) return std::nullopt;

    Repro candidate = repro;
    v1::CompileKernelRequest& changed = *candidate.record.mutable_request();
    *changed.add_tensors() = *FindTensor(computed->record.request(), name);
    candidate.attachments[client::repro::InputName(name)] =
        computed->attachments[client::repro::ResultName(name)];
    const int input = code.Add(Kind::kName, name);
    SetCode(std::array{code.Write({{operations[index], input}})}, changed);
    return candidate;
  };
  return {operations.size(), make};
}

}  // namespace kcd::cli
