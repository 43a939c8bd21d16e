#include "tests/kernels/ptx/program.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

namespace kcd::test::ptx {
namespace {

using Kind = Instruction::Kind;

Kind KindOf(const Opcode& opcode) {
  static const std::map<std::string, Kind> kKinds = {
      {"ld", Kind::kLoad},      {"st", Kind::kStore},
      {"atom", Kind::kAtomic},  {"red", Kind::kAtomic},
      {"shfl", Kind::kShuffle}, {"bar", Kind::kBarrier},
      {"bra", Kind::kBranch},   {"call", Kind::kCall},
      {"ret", Kind::kReturn},   {"griddepcontrol", Kind::kNothing}};
  if (opcode.name == "cvta") return opcode.Has("to") ? Kind::kFromGeneric : Kind::kToGeneric;
  return kKinds.contains(opcode.name) ? kKinds.at(opcode.name) : Kind::kCompute;
}

class Parser {
 public:
  Parser(std::string_view text, Program& program) : rest_(text), program_(program) {
    uint64_t special = 0;
    for (const char* name : {"%tid.x", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y"}) {
      scopes_[0].names[name] = {Operand::Kind::kSpecial, special++};
    }
    Advance();
  }

  void ReadModule() {
    while (!token_.empty()) {
      if (Accept(".entry") || Accept(".func")) {
        ReadFunction();
      } else if (token_ == ".shared" || token_ == ".global" || token_ == ".const") {
        ReadTable();
      } else if (!Accept(".visible") && !Accept(".extern") && !Accept(".weak")) {
        Fail("a declaration");
      }
    }
  }

 private:
  struct Scope {
    std::map<std::string, Operand, std::less<>> names;
    // The first register and the count of each declaration like `%r<9>`.
    std::map<std::string, std::pair<size_t, size_t>, std::less<>> families;
    std::map<std::string, size_t> labels;
    // The branches in it that have not found their labels.
    std::vector<size_t> branches;
    // The registers in use.
    size_t registers = 0;
  };

  // A word, or one other character.
  std::string Advance() {
    const auto in_word = [](char c) {
      return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
             std::string_view("_%$.").find(c) != std::string_view::npos;
    };
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
    const size_t length = std::ranges::find_if_not(rest_, in_word) - rest_.begin();
    const std::string_view next = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(next.size());
    return std::string(std::exchange(token_, next));
  }

  bool Accept(std::string_view token) { return token_ == token && (Advance(), true); }

  void Expect(std::string_view token) {
    if (!Accept(token)) Fail(token);
  }

  [[noreturn]] void Fail(std::string_view wanted) const {
    throw std::runtime_error(fmt::format("expected {} at: {}{:.80}", wanted, token_, rest_));
  }

  uint64_t ReadNumber() {
    if (Accept("-")) return -ReadNumber();
    const std::string text = Advance();
    const bool is_float = text.starts_with("0f") || text.starts_with("0F") ||
                          text.starts_with("0d") || text.starts_with("0D");
    return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  struct Declaration {
    std::string name;
    size_t element_bytes = 0;
    size_t count = 1;
  };

  // From its state space on.
  Declaration ReadDeclaration() {
    Advance();
    if (Accept(".align")) Advance();
    Declaration variable = {.element_bytes = Opcode(Advance()).types.at(0).bits / size_t{8}};
    variable.name = Advance();
    if (Accept("[")) {
      variable.count = token_ == "]" ? 0 : ReadNumber();
      Expect("]");
    }
    return variable;
  }

  void ReadTable() {
    const bool shared = token_ == ".shared";
    const auto [name, element_bytes, count] = ReadDeclaration();
    if (shared && count != 0) Fail("dynamic shared memory");
    std::string& bytes = program_.tables[name];
    if (Accept("=")) {
      while (Accept("{") || Accept(",")) {
        const uint64_t element = ReadNumber();
        bytes.append(reinterpret_cast<const char*>(&element), element_bytes);
      }
      Expect("}");
    }
    Expect(";");
    bytes.resize(element_bytes * count);
    scopes_[0].names[name] = {.value = shared ? 0 : reinterpret_cast<uint64_t>(bytes.data())};
  }

  Function::Variable ReadVariable() {
    const auto [name, element_bytes, count] = ReadDeclaration();
    const Function::Variable variable = {function_.frame_bytes, element_bytes * count};
    function_.frame_bytes += (variable.bytes + 15) / 16 * 16;
    scopes_.back().names[name] = {Operand::Kind::kInFrame, variable.offset};
    return variable;
  }

  void ReadParameters() {
    if (!Accept("(")) return;
    while (!Accept(")")) {
      function_.parameters.push_back(ReadVariable());
      Accept(",");
    }
  }

  void ReadFunction() {
    function_ = {};
    scopes_.emplace_back();
    ReadParameters();
    const std::string name = Advance();
    ReadParameters();
    while (token_ != "{" && token_ != ";") Advance();
    if (!Accept(";")) {
      ReadStatement();
      if (!scopes_.back().branches.empty()) Fail("every label to be defined");
      program_.functions[name] = std::move(function_);
    }
    scopes_.pop_back();
  }

  void ReadBlock() {
    scopes_.push_back({.registers = scopes_.back().registers});
    while (!Accept("}")) ReadStatement();
    const Scope ended = std::move(scopes_.back());
    scopes_.pop_back();
    for (const size_t at : ended.branches) {
      Instruction& branch = function_.body[at];
      if (ended.labels.contains(branch.target)) {
        branch.place = ended.labels.at(branch.target);
      } else {
        scopes_.back().branches.push_back(at);
      }
    }
  }

  void ReadRegisters() {
    Scope& scope = scopes_.back();
    do {
      const std::string name = Advance();
      if (Accept("<")) {
        scope.families[name] = {scope.registers, ReadNumber()};
        scope.registers += scope.families[name].second;
        Expect(">");
      } else {
        scope.names[name] = {Operand::Kind::kRegister, scope.registers++};
      }
    } while (Accept(","));
    function_.registers = std::max(function_.registers, scope.registers);
  }

  void ReadStatement() {
    if (Accept("{")) return ReadBlock();
    if (token_.starts_with(".reg")) {
      if (Advance() == ".reg") Advance();
      ReadRegisters();
    } else if (token_ == ".param" || token_ == ".local") {
      ReadVariable();
    } else if (Accept(".pragma")) {
      while (token_ != ";") Advance();
    } else if (rest_.starts_with(':')) {
      scopes_.back().labels[Advance()] = function_.body.size();
      return Expect(":");
    } else {
      function_.body.push_back(ReadInstruction());
    }
    Expect(";");
  }

  std::optional<Operand> Find(std::string_view name) const {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->names.find(name); found != scope->names.end())
        return found->second;
      const auto family = scope->families.find(name.substr(0, digits));
      if (family == scope->families.end() || digits == name.size()) continue;
      const auto [first, count] = family->second;
      const size_t number = std::stoul(std::string(name.substr(digits)));
      if (number < count) return Operand{Operand::Kind::kRegister, first + number};
    }
    return std::nullopt;
  }

  Operand ReadOperand() {
    if (token_ == "-" || std::isdigit(static_cast<unsigned char>(token_[0])) != 0)
      return {.value = ReadNumber()};
    if (Accept("_")) return {};
    const bool is_address = Accept("[");
    const bool negated = Accept("!");
    std::optional<Operand> operand = Find(token_);
    if (!operand) Fail("a name that is declared");
    Advance();
    operand->negated = negated;
    if (Accept("+")) operand->offset = static_cast<int64_t>(ReadNumber());
    if (is_address) Expect("]");
    return *operand;
  }

  // One operand, a vector or a list of them, or a result with its predicate.
  void ReadOperands(std::vector<Operand>& into) {
    const bool several = Accept("{") || Accept("(");
    do {
      into.push_back(ReadOperand());
    } while (Accept(several ? "," : "|"));
    if (several) Advance();
  }

  Instruction ReadInstruction() {
    Instruction instruction;
    if (Accept("@")) instruction.guard = ReadOperand();
    const Opcode& opcode = instruction.opcode = Opcode(Advance());
    Kind& kind = instruction.kind = KindOf(opcode);
    const bool has_result = kind == Kind::kCall
                                ? token_ == "("
                                : kind != Kind::kStore && kind != Kind::kBranch &&
                                      kind != Kind::kBarrier && opcode.name != "red";
    if (has_result && token_ != ";") ReadOperands(instruction.outputs);
    Accept(",");
    if (kind == Kind::kBranch || kind == Kind::kCall) instruction.target = Advance();
    if (kind == Kind::kBranch) scopes_.back().branches.push_back(function_.body.size());
    while (Accept(","), token_ != ";") ReadOperands(instruction.inputs);

    if (opcode.name == "mov" && instruction.inputs.size() > 1) kind = Kind::kPack;
    if (opcode.name == "mov" && instruction.outputs.size() > 1) kind = Kind::kUnpack;
    if (kind == Kind::kCompute && instruction.outputs.size() != 1) Fail("one result");
    if (kind == Kind::kCompute || kind == Kind::kAtomic)
      instruction.operation = OperationOf(opcode);
    return instruction;
  }

  std::string_view token_;
  std::string_view rest_;
  Program& program_;
  std::vector<Scope> scopes_{1};
  Function function_;
};

}  // namespace

Program::Program(std::string_view text) { Parser(text, *this).ReadModule(); }

}  // namespace kcd::test::ptx
