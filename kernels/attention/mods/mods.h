// A request's score mod and mask mod, compiled, and written into kernels.
//
// A kernel gets the struct Captures, `ReportFaults(captures, faults)`, and the structs MaskMod and
// ScoreMod. Each of those has the stages of staged.h, and then
//
//   static Result At(captures, head, row, column[, distance, product, scale, from_table]);
//
// where the score is product * scale. The result has the `value` and the `faults`. For the backward
// pass, ScoreMod's has the `slope` with respect to the score instead, and one of `sites` for each
// look-up into a tensor whose gradient is wanted: the slope with respect to that element, and the
// address of its gradient.
//
// A band (band.cuh) stands for the commonest masks, and a short score mod is spliced into Hopper's
// kernels as PTX (spliced_score.cuh). So most mods find their kernel's C++ compiled.

#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention/common/kernel.h"
#include "kernels/attention/mods/band.h"
#include "kernels/attention/mods/staged.h"
#include "kernels/attention/mods/table.h"
#include "kernels/expr/compiler.h"
#include "kernels/plan/captures.h"

namespace kcd::attention {

class Mods {
 public:
  struct Options {
    // Whether functions of the score may take their fast forms.
    bool approximate = false;
    // Whether the kernels are those of the backward pass.
    bool backward = false;
  };

  Mods(PlanBuilder& plan, Options options) : plan_(plan), options_(options), captures_(plan) {}

  // Declares `captured` in the plan. A source that is empty leaves scores, or the mask, alone. The
  // mods may also read the `named` operands, but give them no gradients.
  absl::Status Compile(expr::Source score_mod, expr::Source mask_mod, const Operands& captured,
                       bool clamp_indices, const NamedOperands* named = nullptr);

  // Makes kernels apply the scale through the score mod, even where there is none.
  void ForceScoreMod() { has_score_mod_ = true; }

  // Returns null if no captured tensor has this name.
  const PlanTensor* CapturedTensor(std::string_view name) const;
  // The backward pass is to add the gradient of the captured `tensor` to `sums`, which are
  // laid out as `gradient`. They are float64 if `wide`, which is the same for every tensor.
  absl::Status WantGradient(const PlanTensor& tensor, const PlanTensor& gradient,
                            const v1::Address& sums, bool wide);

  // Looks for a Table in the score mod.
  void FindTable(const Extent& extent) {
    table_ = Table::Find(graph_, score_.node, tensors_, extent);
  }
  // As Table::ForTiles, or nothing if there is no table.
  std::optional<PlanTensor> TableForTiles(const Extent& extent) const {
    return table_ ? table_->ForTiles(extent, plan_) : std::nullopt;
  }
  // Whether some gradient that is wanted may add up several scores of one query.
  bool HasGradientAlongRows() const {
    return std::ranges::any_of(sites_,
                               [&](auto& site) { return !table_ || site.load != table_->load; });
  }
  bool has_gradients() const { return !sites_.empty(); }

  bool has_score_mod() const { return has_score_mod_; }
  bool has_mask() const { return has_mask_; }
  bool MaskIsBand() const { return band_.has_value(); }
  bool MaskDependsOn(Variable variable) const;
  // Whether the mask mod computes nothing costly for each position.
  bool MaskIsLight() const;
  bool IsBackward() const { return options_.backward; }
  // Whether the score mod, together with the mask mod if `with_mask`, needs few registers.
  bool AreLight(bool with_mask) const {
    return AreLight(std::array{score_.node, with_mask && !band_ ? mask_.node : score_.node});
  }
  // Whether a kernel calls the mod, where it would otherwise have a copy for each score of a
  // thread.
  bool ScoreIsLong() const;
  bool MaskIsLong() const { return IsLong(mask_); }

  struct Use {
    // Kernels with wgmma set this, since a function call would serialise their products.
    bool no_calls = false;
    // If this is false, the kernel's MaskMod keeps every position.
    bool with_mask = true;
    // From TableForTiles, if the kernel loads the table in tiles of so many queries.
    std::optional<PlanTensor> table;
    int table_queries = 0;
  };

  void WriteMask(Kernel& kernel) const;
  // Writes MaskMod, and MaskBounds (mask_bounds.h).
  void WriteForMapping(Kernel& kernel) const;
  void WriteForward(Kernel& kernel, const Use& use);
  void WriteBackward(Kernel& kernel, const Use& use);

 private:
  struct Site {
    expr::NodeId load;
    // The offset of the element's gradient in gradients_[gradient].
    expr::NodeId offset;
    size_t gradient;
  };

  bool AreLight(std::span<const expr::NodeId> roots) const;
  // Whether `roots` need a look-up or a long operation for each query or each key.
  bool HaveCostlyTerms(std::span<const expr::NodeId> roots) const;
  bool IsLong(const expr::TypedNode& mod) const;
  StagedMod StageMask(const expr::TypedNode& mask) const;
  StagedMod StageScore(std::span<const expr::NodeId> roots, const Use& use) const;
  // Has `values` take the table's element from the kernel, if that loads it.
  std::vector<expr::NodeId> WithTable(std::vector<expr::NodeId> values, const Use& use);
  // The member TableHead of ScoreMod.
  std::string TableHeadText(const Use& use) const;
  std::vector<expr::NodeId> MaskRoots() const { return {mask_.node, mask_.faults}; }
  // The struct Captures, as far as the mask needs it.
  ParameterStruct MaskCaptures(bool with_mask) const;
  // Writes what follows Captures, up to ScoreMod.
  void WriteMaskMod(Kernel& kernel, bool with_mask) const;
  // A pass's ScoreMod, which computes `roots`.
  struct Score {
    std::vector<expr::NodeId> roots;
    // As for ModText.
    std::string fields;
    std::function<std::string(const expr::Emitter&)> result;
    bool faults_vary = false;
    bool has_unit_slope = false;
  };
  void WriteBoth(Kernel& kernel, const Score& score, const Use& use) const;
  bool MaySplice(const StagedMod& staged, const Use& use) const;
  // `fields` become members of the struct, before `At`, which returns `{result}`.
  std::string ModText(std::string_view name, std::span<const expr::NodeId> roots,
                      const StagedMod& staged, std::string_view fields,
                      const std::function<std::string(const expr::Emitter&)>& result) const;

  PlanBuilder& plan_;
  Options options_;
  Captures captures_;
  std::vector<PlanTensor> tensors_;
  std::vector<v1::Address> gradients_;
  std::string_view sum_pointer_ = "float*";
  std::vector<Site> sites_;
  std::optional<Table> table_;
  std::optional<Band> band_;
  expr::Graph graph_;
  expr::NodeId score_variable_ = -1;
  expr::TypedNode score_;
  expr::TypedNode mask_;
  expr::TypedNode no_mask_;
  bool has_score_mod_ = false;
  bool has_mask_ = false;
};

}  // namespace kcd::attention
