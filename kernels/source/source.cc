#include "kernels/source/source.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "kernels/expr/source.h"
#include "kernels/source/launch.h"
#include "kernels/source/options.h"
#include "kernels/source/tree.h"
#include "proto/support/source_tree.h"

namespace kcd::source {
namespace {

constexpr int kMaxHeaders = 10'000;
constexpr int kMaxTreeFiles = 20'000;
constexpr int kMaxListed = 1024;
constexpr size_t kMaxLineBytes = 4096;

// NVRTC pastes these into lines of source.
absl::Status CheckLine(std::string_view field, std::string_view text) {
  if (text.find_first_not_of(' ') == text.npos) {
    return InvalidArgument("{}: it is empty; fill it in", field);
  }
  if (text.size() > kMaxLineBytes || text.ends_with('\\') ||
      std::ranges::any_of(text, absl::ascii_iscntrl)) {
    return InvalidArgument("{}: {} must be one line of at most {} bytes", field, Quoted(text),
                           kMaxLineBytes);
  }
  return absl::OkStatus();
}

absl::Status CheckText(std::string_view field, std::string_view text) {
  const expr::Source place{field, text};
  if (const size_t zero = text.find('\0'); zero != text.npos) {
    return place.Error(zero, "the compiler would stop at this zero byte; remove it");
  }
  return absl::OkStatus();
}

absl::Status CheckCount(std::string_view field, int count, int most) {
  if (count <= most) return absl::OkStatus();
  return InvalidArgument("{}: there are {}, past the limit of {}; split the source", field, count,
                         most);
}

// In the order of their names, since the order in the request means nothing.
absl::Status AddHeaders(const v1::Source& source, v1::ModuleInputs& inputs) {
  KCD_RETURN_IF_ERROR(CheckCount("source.headers", source.headers_size(), kMaxHeaders));
  std::set<std::string_view> names;
  for (const v1::Header& header : source.headers()) {
    const std::string field = fmt::format("source.headers[{}]", names.size());
    KCD_RETURN_IF_ERROR(CheckLine(field + ".name", header.name()));
    KCD_RETURN_IF_ERROR(CheckText(Printable(header.name()), header.text()));
    if (!names.insert(header.name()).second) {
      return InvalidArgument("{}: the name {} is used twice; rename one", field,
                             Quoted(header.name()));
    }
    v1::SourceFile& file = *inputs.add_headers();
    file.set_name(header.name());
    file.set_text(header.text());
  }
  std::sort(inputs.mutable_headers()->pointer_begin(), inputs.mutable_headers()->pointer_end(),
            [](const auto* a, const auto* b) { return a->name() < b->name(); });
  return absl::OkStatus();
}

absl::Status AddTree(const v1::Source& source, v1::ModuleInputs& inputs) {
  const v1::SourceTree& tree = source.tree();
  KCD_RETURN_IF_ERROR(CheckCount("source.tree.files", tree.files_size(), kMaxTreeFiles));
  constexpr std::string_view kFolders = "source.tree.include_folders";
  KCD_RETURN_IF_ERROR(CheckCount(kFolders, tree.include_folders_size(), kMaxListed));
  for (int i = 0; i < tree.include_folders_size(); ++i) {
    KCD_RETURN_IF_ERROR(CheckLine(fmt::format("{}[{}]", kFolders, i), tree.include_folders(i)));
  }
  if (tree.latin1_code() && !FitsLatin1(source.code())) {
    return InvalidArgument("source.code: it has a character past U+00FF; leave out `latin1_code`");
  }
  KCD_ASSIGN_OR_RETURN(*inputs.mutable_tree(), ReadTree(tree));
  return absl::OkStatus();
}

absl::Status AddNameExpression(std::string_view field, const std::string& expression,
                               v1::ModuleInputs& inputs) {
  KCD_RETURN_IF_ERROR(CheckLine(field, expression));
  if (std::ranges::count(inputs.name_expressions(), expression) == 0) {
    inputs.add_name_expressions(expression);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ModuleInputs> ReadInputs(const v1::Source& source) {
  if (source.code().find_first_not_of(" \t\r\n") == std::string::npos) {
    return InvalidArgument("source.code: it is empty; give it CUDA C++");
  }
  const std::string name = source.name().empty() ? std::string(kDefaultSourceName) : source.name();
  KCD_RETURN_IF_ERROR(CheckLine("source.name", name));
  if (name.find_first_of("/\\\"") != name.npos || name.starts_with('-')) {
    return InvalidArgument("source.name: {} must be a plain file name, such as kernel.cu",
                           Quoted(name));
  }
  KCD_RETURN_IF_ERROR(CheckText("source.code", source.code()));
  v1::ModuleInputs inputs;
  inputs.mutable_source()->set_name(name);
  inputs.mutable_source()->set_text(source.code());
  inputs.set_ptx(source.ptx());
  KCD_RETURN_IF_ERROR(AddHeaders(source, inputs));
  if (source.has_tree()) KCD_RETURN_IF_ERROR(AddTree(source, inputs));

  KCD_RETURN_IF_ERROR(CheckCount("source.options", source.options_size(), kMaxListed));
  for (const std::string& option : source.options()) {
    const std::string field = fmt::format("source.options[{}]", inputs.options_size());
    KCD_RETURN_IF_ERROR(CheckLine(field, option));
    KCD_RETURN_IF_ERROR(At(field, CheckOption(option)));
    inputs.add_options(option);
  }
  const auto& expressions = source.name_expressions();
  KCD_RETURN_IF_ERROR(CheckCount("source.name_expressions", expressions.size(), kMaxListed));
  for (int i = 0; i < expressions.size(); ++i) {
    KCD_RETURN_IF_ERROR(
        AddNameExpression(fmt::format("source.name_expressions[{}]", i), expressions[i], inputs));
  }
  if (source.has_launch()) {
    KCD_RETURN_IF_ERROR(
        AddNameExpression("source.launch.kernel", source.launch().kernel(), inputs));
  }
  return inputs;
}

}  // namespace

absl::StatusOr<PlannedKernel> PlanSource(const v1::Source& source, const Operands& operands,
                                         const Target& target) {
  KCD_ASSIGN_OR_RETURN(v1::ModuleInputs inputs, ReadInputs(source));
  if (!source.has_launch() && !(operands.tensors.empty() && operands.scalars.empty())) {
    return InvalidArgument(
        "source: nothing says how to pass the tensors and scalars; add `launch`, or remove them");
  }
  KCD_ASSIGN_OR_RETURN(PlannedKernel planned,
                       source.has_launch() ? PlanLaunch(source.launch(), operands, target, inputs)
                                           : PlanBuilder(target).Finish());
  v1::Module& module = *planned.artifact.add_modules();
  module.set_name("source");
  *module.mutable_inputs() = std::move(inputs);
  return planned;
}

void FillInSymbol(v1::Artifact& artifact) {
  for (v1::Step& step : *artifact.mutable_plan()->mutable_steps()) {
    const auto& names = artifact.modules(0).lowered_names();
    const auto name =
        std::ranges::find(names, step.launch().symbol(), &v1::LoweredName::expression);
    if (name != names.end()) step.mutable_launch()->set_symbol(name->symbol());
  }
}

}  // namespace kcd::source
