#include "kernels/gpu/reduction.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "kernels/fused/rewrites.h"
#include "kernels/gpu/sweep.h"
#include "kernels/ir/module.h"

namespace kcd::gpu {
namespace {

using fused::Folded;
using fused::States;
using fused::Stream;
using ir::Intrinsic;
using LoopKind = ir::Loop::Kind;

// What one launch does. A kernel makes one pass along the row for each level of folds, and a last
// one for the outputs that wait for them all.
struct Stage {
  // The passes before `first` have left their states in the workspace. It sweeps those from there
  // to `last`, which may be none.
  int first = 0;
  int last = 0;
  // It has ReductionSchedule::merging for its geometry.
  bool merges = false;
};

// Where split rows keep one fold's states.
struct Saved {
  fused::SavedStates parts;
  // If set, a launch of its own merges the parts into these.
  std::optional<fused::SavedStates> merged;
};

class ReductionKernel {
 public:
  ReductionKernel(const fused::Problem& problem, const ReductionSchedule& schedule, Stage stage,
                  std::span<const Saved> saved, PlanBuilder& plan)
      : problem_(problem),
        body_(problem.body),
        s_(schedule),
        stage_(stage),
        g_(stage.merges ? schedule.merging : schedule.geometry),
        saved_(saved),
        b_(problem, schedule.IndexType(), plan),
        team_(WithGrid(b_), g_.team, g_.form == Form::kRow ? 1 : g_.Teams()) {}

  ir::Kernel Build() && {
    if (g_.HasSquares()) transposer_.emplace(b_, s_);
    if (s_.cluster > 1) OpenMailboxes();
    if (s_.Crosses()) {
      CrossRows();
    } else {
      Rows(b_.Index(0));
    }
    return b_.FinishKernel(s_.part_steps * s_.StashBytesPerStep(body_));
  }

 private:
  fused::KernelBuilder& WithGrid(fused::KernelBuilder& builder) const {
    ir::Kernel& kernel = builder.kernel();
    kernel.threads = g_.threads;
    kernel.blocks = s_.Blocks(g_);
    kernel.parts = stage_.merges ? 1 : s_.parts;
    kernel.cluster = s_.cluster;
    kernel.resident_blocks = s_.resident_blocks;
    return builder;
  }

  void OpenMailboxes() {
    for (int pass = 0; pass < body_.Passes(); ++pass) {
      std::vector<DType> scalars;
      for (const size_t i : body_.FoldsOfPass(pass)) {
        std::ranges::copy(StateTypes(problem_, body_.folds[i]), std::back_inserter(scalars));
      }
      clusters_.emplace_back(b_, scalars);
    }
    b_.Call(Intrinsic::kAnnounceMailboxes);
  }

  // Each team takes row after row, and keeps a sum for each of its columns.
  void CrossRows() {
    std::vector<size_t> outputs;
    for (const size_t i : body_.Outputs(false)) {
      if (b_.stream(i).role != Stream::Role::kColumnSum) continue;
      outputs.push_back(i);
      const NodeId input = b_.stream(i).node;
      column_sums_.emplace_back(b_, fused::Folding(b_, body_, {expr::Fold::kSum, input, {input}}),
                                g_.slots * g_.width);
    }
    b_.For(LoopKind::kSerial, b_.Index(s_.part_steps), [&](Value trip) { Rows(trip); });
    Team(b_, g_.Teams(), g_.team).Join(column_sums_, b_.Int(0));
    const RowWalk walk(b_, s_, g_, team_, b_.Index(0));
    Runs runs = walk.ColumnSums();
    for (const States& sums : column_sums_) {
      runs.Bind(sums.folding().fold().input,
                [&](Value slot, Value lane) { return sums.Read(runs.Number(slot, lane))[0]; });
    }
    runs.Write(outputs, -1);
  }

  void Rows(Value trip) {
    const RowWalk& walk = walk_.emplace(b_, s_, g_, team_, trip);
    // An input that is broadcast along an empty row has no element.
    heads_.emplace(walk.Heads(b_.Index(problem_.CountOf(problem_.Reduced())) != 0));
    if (!stage_.merges && s_.aligned_to) strays_.emplace(walk.Strays());
    if (s_.resident) resident_.emplace(walk.Step(b_.Index(0)));
    LoadAhead();
    for (int pass = 0; pass <= stage_.last; ++pass) {
      if (pass == body_.Passes()) WriteRows();
      std::vector<States> all;
      for (const size_t i : body_.FoldsOfPass(pass)) {
        all.emplace_back(b_, fused::Folding(b_, body_, body_.folds[i]), g_.RowsOfThread());
      }
      if (pass < stage_.first) {
        Gather(pass, all);
      } else {
        Sweep(pass, all);
        team_.Join(all, trip);
      }
      if (s_.cluster > 1 && !all.empty()) {
        if (pass == 0) b_.Call(Intrinsic::kAwaitMailboxes);
        clusters_[pass].Join(all);
      }
      if (s_.split && pass == stage_.last) return Save(pass, all);
      BindResults(pass, all);
    }
  }

  // Starts the loads that wait for nothing, so that they are all in flight together. Inputs that
  // come from a cache may wait for the pass that needs them, which saves registers.
  void LoadAhead() {
    std::vector<size_t> of_rows;
    std::vector<size_t> others;
    for (int pass = stage_.first; pass <= stage_.last; ++pass) {
      for (const size_t i : body_.SourcesOf(body_.RootsOfPass(pass)).streams) {
        const Stream& stream = b_.stream(i);
        if (stream.per_row) {
          of_rows.push_back(i);
        } else if (stream.shift < 0 && (!stream.cached || pass == 0 || s_.loads_all_ahead)) {
          others.push_back(i);
        }
      }
    }
    heads_->Load(of_rows);
    if (resident_) resident_->Load(others);
    if (strays_) strays_->Load(others);
  }

  void BindResults(int pass, std::span<const States> all) {
    const std::vector<size_t> folds = body_.FoldsOfPass(pass);
    for (size_t n = 0; n < all.size(); ++n) {
      const Folded& fold = body_.folds[folds[n]];
      if (fold.IsScan()) scan_starts_.emplace(folds[n], all[n]);
      for (size_t i = 0; i < fold.results.size() && !fold.IsScan(); ++i) {
        results_[fold.results[i]] = [this, states = all[n], i](Value slot, Value lane) {
          return states.folding().Results(states.Read(walk_->RowOf(slot, lane)))[i];
        };
        heads_->Bind(fold.results[i], results_[fold.results[i]]);
      }
    }
  }

  // The heads of the rows for which this thread stores.
  Runs StoringHeads(bool of_every_part) {
    const Value is_first = team_.Member() == 0;
    Runs heads = walk_->Heads(of_every_part ? is_first : is_first & (b_.Part() == 0));
    for (const auto& [node, reader] : results_) heads.Bind(node, reader);
    return heads;
  }

  void WriteRows() {
    const std::vector<size_t> outputs = body_.Outputs(/*for_rows=*/true);
    if (!outputs.empty())
      StoringHeads(/*of_every_part=*/s_.Crosses()).Write(outputs, body_.row_faults);
  }

  // Calls `visit` for each row of `heads` that exists, with its place among the thread's and among
  // the problem's.
  void ForRows(const Runs& heads, const std::function<void(Value own, Value number)>& visit) {
    b_.Unrolled(heads.slots(), [&](Value slot) {
      const Spot head = heads.Locate(slot);
      b_.If(head.exists, [&] {
        b_.Unrolled(heads.width(), [&](Value lane) {
          visit(walk_->RowOf(slot, lane), walk_->RowNumber(head, lane));
        });
      });
    });
  }

  Value RowCount() { return b_.Index(problem_.CountOf(problem_.Kept())); }

  void Save(int pass, std::span<const States> all) {
    const std::vector<size_t> folds = body_.FoldsOfPass(pass);
    ForRows(StoringHeads(/*of_every_part=*/true), [&](Value own, Value number) {
      for (size_t n = 0; n < folds.size(); ++n) {
        const Saved& saved = saved_[folds[n]];
        if (!stage_.merges) {
          saved.parts.Write(b_, b_.Part() * RowCount() + number, all[n].Read(own));
        } else if (saved.merged) {
          saved.merged->Write(b_, number, all[n].Read(own));
        }
      }
    });
  }

  // A scan takes only the parts that come before the block's own.
  void Gather(int pass, std::span<const States> all) {
    const std::vector<size_t> folds = body_.FoldsOfPass(pass);
    const Runs heads = walk_->Heads(b_.True());
    std::vector<States> unmerged;
    for (size_t n = 0; n < folds.size(); ++n) {
      const Folded& fold = body_.folds[folds[n]];
      const Saved& saved = saved_[folds[n]];
      if (fold.IsScan() && stage_.merges) continue;
      if (saved.merged && pass < stage_.last) {
        ForRows(heads, [&](Value own, Value number) {
          all[n].Write(own, saved.merged->Read(b_, number));
        });
        continue;
      }
      const Value first = fold.form == Folded::Form::kSuffix ? b_.Part() + 1 : b_.Index(0);
      const Value end = fold.form == Folded::Form::kPrefix ? b_.Part() : b_.Index(s_.parts);
      b_.For(LoopKind::kOverlapped, first + team_.Member(), end, b_.Index(g_.team),
             [&](Value part) {
               ForRows(heads, [&](Value own, Value number) {
                 all[n].Merge(own, saved.parts.Read(b_, part * RowCount() + number));
               });
             });
      unmerged.push_back(all[n]);
    }
    team_.Join(unmerged, b_.Int(0));
  }

  // Works out once, ahead of a pass, what its elements need that is the same all along a row.
  void AddRowValues(std::span<const NodeId> roots) {
    std::vector<NodeId> nodes = body_.RowValues(roots);
    std::erase_if(nodes, [&](NodeId id) { return row_values_.contains(id); });
    if (nodes.empty()) return;
    for (const NodeId id : nodes)
      row_values_[id] = b_.Private(body_.graph[id].dtype, g_.RowsOfThread());
    heads_->ForEach([&](Value slot, Value lane) {
      const Values values = heads_->Compute(nodes, slot, lane);
      for (size_t i = 0; i < nodes.size(); ++i) {
        b_.Write(row_values_[nodes[i]][walk_->RowOf(slot, lane)], values[i]);
      }
    });
  }

  // The state of one pass along the rows.
  struct Pass {
    int number;
    std::span<const States> folds;
    // The inputs that vary along a row.
    std::vector<size_t> streams;
    std::vector<size_t> last_uses;
    // The sum so far of each scan that it needs.
    std::vector<States> carries;
    std::vector<States> column_sums;
  };

  bool IsReadAfter(size_t stream, int pass) const {
    while (++pass <= body_.Passes()) {
      if (std::ranges::count(body_.SourcesOf(body_.RootsOfPass(pass)).streams, stream) != 0)
        return true;
    }
    return false;
  }

  void Sweep(int number, std::span<const States> folds) {
    std::vector<NodeId> roots = body_.RootsOfPass(number);
    if (roots.empty()) return;
    Pass pass{number, folds};
    // A column sum takes its terms as early as it can, so that they need not stay in registers.
    for (const States& sums : column_sums_) {
      const NodeId term = sums.folding().fold().input;
      if (body_.FirstPassOf(term) != number) continue;
      pass.column_sums.push_back(sums);
      roots.push_back(term);
    }
    const fused::Sources sources = body_.SourcesOf(roots);
    for (const size_t i : sources.streams) {
      const Stream& stream = b_.stream(i);
      if (!stream.per_row) pass.streams.push_back(i);
      // The hint only slows a kernel that keeps its rows in registers.
      const bool is_last = std::ranges::count(s_.stashed, i) != 0 || !IsReadAfter(i, number);
      if (is_last && !stream.cached && !s_.resident) pass.last_uses.push_back(i);
    }
    // Writing goes backward, and so starts with what the pass before left in the L2 cache.
    bool backward = folds.empty() && number > 0;
    for (const size_t i : sources.folds) {
      if (!body_.folds[i].IsScan()) continue;
      backward = body_.folds[i].form == Folded::Form::kSuffix;
      const States& carry = pass.carries.emplace_back(b_, fused::Folding(b_, body_, body_.folds[i]),
                                                      g_.RowsOfThread());
      if (!scan_starts_.contains(i)) continue;
      b_.Unrolled(carry.count(),
                  [&](Value row) { carry.Write(row, scan_starts_.at(i).Read(row)); });
    }
    AddRowValues(roots);

    if (resident_) Take(*resident_, pass, b_.Index(0));
    const Value first = b_.Part() * b_.Index(s_.part_steps);
    const Value count = Min(b_.Index(s_.part_steps), b_.Index(s_.row_steps) - first);
    const auto take_step = [&](Value trip) {
      const Value own = backward ? count - 1 - trip : trip;
      Runs runs = walk_->Step(first + own);
      std::vector<size_t> to_save;
      for (const size_t i : s_.stashed) {
        if (std::ranges::count(pass.streams, i) == 0) continue;
        if (in_stash_.insert(i).second) {
          to_save.push_back(i);
        } else {
          runs.Restore(i, StashOf(i, own));
        }
      }
      Take(runs, pass, first + own);
      for (const size_t i : to_save) runs.Save(i, StashOf(i, own));
    };
    if (!resident_) b_.For(LoopKind::kSerial, count, take_step);
    if (strays_) Take(*strays_, pass, b_.Index(0));
  }

  // Each thread reads only what it wrote, so nothing synchronises.
  Runs::Stash StashOf(size_t stream, Value step) {
    const int run = g_.threads * g_.width;
    int before = 0;
    for (auto i = s_.stashed.begin(); *i != stream; ++i) before += b_.stream(*i).ElementBytes();
    const int bytes = b_.stream(stream).ElementBytes();
    const Value start = step.As(DType::kInt32) * (s_.StashBytesPerStep(body_) / bytes) +
                        before * run * g_.slots / bytes + b_.Thread() * g_.width;
    return [stash = b_.SharedTail(b_.StorageType(stream)), start, run](Value slot) {
      return stash.At(start, slot * run);
    };
  }

  void Take(Runs& runs, const Pass& pass, Value step) {
    for (const auto& [node, array] : row_values_) {
      runs.Bind(node, [this, array](Value slot, Value lane) {
        return b_.Read(array[walk_->RowOf(slot, lane)]);
      });
    }
    // A row that stays in registers keeps its scans too.
    const auto load = [&] { runs.Load(pass.streams, pass.last_uses); };
    load();
    if (transposer_) {
      transposer_->Load(pass.streams, walk_->Square(step), runs);
      load();
    }
    for (const States& carry : pass.carries) {
      if (runs.Has(carry.folding().fold().results[0])) continue;
      ScanRuns(b_, *walk_, team_, runs, carry);
      load();
    }

    std::vector<size_t> outputs;
    if (pass.number == body_.OutputPass()) outputs = body_.Outputs(false);
    std::erase_if(outputs, [&](size_t i) { return b_.stream(i).role == Stream::Role::kColumnSum; });
    FoldRuns(b_, *walk_, runs, pass.folds, /*skips=*/!s_.resident && outputs.empty());
    SumColumns(runs, pass.column_sums);
    if (!outputs.empty() && transposer_) transposer_->Write(outputs, walk_->Square(step), runs);
    if (!outputs.empty() && !transposer_) runs.Write(outputs, body_.faults);
    if (transposer_) b_.Call(Intrinsic::kBarrier);
  }

  const fused::Problem& problem_;
  const fused::Body& body_;
  const ReductionSchedule& s_;
  Stage stage_;
  Geometry g_;
  // By fold. Empty unless rows are split.
  std::span<const Saved> saved_;
  fused::KernelBuilder b_;
  Team team_;
  std::optional<Transposer> transposer_;
  // By pass.
  std::vector<Cluster> clusters_;
  std::vector<States> column_sums_;

  std::optional<RowWalk> walk_;
  std::optional<Runs> heads_;
  // These stay in registers from pass to pass.
  std::optional<Runs> resident_;
  std::optional<Runs> strays_;
  std::set<size_t> in_stash_;
  std::map<NodeId, Runs::Reader> results_;
  std::map<NodeId, ir::Array> row_values_;
  // By fold, the sum of the parts that come before the block's own.
  std::map<size_t, States> scan_starts_;
};

// A split has a launch for each pass. In the column forms a block has many rows, so it would take
// long to merge all their parts, and one more launch does that once for all the blocks.
std::vector<Stage> StagesOf(const fused::Problem& problem, const ReductionSchedule& s,
                            std::vector<Saved>& saved, PlanBuilder& plan) {
  const fused::Body& body = problem.body;
  const int passes = body.Passes();
  if (!s.split) return {{0, passes}};
  const bool sweeps_last = !body.RootsOfPass(passes).empty();
  const auto merges_apart = [&](const Folded& fold) {
    return s.geometry.form != Form::kRow && !fold.IsScan() &&
           (fold.pass + 1 < passes || sweeps_last);
  };
  const SymInt rows = problem.CountOf(problem.Kept());
  for (const Folded& fold : body.folds) {
    const std::vector<DType> dtypes = StateTypes(problem, fold);
    saved.push_back({{dtypes, rows * s.parts, plan}});
    if (merges_apart(fold)) saved.back().merged.emplace(dtypes, rows, plan);
  }
  std::vector<Stage> stages;
  for (int pass = 0; pass < passes; ++pass) {
    stages.push_back({pass, pass});
    if (std::ranges::any_of(body.FoldsOfPass(pass),
                            [&](size_t i) { return saved[i].merged.has_value(); })) {
      stages.push_back({pass + 1, pass, /*merges=*/true});
    }
  }
  stages.push_back({passes, passes, /*merges=*/!sweeps_last});
  return stages;
}

}  // namespace

absl::Status PlanReduction(fused::Problem& problem, PlanBuilder& plan) {
  const ReductionSchedule s = ChooseReductionSchedule(problem, plan);
  ShareDivisions(problem.body);
  KCD_RETURN_IF_ERROR(
      plan.Require(s.Blocks(s.geometry) <= std::numeric_limits<int32_t>::max(),
                   "the result has {} rows, more than one launch can cover; split it",
                   {problem.CountOf(problem.Kept())}));

  std::vector<Saved> saved;
  std::vector<ir::Kernel> kernels;
  for (const Stage stage : StagesOf(problem, s, saved, plan)) {
    kernels.push_back(ReductionKernel(problem, s, stage, saved, plan).Build());
  }
  ir::LaunchInTurn("reduction", kernels, plan);

  static const std::map<Form, std::string> kForms = {{Form::kRow, "row"},
                                                     {Form::kColumn, "column"},
                                                     {Form::kTiled, "tiled"},
                                                     {Form::kMixed, "mixed"}};
  const bool stashes = !s.stashed.empty();
  plan.Setting("form", kForms.at(s.geometry.form));
  plan.Setting("passes", std::to_string(problem.body.Passes()));
  plan.Setting("row_is_in", s.resident ? "registers" : stashes ? "shared memory" : "memory");
  plan.Setting("threads_per_row", std::to_string(s.geometry.team));
  plan.Setting("blocks_per_row", s.split ? "split" : std::to_string(s.cluster));
  plan.Setting("runs_per_thread", std::to_string(s.geometry.slots));
  AddSettings(s, problem.body.streams, plan);
  return absl::OkStatus();
}

}  // namespace kcd::gpu
