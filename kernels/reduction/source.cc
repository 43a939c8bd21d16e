#include "kernels/reduction/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "kernels/pointwise/source.h"

namespace kcd::reduction {
namespace {

using expr::CType;
using expr::NodeId;
using pointwise::AccessName;
using pointwise::Folded;
using pointwise::Stream;

constexpr std::string_view kModule = R"({includes}#include "kernels/reduction/reduction.cuh"

namespace kcd::reduction {{

{params}
struct Shape {{
  using Index = {index};
  enum : int {{ kForm = {form}, kRank = {rank}, kInnerRank = {inner_rank}, kWhole = {whole} }};
  enum : int {{ kWidth = {width}, kSlots = {slots}, kBlock = {block}, kTeam = {team}, kCluster = {cluster} }};
}};
using Walk = Step<Shape>;
{kernels}
}}  // namespace kcd::reduction
)";

constexpr std::string_view kKernel = R"(
extern "C" __global__ void __launch_bounds__(Shape::kBlock{}) {}(const __grid_constant__ Params params) {{
{}}}
)";

constexpr std::string_view kEachElement = R"(#pragma unroll
    for (int slot = 0; slot < {0}::kSlots; ++slot) {{
#pragma unroll
      for (int lane = 0; lane < {0}::kWidth; ++lane) {{
{1}      }}
    }}
)";

constexpr std::string_view kEachStep = R"(#pragma unroll 1
  for (Shape::Index step = blockIdx.y; step < params.row_steps; step += gridDim.y) {{
    const Walk walk(params, step);
{}  }}
)";

constexpr std::string_view kIndent = "        ";
// The size of the largest fold's state.
constexpr int kStateBytes = 16;

// Writes one kernel. Stream i is t<i>, and fold i is f<i>.
class KernelWriter {
 public:
  KernelWriter(const pointwise::Body& body, const ReductionSchedule& schedule)
      : body_(body), s_(schedule), emitter_(pointwise::MakeEmitter(body, schedule)) {}

  // The passes before `first` have left their parts in the workspace.
  std::string Write(int first, int last) && {
    if (s_.split) code_ += "  StartNextKernel();\n";
    if (first > 0) code_ += "  AwaitPreviousKernel();\n";
    Declare();
    if (s_.cluster > 1) OpenMailboxes();
    for (int pass = 0; pass <= last; ++pass) {
      if (pass == body_.Passes()) {
        WriteReducedOutputs();
      } else {
        ForFolds(pass, "  Accumulator<Shape, {1}> f{0};\n");
      }
      if (pass < first) {
        ForFolds(pass, "  f{0}.Gather(params.f{0}, params.parts);\n");
      } else {
        WritePass(pass);
      }
      ForFolds(pass, "  f{0}.JoinTeam();\n");
      if (s_.cluster > 1 && pass < last) JoinCluster(pass);
    }
    ForFolds(last, "  f{0}.Scatter(params.f{0});\n");
    if (last == body_.Passes() && HasFaults()) {
      code_ += "  if (faults != 0) *params.fault_word = __ffs(faults);\n";
    }
    // A kernel that only gathers has few blocks, and so registers to spare for loads in flight.
    const bool gathers = s_.split && body_.RootsOfPass(last, s_.streams).empty();
    return fmt::format(kKernel, gathers ? ", 1" : "", Symbol(last), code_);
  }

  bool HasFaults() const {
    return !body_.graph.IsZero(body_.faults) || !body_.graph.IsZero(body_.reduced_faults);
  }

 private:
  void Declare() {
    emitter_.Bind(body_.count, "params.count");
    for (size_t i = 0; i < body_.folds.size(); ++i) {
      emitter_.Bind(body_.folds[i].result, fmt::format("f{}(slot, lane)", i));
    }
    code_ += emitter_.EmitUniform(body_.Roots());
    if (HasFaults()) code_ += "  [[maybe_unused]] int32 faults = 0;\n";
    if (s_.resident) code_ += "  [[maybe_unused]] const Walk walk(params, 0);\n";
  }

  // `line` takes the fold's number and its type.
  void ForFolds(int pass, fmt::string_view line) {
    for (size_t i = 0; i < body_.folds.size(); ++i) {
      if (body_.folds[i].pass != pass) continue;
      code_ += fmt::format(fmt::runtime(line), i, body_.TypeOf(body_.folds[i]));
    }
  }

  void OpenMailboxes() {
    for (int pass = 0; pass < body_.Passes(); ++pass) {
      ForFolds(pass, "  __shared__ Mailbox<{1}::State, Shape::kCluster> m{0};\n  m{0}.Open();\n");
    }
    code_ += "  AnnounceMailboxes();\n";
  }

  void JoinCluster(int pass) {
    if (pass == 0) code_ += "  AwaitMailboxes();\n";
    ForFolds(pass, "  f{0}.Send(m{0});\n");
    ForFolds(pass, "  f{0}.JoinCluster(m{0});\n");
  }

  // A copy of the emitter for a loop over the elements of `walk`.
  expr::Emitter EmitterFor(std::string_view walk) const {
    expr::Emitter emitter = emitter_;
    for (size_t i = 0; i < s_.streams.size(); ++i) {
      if (s_.streams[i].written) continue;
      const NodeId node = body_.nodes[i];
      emitter.Bind(node, s_.streams[i].tensor
                             ? fmt::format("t{}(slot, lane)", i)
                             : fmt::format("{}(Coordinate({}, params.t{}_strides, slot, lane))",
                                           CType(body_.graph[node].dtype), walk, i));
    }
    return emitter;
  }

  bool IsReadAfter(size_t stream, int pass) const {
    while (++pass <= body_.Passes()) {
      const std::vector<NodeId> roots = body_.RootsOfPass(pass, s_.streams);
      if (std::ranges::count(body_.StreamsOf(roots, s_.streams), stream) != 0) return true;
    }
    return false;
  }

  std::string StashOf(size_t stream) const {
    int before = 0;
    for (const size_t i : s_.stashed) {
      if (i == stream) break;
      before += ElementBytes(s_.streams[i]);
    }
    return fmt::format("Stash<Shape, {}, {}, {}>(step)", CType(s_.streams[stream].tensor->dtype),
                       before, s_.StashBytesPerStep());
  }

  // Direct loads come first, to be in flight while the others are staged.
  std::string Loads(std::span<const NodeId> roots, int pass) {
    std::string loads;
    std::string staging;
    for (const size_t i : body_.StreamsOf(roots, s_.streams)) {
      const Stream& stream = s_.streams[i];
      if (stream.tensor == nullptr) continue;
      const bool again = !loaded_.insert(i).second;
      const bool stashed = std::ranges::count(s_.stashed, i) != 0;
      const std::string_view type = CType(stream.tensor->dtype);
      if (again && s_.resident) continue;
      if (again && stashed) {
        loads += fmt::format("    const auto t{} = {}.Load();\n", i, StashOf(i));
      } else if (stream.transposed) {
        if (!again) code_ += fmt::format("  __shared__ Tile<{}> t{}_tile;\n", type, i);
        staging += fmt::format(
            "    const TransposedInput<Walk, {0}, {2}> t{1}(Walk::Crosswise(params, step), "
            "params.t{1}, params.t{1}_strides, t{1}_tile);\n",
            type, i, AccessName(stream.access));
      } else {
        // The hint only slows a kernel that keeps its rows in registers.
        const bool last_use = !stream.shared && !s_.resident && (stashed || !IsReadAfter(i, pass));
        loads += fmt::format(
            "    const Input<Walk, {0}, {2}, 0, {3}> t{1}(walk, params.t{1}, "
            "params.t{1}_strides);\n",
            type, i, AccessName(stream.access), last_use);
        if (stashed) staging += fmt::format("    {}.Store(t{});\n", StashOf(i), i);
      }
    }
    return loads + staging + (s_.tiled ? "    __syncthreads();\n" : "");
  }

  // Computes and stores the outputs that are reduced, or those that are not.
  std::string Outputs(std::span<const NodeId> roots, bool reduced) const {
    const std::string_view type = reduced ? "Heads<Shape>" : "Walk";
    const std::string_view walk = reduced ? "heads" : "walk";
    expr::Emitter emitter = EmitterFor(walk);
    std::string before;
    std::string element = emitter.Emit(roots, kIndent);
    std::string after;
    for (size_t i = 0; i < s_.streams.size(); ++i) {
      const Stream& stream = s_.streams[i];
      if (!stream.written || stream.reduced != reduced) continue;
      const bool single = reduced && s_.form == Form::kRow;
      before += fmt::format("    Output<{}, {}, {}, {}> t{};\n", type, CType(stream.tensor->dtype),
                            CType(body_.graph[body_.nodes[i]].dtype),
                            single ? "kStrided" : AccessName(stream.access), i);
      element +=
          fmt::format("{}t{}.values[slot][lane] = {};\n", kIndent, i, emitter.Ref(body_.nodes[i]));
      after += fmt::format("    t{0}.Store({1}, params.t{0}, params.t{0}_strides);\n", i, walk);
    }
    if (const NodeId faults = roots.back(); !body_.graph.IsZero(faults)) {
      element += fmt::format("{}if (lane < {}.length[slot]) faults |= {};\n", kIndent, walk,
                             emitter.Ref(faults));
    }
    return before + fmt::format(kEachElement, type, element) + after;
  }

  void WriteReducedOutputs() {
    const std::vector<NodeId> roots = body_.ReducedRoots(s_.streams);
    if (roots.empty()) return;
    code_ += fmt::format("  {{\n    const Heads<Shape> heads(params, 0);\n{}  }}\n",
                         Outputs(roots, true));
  }

  std::string Folds(std::span<const NodeId> roots, int pass) const {
    expr::Emitter emitter = EmitterFor("walk");
    std::string element = emitter.Emit(roots, kIndent);
    for (size_t i = 0; i < body_.folds.size(); ++i) {
      const Folded& fold = body_.folds[i];
      if (fold.pass != pass) continue;
      element +=
          fmt::format("{}f{}.Add(walk, slot, lane, {}, {});\n", kIndent, i, emitter.Ref(fold.input),
                      expr::Info(fold.kind).gives_position ? emitter.Ref(body_.position) : "0");
    }
    return fmt::format(kEachElement, "Walk", element);
  }

  void WritePass(int pass) {
    const std::vector<NodeId> roots = body_.RootsOfPass(pass, s_.streams);
    if (roots.empty()) return;
    std::string step = Loads(roots, pass);
    step += pass < body_.Passes() ? Folds(roots, pass) : Outputs(roots, false);
    if (s_.tiled) step += "    __syncthreads();\n";
    code_ += s_.resident ? step : fmt::format(kEachStep, step);
  }

  const pointwise::Body& body_;
  const ReductionSchedule& s_;
  expr::Emitter emitter_;
  std::set<size_t> loaded_;
  std::string code_;
};

void AddMembers(const pointwise::Body& body, const ReductionSchedule& s, ParameterStruct& params,
                PlanBuilder& plan) {
  pointwise::AddWalk(s, params);
  pointwise::AddStreams(s, params, plan);
  const auto add = s.small ? &ParameterStruct::Uint32 : &ParameterStruct::Int64;
  (params.*add)("breadth", s.breadth);
  (params.*add)("depth", s.depth);
  (params.*add)("row_steps", s.row_steps);
  if (KernelWriter(body, s).HasFaults()) params.Pointer("uint32*", "fault_word", plan.FaultWord());
  if (!s.split) return;
  params.Uint32("parts", s.parts);
  for (size_t i = 0; i < body.folds.size(); ++i) {
    const Folded& fold = body.folds[i];
    const bool is_pair = expr::Info(fold.kind).gives_position || fold.kind == expr::Fold::kProd;
    const int bytes = is_pair ? kStateBytes : SizeOf(body.graph[fold.input].dtype);
    params.Pointer("void*", fmt::format("f{}", i),
                   plan.Workspace(s.blocks * s.parts * s.RowsPerBlock() * bytes));
  }
}

}  // namespace

std::string Symbol(int pass) { return fmt::format("kcd_reduction_{}", pass); }

std::string WriteSource(const pointwise::Body& body, const ReductionSchedule& schedule,
                        ParameterStruct& params, PlanBuilder& plan) {
  const ReductionSchedule& s = schedule;
  AddMembers(body, s, params, plan);
  std::string kernels;
  for (int pass = s.split ? 0 : body.Passes(); pass <= body.Passes(); ++pass) {
    kernels += KernelWriter(body, s).Write(s.split ? pass : 0, pass);
  }
  static const std::map<Form, std::string_view> kForms = {
      {Form::kRow, "kRow"}, {Form::kColumn, "kColumn"}, {Form::kTiled, "kTiled"}};
  return fmt::format(
      kModule, fmt::arg("includes", expr::Includes(body.graph)),
      fmt::arg("params", params.Declaration()), fmt::arg("index", pointwise::IndexType(s)),
      fmt::arg("form", kForms.at(s.form)), fmt::arg("rank", s.sizes.size()),
      fmt::arg("inner_rank", s.inner_rank), fmt::arg("whole", s.whole), fmt::arg("width", s.width),
      fmt::arg("slots", s.slots), fmt::arg("block", s.threads), fmt::arg("team", s.team),
      fmt::arg("cluster", s.cluster), fmt::arg("kernels", kernels));
}

}  // namespace kcd::reduction
