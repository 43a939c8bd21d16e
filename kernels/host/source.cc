#include "kernels/host/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_split.h"
#include "kernels/host/loops.h"

namespace kcd::host {
namespace {

using expr::CType;
using expr::NodeId;
using pointwise::Folded;
using pointwise::Stream;

constexpr std::string_view kModule = R"({includes}
namespace kcd::host {{

{params}
{launch}
struct Shape {{
  enum : int {{ kRank = {rank}, kInnerRank = {inner_rank}, kRun = {run} }};
  enum : bool {{ kByRow = {by_row}, kStrips = {strips} }};
}};

extern "C" [[gnu::visibility("default")]]
void {symbol}(const void* const* parameters, int64 block) {{
  const Params& params = *static_cast<const Params*>(parameters[0]);
  const Launch& launch = *static_cast<const Launch*>(parameters[1]);
{before}  const int64 end = op::Min((block + 1) * params.tasks_per_block, launch.tasks);
  for (int64 number = block * params.tasks_per_block; number < end; ++number) {{
    const Task<Shape, Params> task(params, number);
{task}  }}
{after}}}

}}  // namespace kcd::host
)";

constexpr std::string_view kEachStep =
    R"(for (int64 step = task.first_step; step < task.end_step; ++step) {{
  const Run<Shape> run = task.Step(step);
  const int length = run.length;
{}}}
)";

constexpr std::string_view kFoldPass = R"({declare}if (params.parts > 1 && launch.pass > {pass}) {{
{join}}} else {{
{steps}  if (params.parts > 1) {{
{save}    continue;
  }}
}}
)";

// The size of the largest fold's state.
constexpr int kStateBytes = 16;

std::string Indented(const std::string& code, std::string_view indent = "  ") {
  std::string result;
  for (const auto line : absl::StrSplit(code, '\n', absl::SkipEmpty())) {
    result += fmt::format("{}{}\n", indent, std::string(line));
  }
  return result;
}

bool HasFaults(const pointwise::Body& body) {
  return !body.graph.IsZero(body.faults) || !body.graph.IsZero(body.reduced_faults);
}

// Stream i is t<i>, and fold i is f<i>.
class KernelWriter {
 public:
  KernelWriter(const pointwise::Body& body, const HostSchedule& schedule)
      : body_(body),
        graph_(body.graph),
        s_(schedule),
        scope_(body.graph, schedule.vectorised, !schedule.vectorised && body.NeedsPieces()) {}

  std::string Before() {
    scope_.Bind(body_.count, "count");
    return "const int64 count = params.count;\n" + scope_.Uniform(body_.Roots()) +
           (HasFaults(body_) ? "int32 faults = 0;\n" : "");
  }

  std::string Task() {
    const std::vector<NodeId> reduced = body_.ReducedRoots(s_.streams);
    std::string code;
    if (!body_.folds.empty() || !reduced.empty()) {
      code += "const Run<Shape> heads = task.Heads();\nconst int rows = heads.length;\n";
    }
    for (int pass = 0; pass < body_.Passes(); ++pass) code += FoldPass(pass);
    if (!reduced.empty()) {
      code += fmt::format("if (task.part == 0) {{\n{}}}\n", Indented(Outputs(reduced, true)));
    }
    const std::vector<NodeId> roots = body_.RootsOfPass(body_.Passes(), s_.streams);
    if (roots.empty()) return code;
    code += RowValues(roots);
    return code + fmt::format(kEachStep, Indented(Outputs(roots, false)));
  }

 private:
  std::string FoldPass(int pass) {
    const std::vector<NodeId> roots = body_.RootsOfPass(pass, s_.streams);
    const std::string row_values = RowValues(roots);
    std::vector<size_t> folds;
    for (size_t i = 0; i < body_.folds.size(); ++i) {
      if (body_.folds[i].pass == pass) folds.push_back(i);
    }
    // `line` takes a fold's number and its types.
    const auto each = [&](fmt::string_view line) {
      std::string lines;
      for (const size_t i : folds) {
        lines += fmt::format(fmt::runtime(line), i, body_.TypeOf(body_.folds[i]),
                             CType(graph_[body_.folds[i].input].dtype),
                             CType(graph_[body_.position].dtype));
      }
      return lines;
    };
    const auto add = [&](const expr::Emitter& emitter) {
      std::string lines;
      for (const size_t i : folds) {
        const Folded& fold = body_.folds[i];
        lines +=
            fmt::format("  f{}.Add(i, {}, {});\n", i, emitter.Ref(fold.input),
                        expr::Info(fold.kind).gives_position ? emitter.Ref(body_.position) : "0");
      }
      return lines;
    };
    const std::string step =
        Elements(roots, false, add) + each("f{0}.EndStep(length, step + 1 == task.end_step);\n");
    for (const size_t i : folds) {
      scope_.Bind(body_.folds[i].result, fmt::format("f{}.Result(i)", i));
    }
    return row_values +
           fmt::format(kFoldPass, fmt::arg("pass", pass),
                       fmt::arg("declare", each("Accumulator<Shape, {1}, {2}, {3}> f{0}(rows);\n")),
                       fmt::arg("join", each("  f{0}.Join(task, params.f{0});\n")),
                       fmt::arg("steps", Indented(fmt::format(kEachStep, Indented(step)))),
                       fmt::arg("save", each("    f{0}.Save(task, params.f{0});\n")));
  }

  // Works out once, ahead of a pass, what it needs that is the same all along a row.
  std::string RowValues(std::span<const NodeId> roots) {
    if (body_.folds.empty()) return "";
    std::vector<bool> varies(graph_.size());
    for (const size_t i : body_.StreamsOf(roots, s_.streams)) varies[body_.nodes[i]] = true;
    std::set<NodeId> wanted;
    const auto want = [&](NodeId id) {
      if (!varies[id] && graph_[id].depends_on != 0 && kept_.insert(id).second) wanted.insert(id);
    };
    for (const NodeId id : graph_.Reachable(roots)) {
      for (const NodeId arg : graph_[id].args()) varies[id] = varies[id] || varies[arg];
      if (varies[id]) std::ranges::for_each(graph_[id].args(), want);
    }
    std::ranges::for_each(roots, want);
    if (wanted.empty()) return "";

    const auto keep = [&](const expr::Emitter& emitter) {
      std::string lines;
      for (const NodeId id : wanted) lines += fmt::format("  r{}[i] = {};\n", id, emitter.Ref(id));
      return lines;
    };
    const std::string loops =
        scope_.Loops(std::vector<NodeId>(wanted.begin(), wanted.end()), "rows", keep);
    std::string buffers;
    for (const NodeId id : wanted) {
      buffers += fmt::format("{} r{}[{}];\n", CType(graph_[id].dtype), id, s_.by_row ? 1 : s_.run);
      scope_.Bind(id, fmt::format("r{}[{}]", id, s_.by_row ? "0" : "i"));
    }
    return fmt::format("{}{{\n{}}}\n", buffers, Indented(loops));
  }

  std::string Elements(std::span<const NodeId> roots, bool heads,
                       const LoopWriter::Sink& sink) const {
    LoopWriter scope = scope_;
    std::string code;
    for (const size_t i : body_.StreamsOf(roots, s_.streams)) {
      const std::string_view type = CType(graph_[body_.nodes[i]].dtype);
      const std::string_view run = heads ? "heads" : "run";
      code += DeclareBuffer(fmt::format("op::Bits<{}>", type), fmt::format("t{}_buffer", i));
      code += fmt::format("const auto* const t{0} = {1}, params.t{0}_strides, t{0}_buffer);\n", i,
                          s_.streams[i].tensor ? fmt::format("Read({}, params.t{}", run, i)
                                               : fmt::format("ReadOffsets({}", run));
      scope.Bind(body_.nodes[i], fmt::format("op::FromBits<{}>(t{}[i])", type, i));
    }
    return code + scope.Loops(roots, heads ? "rows" : "length", sink);
  }

  // Computes and stores the outputs that are reduced, or those that are not.
  std::string Outputs(std::span<const NodeId> roots, bool reduced) const {
    std::vector<size_t> outputs;
    std::string before;
    std::string after;
    for (size_t i = 0; i < s_.streams.size(); ++i) {
      if (!s_.streams[i].written || s_.streams[i].reduced != reduced) continue;
      outputs.push_back(i);
      const std::string place = fmt::format("{1}, params.t{0}, params.t{0}_strides, t{0}_buffer", i,
                                            reduced ? "heads" : "run");
      before += DeclareBuffer(fmt::format("op::Bits<{}>", CType(s_.streams[i].tensor->dtype)),
                              fmt::format("t{}_buffer", i));
      before += fmt::format("auto* const t{} = BeginWrite({});\n", i, place);
      after += fmt::format("EndWrite({});\n", place);
    }
    // An output may be an input, so all is read before anything is stored.
    const auto store = [&](const expr::Emitter& emitter) {
      std::string reads;
      std::string stores;
      for (const size_t i : outputs) {
        reads += fmt::format("  const auto o{} = ToBits<{}>({});\n", i,
                             CType(s_.streams[i].tensor->dtype), emitter.Ref(body_.nodes[i]));
        stores += fmt::format("  t{0}[i] = o{0};\n", i);
      }
      if (!graph_.IsZero(roots.back())) {
        reads += fmt::format("  faults |= {};\n", emitter.Ref(roots.back()));
      }
      return reads + stores;
    };
    return before + Elements(roots, reduced, store) + after;
  }

  const pointwise::Body& body_;
  const expr::Graph& graph_;
  const HostSchedule& s_;
  LoopWriter scope_;
  // The nodes that RowValues has worked out.
  std::set<NodeId> kept_;
};

void AddMembers(const pointwise::Body& body, const HostSchedule& s, ParameterStruct& params,
                PlanBuilder& plan) {
  params.Array("int64", "sizes", 8, s.sizes);
  params.Int64("inner_count", s.inner_count);
  params.Int64("groups", s.groups);
  params.Int64("steps", s.row_steps);
  params.Int64("parts", s.parts);
  params.Int64("tasks_per_block", s.tasks_per_block);
  for (size_t i = 0; i < s.streams.size(); ++i) {
    const Stream& stream = s.streams[i];
    params.Array("int64", fmt::format("t{}_strides", i), 8, stream.strides);
    if (stream.tensor == nullptr) continue;
    params.Pointer(fmt::format("{}*", CType(stream.tensor->dtype)), fmt::format("t{}", i),
                   plan.AddressOf(*stream.tensor));
  }
  const SymInt saved = Select(s.parts > 1, s.groups * s.parts, 0) * (s.by_row ? 1 : s.run);
  for (size_t i = 0; i < body.folds.size(); ++i) {
    params.Pointer("void*", fmt::format("f{}", i), plan.Workspace(saved * kStateBytes));
  }
  if (HasFaults(body)) params.Pointer("uint32*", "fault_word", plan.FaultWord());
}

}  // namespace

ParameterStruct LaunchParameter(int pass, SymInt tasks, PlanBuilder& plan) {
  ParameterStruct launch(plan, "Launch");
  launch.Int64("pass", pass);
  launch.Int64("tasks", tasks);
  return launch;
}

std::string WriteSource(const pointwise::Body& body, const HostSchedule& schedule,
                        ParameterStruct& params, PlanBuilder& plan) {
  const HostSchedule& s = schedule;
  AddMembers(body, s, params, plan);
  KernelWriter writer(body, s);
  const std::string before = writer.Before();
  const std::string task = writer.Task();
  std::string includes = "#include \"kernels/host/walk.cuh\"\n";
  if (!body.folds.empty()) includes += "#include \"kernels/host/accumulator.cuh\"\n";
  if (task.find("bulk::") != std::string::npos) includes += "#include \"kernels/host/bulk.cuh\"\n";
  return fmt::format(
      kModule, fmt::arg("includes", includes), fmt::arg("params", params.Declaration()),
      fmt::arg("launch", LaunchParameter(0, 0, plan).Declaration()),
      fmt::arg("rank", s.sizes.size()), fmt::arg("inner_rank", s.inner_rank),
      fmt::arg("run", s.run), fmt::arg("by_row", s.by_row), fmt::arg("strips", s.tiled),
      fmt::arg("symbol", kSymbol), fmt::arg("before", Indented(before)),
      fmt::arg("task", Indented(task, "    ")),
      fmt::arg("after", HasFaults(body) ? "  Report(faults, params.fault_word);\n" : ""));
}

}  // namespace kcd::host
