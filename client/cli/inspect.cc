#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/sha256.h"
#include "base/text.h"
#include "client/cli/bundle/commands.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"
#include "client/cpp/runtime/operands.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/bundle_file.h"
#include "proto/support/target.h"

namespace kcd::cli {
namespace {

namespace fs = std::filesystem;
using v1::Value;

// Writes a plan's values as formulas. A long one is named by its index, as v12.
class Formulas {
 public:
  explicit Formulas(const v1::LaunchPlan& plan) : plan_(plan) {
    constexpr size_t kLongest = 60;
    for (const Value& value : plan.values()) {
      Formula formula = Write(value);
      if (formula.text.size() > kLongest) formula = {fmt::format("v{}", formulas_.size())};
      formulas_.push_back(std::move(formula));
    }
  }

  const std::string& operator[](uint32_t index) const { return formulas_[index].text; }

  std::string List(const google::protobuf::RepeatedField<uint32_t>& indices) const {
    return absl::StrJoin(indices, ", ", [&](std::string* out, uint32_t i) { *out += (*this)[i]; });
  }

 private:
  struct Formula {
    std::string text;
    bool infix = false;
  };

  Formula Write(const Value& value) const {
    static const std::map<Value::Op, std::string_view> kOperators = {
        {Value::OP_ADD, "+"},     {Value::OP_SUBTRACT, "-"}, {Value::OP_MULTIPLY, "*"},
        {Value::OP_DIVIDE, "//"}, {Value::OP_MODULO, "%"},   {Value::OP_EQUAL, "=="},
        {Value::OP_LESS, "<"}};
    if (const auto found = kOperators.find(value.op()); found != kOperators.end()) {
      const auto side = [&](int i) {
        const Formula& formula = formulas_[value.args(i)];
        return formula.infix ? fmt::format("({})", formula.text) : formula.text;
      };
      return {fmt::format("{} {} {}", side(0), found->second, side(1)), true};
    }
    const std::string name = absl::AsciiStrToLower(Value::Op_Name(value.op()).substr(3));
    const auto operand = static_cast<int>(value.operand());
    switch (value.op()) {
      case Value::OP_CONSTANT:
        return {std::to_string(value.constant())};
      case Value::OP_SIZE:
      case Value::OP_STRIDE:
        return {fmt::format("{}.{}({})", plan_.tensors(operand).name(), name, value.dim())};
      case Value::OP_SCALAR:
        return {plan_.scalars(operand).name()};
      case Value::OP_SM_COUNT:
        return {name};
      default:
        return {fmt::format("{}({})", name, List(value.args()))};
    }
  }

  const v1::LaunchPlan& plan_;
  std::vector<Formula> formulas_;
};

template <class... Args>
void Item(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("  {}\n", Printable(fmt::format(format, std::forward<Args>(args)...)));
}

void Heading(std::string_view title, int items) {
  if (items > 0) fmt::print("\n{}\n", title);
}

void PrintSignature(const v1::LaunchPlan& plan, const Formulas& formulas) {
  Heading("signature", plan.tensors_size() + plan.scalars_size());
  for (const v1::TensorOperand& tensor : plan.tensors()) {
    const bool output = client::IsAllocatable(tensor);
    Item("{:<6} {}: {}, rank {}, aligned to {}{}",
         output                      ? "out"
         : client::IsWritten(tensor) ? "in/out"
                                     : "in",
         tensor.name(), tensor.dtype(), tensor.rank(), tensor.alignment(),
         output ? fmt::format(", shape [{}]", formulas.List(tensor.sizes())) : "");
  }
  for (const v1::ScalarOperand& scalar : plan.scalars()) {
    Item("scalar {}: {}{}", scalar.name(), scalar.dtype(),
         scalar.has_default_value() ? fmt::format(" = {}", scalar.default_value()) : "");
  }
}

void PrintGuards(const v1::LaunchPlan& plan, const Formulas& formulas) {
  Heading("guards", plan.guards_size());
  for (const v1::Guard& guard : plan.guards()) {
    std::string message;
    std::string_view rest = guard.message();
    for (const uint32_t arg : guard.message_args()) {
      const size_t hole = rest.find("{}");
      if (hole == std::string_view::npos) break;
      message += fmt::format("{}{{{}}}", rest.substr(0, hole), formulas[arg]);
      rest.remove_prefix(hole + 2);
    }
    Item("{}: {}{}", guard.kind() == v1::Guard::KIND_INVALID ? "refuses" : "assumes", message,
         rest);
  }
  Heading("faults", plan.faults_size());
  for (const std::string& fault : plan.faults()) Item("{}", fault);
}

void PrintSteps(const v1::Artifact& artifact, const Formulas& formulas) {
  const v1::LaunchPlan& plan = artifact.plan();
  Heading("steps", 1);
  Item("workspace of {} bytes", formulas[plan.workspace_bytes()]);
  for (const v1::Step& step : plan.steps()) {
    if (step.has_fill()) {
      const v1::Address& address = step.fill().address();
      Item("fill {} words of {} with {:#x}", formulas[step.fill().words()],
           address.has_tensor()  ? plan.tensors(static_cast<int>(address.tensor())).name()
           : address.workspace() ? "the workspace"
                                 : "the fault word",
           step.fill().pattern());
      continue;
    }
    const v1::Launch& launch = step.launch();
    Item("launch {} of {}: grid ({}), block ({}){}, {} shared bytes{}", launch.symbol(),
         artifact.modules(static_cast<int>(launch.module())).name(), formulas.List(launch.grid()),
         formulas.List(launch.block()),
         launch.cluster().empty() ? ""
                                  : fmt::format(", cluster ({})", formulas.List(launch.cluster())),
         formulas[launch.shared_bytes()], launch.may_start_early() ? ", may start early" : "");
  }
}

bool IsForHost(const v1::Artifact& artifact) { return ParseTarget(artifact.target())->IsHost(); }

std::string ImageName(const v1::Artifact& artifact, const v1::Module& module) {
  if (module.inputs().ptx()) return module.name() + ".ptx";
  return module.name() + (IsForHost(artifact) ? ".so" : ".cubin");
}

void Print(const v1::Artifact& artifact, std::string_view sha256) {
  const v1::Provenance& provenance = artifact.provenance();
  fmt::print(
      "{}\nsha256 {}\n",
      Printable(fmt::format("for {}, plan version {}, made by kcd {} with {} {}", artifact.target(),
                            artifact.plan_version(), provenance.kcd_version(),
                            provenance.compiler().name(), provenance.compiler().version())),
      sha256);
  const Formulas formulas(artifact.plan());
  PrintSignature(artifact.plan(), formulas);
  PrintGuards(artifact.plan(), formulas);
  PrintSteps(artifact, formulas);

  Heading("resources", artifact.modules_size());
  for (const v1::Module& module : artifact.modules()) {
    Item("{}: {}", ImageName(artifact, module), FormatBytes(module.image().size()));
    for (const v1::LoweredName& name : module.lowered_names()) {
      Item("  {} is {}", name.expression(), name.symbol());
    }
    for (const v1::KernelResources& kernel : module.kernels()) {
      Item(
          "  {}: {} registers; bytes of stack {}, spill stores {}, spill loads {}, static shared "
          "{}",
          kernel.symbol(), kernel.registers(), kernel.stack_bytes(), kernel.spill_store_bytes(),
          kernel.spill_load_bytes(), kernel.static_shared_bytes());
    }
  }
  Heading("settings", provenance.settings_size());
  for (const v1::Setting& setting : provenance.settings()) {
    Item("{}: {}", setting.name(), setting.value());
  }
}

absl::Status Dump(const v1::Artifact& artifact, const fs::path& folder) {
  std::vector<std::pair<fs::path, std::string_view>> files;
  for (const v1::Module& module : artifact.modules()) {
    files.emplace_back(ImageName(artifact, module), module.image());
    files.emplace_back(module.name() + (IsForHost(artifact) ? ".cc" : ".cu"),
                       module.inputs().source().text());
    files.emplace_back(module.name() + ".log", module.log());
    if (const std::string& ptx = module.inputs().assembly().ptx(); !ptx.empty()) {
      files.emplace_back(module.name() + ".ptx", ptx);
    }
    const auto add_header = [&](const std::string& given, std::string_view text) {
      const fs::path name = fs::path(given).lexically_normal();
      if (name.empty() || name.is_absolute() || *name.begin() == ".." ||
          given.find('\0') != std::string::npos) {
        Warn(folder.native(),
             fmt::format("left out the header {}, which lies outside", Quoted(given)));
        return;
      }
      files.emplace_back(fs::path(module.name() + ".include") / name, text);
    };
    for (const v1::SourceFile& header : module.inputs().headers()) {
      add_header(header.name(), header.text());
    }
    for (const v1::SourceFile& part : module.inputs().assembly().parts()) {
      add_header(part.name(), part.text());
    }
    for (const v1::TreeFile& file : module.inputs().tree().files()) {
      if (file.link().empty()) add_header(file.path(), file.text());
    }
  }
  for (const auto& [name, bytes] : files) {
    const fs::path path = folder / name;
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    if (error) return ErrnoStatus(error.value(), path.parent_path().native());
    KCD_RETURN_IF_ERROR(WriteFileAtomically(path, bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Inspect(const InspectOptions& options) {
  KCD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(options.file, kMaxArtifactBytes));
  if (LooksLikeBundle(bytes)) {
    const absl::StatusOr<v1::Bundle> bundle = DecodeBundle(bytes);
    KCD_RETURN_IF_ERROR(At(Printable(options.file), bundle.status()));
    return InspectBundle(*bundle, options);
  }
  absl::StatusOr<v1::Artifact> artifact = client::DecodeAndCheck(bytes);
  KCD_RETURN_IF_ERROR(At(Printable(options.file), artifact.status()));
  if (!options.dump.empty()) KCD_RETURN_IF_ERROR(Dump(*artifact, options.dump));

  const std::string sha256 = Hex(Sha256Of(bytes));
  if (!options.json) {
    Print(*artifact, sha256);
    return absl::OkStatus();
  }
  for (v1::Module& module : *artifact->mutable_modules()) module.clear_inputs();
  fmt::print("{}\n", JsonLine({{"sha256", sha256}}, &*artifact));
  return absl::OkStatus();
}

}  // namespace kcd::cli
