#include "kernels/host/host.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_split.h"
#include "kernels/host/accumulator.h"
#include "kernels/host/run.h"
#include "kernels/ir/module.h"

namespace kcd::host {
namespace {

using fused::Body;
using fused::Folded;
using LoopKind = ir::Loop::Kind;

// A launch's arguments: the pass whose folds it works out, or with Body::Passes all that is left,
// and its number of tasks.
constexpr int kPassArgument = 0;
constexpr int kTasksArgument = 1;

class HostKernel {
 public:
  HostKernel(const fused::Problem& problem, const HostSchedule& schedule, PlanBuilder& plan)
      : problem_(problem), body_(problem.body), s_(schedule), b_(problem, DType::kInt64, plan) {
    b_.kernel().outline = !s_.vectorised;
    b_.kernel().in_pieces = !s_.vectorised && body_.NeedsPieces();
    const SymInt tasks = Select(s_.parts > 1, s_.groups * s_.parts, 0);
    for (const Folded& fold : body_.folds) {
      saved_.emplace_back(StateTypes(problem, fold, /*wide=*/true), tasks * s_.rows, plan);
    }
  }

  ir::Kernel Build() && {
    const Value first = b_.BlockIndex() * b_.Index(s_.tasks_per_block);
    const Value end = Min(first + b_.Index(s_.tasks_per_block), Argument(kTasksArgument));
    b_.For(LoopKind::kSerial, first, end, b_.Index(1), [&](Value task) {
      const Values digits = b_.Unravel(task, std::array{s_.groups, s_.parts});
      const bool may_split = !problem_.Reduced().empty() && !s_.parts.Is(1);
      group_ = may_split ? digits[0] : task;
      part_ = may_split ? digits[1] : b_.Index(0);
      rows_ = Heads().length();
      for (const NodeId id : s_.kept) unwritten_[id] = b_.Private(TypeOf(id), s_.kept_elements);
      PassesFrom(0);
    });
    return b_.FinishKernel();
  }

 private:
  DType TypeOf(NodeId node) const { return body_.graph[node].dtype; }

  Value Argument(int number) {
    return b_.Pure(ir::Intrinsic::kArgument, DType::kInt64, {b_.Int(number)});
  }

  Run Heads() { return Run::OfHeads(b_, s_, group_, results_); }

  // Where rows are split, one launch saves each part's states, and the later ones join them.
  void PassesFrom(int pass) {
    if (pass == body_.Passes()) {
      WriteRows();
      AddRowValues(body_.RootsOfPass(pass));
      return Sweep(pass, {});
    }
    const std::vector<size_t> folds = body_.FoldsOfPass(pass);
    std::vector<Accumulator> all;
    all.reserve(folds.size());
    for (const size_t i : folds) all.push_back(Accumulator(b_, s_, body_.folds[i], rows_, all));
    const auto for_states = [&](Value part, const auto& visit) {
      const Value first = (group_ * b_.Index(s_.parts) + part) * b_.Index(s_.rows);
      b_.For(LoopKind::kOverlapped, rows_, [&](Value i) {
        for (size_t n = 0; n < folds.size(); ++n)
          visit(all[n].states(), i, saved_[folds[n]], first + i);
      });
    };
    const auto join = [&](Value part) {
      for_states(part, [&](auto& states, Value i, auto& saved, Value at) {
        states.Merge(i, saved.Read(b_, at));
      });
    };
    const auto save = [&] {
      for_states(part_, [&](auto& states, Value i, auto& saved, Value at) {
        saved.Write(b_, at, states.Read(i));
      });
    };
    const auto go_on = [&] {
      for (size_t n = 0; n < folds.size(); ++n) {
        results_[body_.folds[folds[n]].results[0]] = [fold = all[n]](Value i) {
          return fold.Result(i);
        };
      }
      PassesFrom(pass + 1);
    };
    AddRowValues(body_.RootsOfPass(pass));
    const Value is_split = b_.Index(s_.parts) != 1;
    b_.If(
        is_split & (Argument(kPassArgument) != pass),
        [&] { b_.For(LoopKind::kSerial, b_.Index(s_.parts), join); }, [&] { Sweep(pass, all); });
    b_.If(is_split & (Argument(kPassArgument) == pass), save, go_on);
  }

  void WriteRows() {
    const std::vector<size_t> outputs = body_.Outputs(/*for_rows=*/true);
    if (outputs.empty()) return;
    b_.If(part_ == 0, [&] { Heads().Compute({}, outputs, body_.row_faults, {}); });
  }

  // Works out once, ahead of a pass, what it needs that is the same all along a row.
  void AddRowValues(std::span<const NodeId> roots) {
    if (problem_.Reduced().empty()) return;
    std::vector<NodeId> nodes = body_.RowValues(roots);
    std::erase_if(nodes, [&](NodeId id) { return row_values_.contains(id); });
    if (nodes.empty()) return;
    for (const NodeId id : nodes) row_values_[id] = b_.Private(TypeOf(id), s_.most_rows);
    // An input that is broadcast along an empty row has no element.
    b_.If(b_.Index(s_.row_steps) != 0, [&] {
      Heads().Compute(nodes, {}, -1, [&](Value i, const Values& values) {
        for (size_t n = 0; n < nodes.size(); ++n) b_.Write(row_values_[nodes[n]][i], values[n]);
      });
    });
  }

  Run RunAt(Value step, Value row) {
    Readers known;
    for (const auto& [id, buffer] : row_values_) {
      if (s_.by_row) {
        known[id] = b_.Read(buffer[row]);
      } else {
        known[id] = [this, from = buffer](Value i) { return b_.Read(from[i]); };
      }
    }
    for (const auto& [id, buffer] : kept_) {
      known[id] = [this, from = buffer, first = FirstKept(step, row)](Value i) {
        return b_.Read(from.At(first, i));
      };
    }
    return Run::OfStep(b_, s_, group_, step, row, std::move(known));
  }

  Value FirstKept(Value step, Value row) {
    return (row * b_.Index(s_.row_steps) + step) * b_.Index(s_.pitch);
  }

  void Sweep(int pass, std::span<const Accumulator> all) {
    const std::vector<NodeId> roots = body_.RootsOfPass(pass);
    if (roots.empty()) return;
    std::vector<Accumulator> scans;
    bool backward = false;
    for (const size_t i : body_.SourcesOf(roots).folds) {
      if (!body_.folds[i].IsScan()) continue;
      scans.push_back(Accumulator(b_, s_, body_.folds[i], rows_, {}));
      backward = body_.folds[i].form == Folded::Form::kSuffix;
    }
    std::vector<NodeId> keeping = body_.Needed(roots);
    std::erase_if(keeping, [&](NodeId id) { return !unwritten_.contains(id); });

    const Value most = b_.Index(CeilDiv(s_.row_steps, s_.parts));
    const Value count = Min(most, b_.Index(s_.row_steps) - part_ * most);
    b_.For(LoopKind::kSerial, problem_.Reduced().empty() ? b_.Index(1) : count, [&](Value trip) {
      const Value step = backward ? count - 1 - trip : part_ * most + trip;
      // It is the same in each row.
      Value length;
      b_.For(LoopKind::kSerial, s_.by_row ? rows_ : b_.Int(1), [&](Value row) {
        Run run = RunAt(step, row);
        length = run.length();
        for (const Accumulator& scan : scans) Scan(scan, row, run);
        Step(pass, all, keeping, step, row, run);
      });
      for (const Accumulator& accumulator : all) accumulator.EndStep(trip, length);
    });
    for (const Accumulator& accumulator : all) accumulator.EndRows();
    for (const NodeId id : keeping) kept_.insert(unwritten_.extract(id));
  }

  void Scan(const Accumulator& scan, Value row, Run& run) {
    const Folded& fold = scan.states().folding().fold();
    const ir::Array sums = b_.Private(TypeOf(fold.input), s_.run);
    run.Compute({&fold.input, 1}, {}, -1,
                [&](Value i, const Values& values) { b_.Write(sums[i], values[0]); });
    scan.Scan(row, sums, run.length());
    run.Know(fold.results[0], [this, sums](Value i) { return b_.Read(sums[i]); });
  }

  void Step(int pass, std::span<const Accumulator> all, std::span<const NodeId> keeping, Value step,
            Value row, Run& run) {
    // Each fold's element, and its position if it needs one, and then the values to keep.
    std::vector<NodeId> nodes;
    for (const Accumulator& accumulator : all) {
      const Folded& fold = accumulator.states().folding().fold();
      nodes.push_back(fold.input);
      nodes.push_back(expr::Info(fold.kind).gives_position ? body_.position : fold.input);
    }
    nodes.insert(nodes.end(), keeping.begin(), keeping.end());
    const std::vector<size_t> outputs =
        pass == body_.OutputPass() ? body_.Outputs(false) : std::vector<size_t>();
    run.Compute(nodes, outputs, body_.faults, [&](Value i, const Values& values) {
      for (size_t n = 0; n < all.size(); ++n) all[n].Add(row, i, values[2 * n], values[2 * n + 1]);
      for (size_t n = 2 * all.size(); n < nodes.size(); ++n) {
        b_.Write(unwritten_[nodes[n]].At(FirstKept(step, row), i), values[n]);
      }
    });
  }

  const fused::Problem& problem_;
  const Body& body_;
  const HostSchedule& s_;
  fused::KernelBuilder b_;
  // By fold.
  std::vector<fused::SavedStates> saved_;

  // Of the task.
  Value group_;
  Value part_;
  Value rows_;
  // These have an element for each row.
  Readers results_;
  std::map<NodeId, ir::Array> row_values_;
  // The buffers of HostSchedule::kept, before and after the pass that fills each.
  std::map<NodeId, ir::Array> unwritten_;
  std::map<NodeId, ir::Array> kept_;
};

std::vector<std::string> OptionsFor(Cpu cpu, bool vectorised) {
  std::string options =
      // None of these changes a result.
      "-std=c++20 -fno-math-errno -fno-trapping-math -ffp-contract=off -fno-strict-aliasing "
      "-fno-exceptions -fno-asynchronous-unwind-tables -fno-stack-protector -w -pipe "
      "-shared -fPIC -fvisibility=hidden -nostdlib -s ";
  options += vectorised ? "-O2 -ftree-vectorize " : "-O1 ";
  constexpr std::array kLevels = {"-march=x86-64", "-march=x86-64-v2", "-march=x86-64-v3",
                                  "-march=x86-64-v4 -mprefer-vector-width=512", "-march=armv8-a"};
  options += kLevels[static_cast<int>(cpu) - 1];
  // The references to libmvec are weak, so the linker would leave it out.
  if (cpu != Cpu::kAarch64) options += " -Wl,--no-as-needed -lmvec";
  return absl::StrSplit(options + " -lm -lc -lgcc", ' ');
}

}  // namespace

absl::Status PlanForHost(fused::Problem& problem, PlanBuilder& plan) {
  const Body& body = problem.body;
  const HostSchedule s = ChooseSchedule(problem, plan);
  const SymInt tasks = s.groups * s.parts;
  KCD_RETURN_IF_ERROR(
      plan.Require(CeilDiv(tasks, s.tasks_per_block) <= std::numeric_limits<int32_t>::max(),
                   "the inputs have {} elements, more than one launch can cover; split them",
                   {Product(problem.sizes)}));

  std::vector<ir::HostLaunch> launches;
  const auto launch = [&](int pass, SymInt count) {
    std::vector<SymInt> arguments(2);
    arguments[kPassArgument] = pass;
    arguments[kTasksArgument] = count;
    launches.push_back({CeilDiv(count, s.tasks_per_block), arguments});
  };
  for (int pass = 0; pass < body.Passes(); ++pass) launch(pass, Select(s.parts > 1, tasks, 0));
  launch(body.Passes(), body.RootsOfPass(body.Passes()).empty() ? s.groups : tasks);
  ir::LaunchOnHost(HostKernel(problem, s, plan).Build(), launches,
                   OptionsFor(plan.target().cpu, s.vectorised), plan);

  if (!problem.Reduced().empty()) plan.Setting("form", s.by_row ? "row" : "column");
  plan.Setting("dimensions", std::to_string(s.sizes.size()));
  plan.Setting("walk", s.tiled ? "tiled" : "flat");
  plan.Setting("run_width", std::to_string(s.run));
  plan.Setting("vectorised", s.vectorised ? "yes" : "no");
  return absl::OkStatus();
}

}  // namespace kcd::host
