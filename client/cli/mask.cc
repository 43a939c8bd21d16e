#include <algorithm>
#include <bit>

#include "base/text.h"
#include "client/cli/block_survey.h"
#include "client/cli/commands.h"
#include "client/cli/support/assignments.h"
#include "kernels/expr/interpreter.h"
#include "kernels/tools/tools.h"
#include "proto/support/request_file.h"

namespace kcd::cli {
namespace {

constexpr int64_t kMaxLength = int64_t{1} << 30;
// Each cell is two characters wide, which makes it about square.
constexpr int64_t kMostCells = 32;

absl::Status Check(const tools::MaskProblem& problem, const MaskOptions& options) {
  const auto [batch, heads, queries, keys] = problem.shape;
  if (std::min(queries, keys) < 1 || std::max(queries, keys) > kMaxLength) {
    return InvalidArgument("there are {} queries and {} keys; a drawing needs 1 to {} of each",
                           queries, keys, kMaxLength);
  }
  if (options.batch < 0 || options.batch >= batch || options.head < 0 || options.head >= heads) {
    return InvalidArgument("there is no --batch {} --head {} in a batch of {} with {} heads",
                           options.batch, options.head, batch, heads);
  }
  const auto bad = [](uint32_t size) { return size % 16 != 0 || size < 16 || size > 8192; };
  if (problem.block_size.size() > 2 || std::ranges::any_of(problem.block_size, bad)) {
    return InvalidArgument("block_size must be one or two multiples of 16, from 16 to 8192");
  }
  return absl::OkStatus();
}

absl::Status AddTensors(const v1::CompileKernelRequest& request, const expr::Program& program,
                        const MaskOptions& options, expr::Scope& scope, Mask& mask) {
  std::vector<std::string> names;
  for (const v1::Tensor& tensor : request.tensors()) names.push_back(tensor.name());
  KCD_ASSIGN_OR_RETURN(const Assignments files, ParseAssignments("--in", options.inputs, names));
  for (const v1::Tensor& tensor : request.tensors()) {
    KCD_ASSIGN_OR_RETURN(const DType dtype, ParseDType(tensor.dtype()));
    Array& array = mask.tensors.emplace_back();
    if (const auto file = files.find(tensor.name()); file != files.end()) {
      KCD_ASSIGN_OR_RETURN(array, ReadArray(file->second, dtype));
      if (std::ssize(array.sizes) != tensor.shape_size()) {
        return InvalidArgument("{} has shape {}, but {} has {} dimensions", Printable(file->second),
                               client::FormatSizes(array.sizes), Quoted(tensor.name()),
                               tensor.shape_size());
      }
    } else if (program.Reads(tensor.name()) || program.LooksUp(tensor.name())) {
      return InvalidArgument("the mask reads `{0}`; pass --in {0}=FILE.npy", tensor.name());
    }
    const expr::TableLayout layout = {.empty = array.bytes.empty()};
    scope.tensors.push_back({.name = tensor.name(),
                             .operand = static_cast<int>(scope.tensors.size()),
                             .dtype = dtype,
                             .rank = tensor.shape_size(),
                             .layout = [layout] { return layout; }});
  }
  return absl::OkStatus();
}

absl::Status AddScalars(const v1::CompileKernelRequest& request, const expr::Program& program,
                        const MaskOptions& options, expr::Scope& scope, Mask& mask) {
  std::vector<std::string> names;
  for (const v1::Scalar& scalar : request.scalars()) names.push_back(scalar.name());
  KCD_ASSIGN_OR_RETURN(const Assignments given,
                       ParseAssignments("--scalar", options.scalars, names));
  for (const v1::Scalar& scalar : request.scalars()) {
    KCD_ASSIGN_OR_RETURN(const DType dtype, ParseDType(scalar.dtype()));
    client::Number number = scalar.value();
    if (const auto text = given.find(scalar.name()); text != given.end()) {
      KCD_ASSIGN_OR_RETURN(number, ParseNumber(scalar.name(), text->second));
    } else if (!scalar.has_value() && program.Reads(scalar.name())) {
      return InvalidArgument("the mask reads `{0}`; pass --scalar {0}=VALUE", scalar.name());
    }
    v1::ScalarOperand operand;
    operand.set_name(scalar.name());
    operand.set_dtype(std::string(Name(dtype)));
    KCD_ASSIGN_OR_RETURN(const client::Word word, client::ScalarWord(operand, number));
    mask.scalars.push_back(
        IsFloat(dtype) ? expr::Convert({.f = std::bit_cast<double>(word)}, DType::kFloat64, dtype)
                       : expr::Number{.i = static_cast<int64_t>(word)});
    scope.scalars.push_back({scalar.name(), static_cast<int>(scope.scalars.size()), dtype});
  }
  return absl::OkStatus();
}

absl::Status CompileMask(const v1::CompileKernelRequest& request, expr::Source source,
                         const MaskOptions& options, Mask& mask) {
  if (source.text.find_first_not_of(" \t\r\n") == std::string::npos) source.text = "True";
  KCD_ASSIGN_OR_RETURN(const expr::Program program, expr::Parse(source));
  expr::Graph& graph = mask.graph;
  const expr::Range indices = {0, kMaxLength - 1};
  expr::Scope scope = {
      .variables = {{"b", graph.Int(DType::kInt32, options.batch)},
                    {"h", graph.Int(DType::kInt32, options.head)},
                    {"q_idx", graph.Variable(Mask::kQueryIndex, DType::kInt32, indices)},
                    {"kv_idx", graph.Variable(Mask::kKeyIndex, DType::kInt32, indices)}},
      .clamp_indices = request.clamp_indices()};
  KCD_RETURN_IF_ERROR(AddTensors(request, program, options, scope, mask));
  KCD_RETURN_IF_ERROR(AddScalars(request, program, options, scope, mask));
  expr::Compiler compiler(graph, scope);
  KCD_ASSIGN_OR_RETURN(mask.value, compiler.CompileExpression(program));
  mask.faults = compiler.faults();
  if (mask.value.dtype == DType::kBool) return absl::OkStatus();
  return source.Error(
      program.terms.back().offset,
      fmt::format("a mask mod must give a bool, and this gives {}; compare it, as in `x != 0`",
                  Name(mask.value.dtype)));
}

void Draw(const Survey& survey) {
  const int64_t tall = (survey.rows + kMostCells - 1) / kMostCells;
  const int64_t wide = (survey.columns + kMostCells - 1) / kMostCells;
  for (int64_t top = 0; top < survey.rows; top += tall) {
    std::vector<uint8_t> cells((survey.columns + wide - 1) / wide);
    for (int64_t row = top; row < std::min(top + tall, survey.rows); ++row) {
      for (int64_t column = 0; column < survey.columns; ++column) {
        cells[column / wide] |= survey.blocks[row * survey.columns + column];
      }
    }
    std::string line;
    for (const uint8_t holds : cells)
      line += holds == kKept ? "██" : holds == kMasked ? " ·" : "░░";
    fmt::print("{}\n", line);
  }
}

absl::Status Show(const v1::CompileKernelRequest& request, const MaskOptions& options) {
  KCD_ASSIGN_OR_RETURN(tools::MaskProblem problem, tools::ToolsFor(request).ReadMask(request));
  KCD_RETURN_IF_ERROR(Check(problem, options));
  if (problem.block_size.empty()) problem.block_size = {128};
  Mask mask;
  KCD_RETURN_IF_ERROR(CompileMask(request, problem.mask_mod, options, mask));
  const Axis queries = {problem.shape[2], problem.block_size.front()};
  const Axis keys = {problem.shape[3], problem.block_size.back()};
  KCD_ASSIGN_OR_RETURN(const Survey survey, SurveyBlocks(mask, queries, keys));

  fmt::print("{} queries (down) x {} keys (across), in {} x {} blocks of {} x {}\n", queries.length,
             keys.length, queries.blocks(), keys.blocks(), queries.block, keys.block);
  Draw(survey);
  const auto share = [&](uint8_t holds) {
    return 100.0 * static_cast<double>(std::ranges::count(survey.blocks, holds)) /
           static_cast<double>(survey.blocks.size());
  };
  fmt::print("██ full {:.1f}%   ░░ partial {:.1f}%   sparsity {:.1f}%{}\n", share(kKept),
             share(kKept | kMasked), share(kMasked), survey.exact ? "" : "   (from a sample)");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<double> KeptShare(const v1::CompileKernelRequest& request,
                                 const MaskOptions& options) {
  KCD_ASSIGN_OR_RETURN(const tools::MaskProblem problem,
                       tools::ToolsFor(request).ReadMask(request));
  KCD_RETURN_IF_ERROR(Check(problem, options));
  Mask mask;
  KCD_RETURN_IF_ERROR(CompileMask(request, problem.mask_mod, options, mask));
  KCD_ASSIGN_OR_RETURN(const Survey survey,
                       SurveyBlocks(mask, {problem.shape[2], 1}, {problem.shape[3], 1}));
  return static_cast<double>(std::ranges::count(survey.blocks, kKept)) /
         static_cast<double>(survey.blocks.size());
}

absl::Status DrawMask(const MaskOptions& options) {
  KCD_ASSIGN_OR_RETURN(const v1::CompileKernelRequest request, ReadRequestFile(options.file));
  return At(Printable(options.file), Show(request, options));
}

}  // namespace kcd::cli
