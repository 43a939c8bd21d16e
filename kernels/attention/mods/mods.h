// A request's score mod and mask mod, compiled, and written into kernels.
//
// A kernel gets the struct Captures, `ReportFaults(captures, faults)`, and the structs MaskMod and
// ScoreMod. Each of those has the stages of staged.h, and then
//
//   static Result At(captures, head, row, column[, distance, product, scale]);
//
// where the score is product * scale. The result has the `value` and the `faults`. For the backward
// pass, ScoreMod's has the `slope` with respect to the score instead, and one of `sites` for each
// look-up into a tensor whose gradient is wanted: the slope with respect to that element, and the
// address of its gradient.

#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention/kernel.h"
#include "kernels/attention/mods/staged.h"
#include "kernels/expr/compiler.h"
#include "kernels/plan/captures.h"

namespace kcd::attention {

class Mods {
 public:
  // With `approximate`, functions of the score may take their fast forms.
  Mods(PlanBuilder& plan, bool approximate)
      : plan_(plan), approximate_(approximate), captures_(plan) {}

  // Declares `captured` in the plan. A source that is empty leaves scores, or the mask, alone.
  absl::Status Compile(expr::Source score_mod, expr::Source mask_mod, const Operands& captured,
                       bool clamp_indices);

  // Makes kernels apply the scale through the score mod, even where there is none.
  void ForceScoreMod() { has_score_mod_ = true; }

  // Null if there is none of this name.
  const PlanTensor* CapturedTensor(std::string_view name) const;
  // The backward pass is to add the gradient of the captured `tensor` to `gradient`.
  absl::Status WantGradient(const PlanTensor& tensor, const PlanTensor& gradient);

  bool has_score_mod() const { return has_score_mod_; }
  bool has_mask() const { return has_mask_; }
  bool MaskDependsOn(Variable variable) const;
  // Whether it computes nothing costly for each position.
  bool MaskIsLight() const;
  // Whether all that a kernel has of them needs few registers.
  bool AreLight(bool with_mask) const {
    return AreLight(std::array{score_.node, with_mask ? mask_.node : score_.node});
  }

  struct Use {
    // For kernels with wgmma, which a call would serialise.
    bool no_calls = false;
    // Otherwise the kernel's MaskMod keeps everything.
    bool with_mask = true;
  };

  void WriteMask(Kernel& kernel) const { WriteCommon(kernel, {}, {}); }
  // MaskMod and MaskBounds (mask_bounds.h).
  void WriteForMapping(Kernel& kernel) const;
  void WriteForward(Kernel& kernel, Use use) const;
  void WriteBackward(Kernel& kernel, Use use);

 private:
  struct Site {
    expr::NodeId load;
    // Of the element's gradient, in gradients_[gradient].
    expr::NodeId offset;
    size_t gradient;
  };

  bool AreLight(std::span<const expr::NodeId> roots) const;
  // Whether they look something up, or compute at length, for each query or each key.
  bool HaveCostlyTerms(std::span<const expr::NodeId> roots) const;
  expr::EmitOptions ScoreOptions(Use use) const;
  std::vector<expr::NodeId> MaskRoots() const { return {mask_.node, mask_.faults}; }
  // Writes all but ScoreMod, which is computed from `score_roots`.
  void WriteCommon(Kernel& kernel, std::vector<expr::NodeId> score_roots, Use use) const;
  // `fields` become members of the struct, before `At`, which returns `{result}`.
  std::string ModText(std::string_view name, std::span<const expr::NodeId> roots,
                      const expr::EmitOptions& options, std::string_view fields,
                      const std::function<std::string(const expr::Emitter&)>& result) const;

  PlanBuilder& plan_;
  bool approximate_;
  Captures captures_;
  std::vector<PlanTensor> tensors_;
  std::vector<PlanTensor> gradients_;
  std::vector<Site> sites_;
  expr::Graph graph_;
  expr::NodeId score_variable_ = -1;
  expr::Value score_;
  expr::Value mask_;
  expr::Value no_mask_;
  bool has_score_mod_ = false;
  bool has_mask_ = false;
};

}  // namespace kcd::attention
