#include "kernels/attention/attention.h"

#include <algorithm>
#include <set>

#include "kernels/attention/backward/backward.h"
#include "kernels/attention/forward/forward.h"

namespace kcd::attention {
namespace {

using Names = std::set<std::string, std::less<>>;

// The tensors that attention itself reads or writes for this request.
Names OwnTensors(const v1::Attention& request) {
  Names names = {"query", "key", "value", "out"};
  if (request.return_lse() || request.backward()) names.insert("lse");
  if (request.backward()) {
    names.insert({"grad_out", "grad_query", "grad_key", "grad_value"});
    if (!request.sinks().empty()) names.insert("grad_" + request.sinks());
    if (request.return_lse()) names.insert("grad_lse");
    for (const std::string& name : request.captured_gradients()) names.insert("grad_" + name);
  } else if (request.return_max_scores()) {
    names.insert("max_scores");
  }
  if (request.dropout() != 0) names.insert("dropout_seed");
  if (request.has_block_mask()) {
    names.insert({"kv_num_blocks", "kv_indices"});
    if (!request.block_mask().no_full_lists())
      names.insert({"full_kv_num_blocks", "full_kv_indices"});
  }
  return names;
}

// The operands that only the mods can use.
absl::StatusOr<Operands> Captured(const v1::Attention& request, const Operands& operands,
                                  const NamedOperands& named) {
  Names own = OwnTensors(request);
  for (const std::string& name : own) {
    if (named.Has(name))
      return InvalidArgument("the name `{}` is reserved; rename that operand", name);
  }
  Operands captured = operands;
  std::erase_if(captured.tensors,
                [&](const TensorSpec& tensor) { return own.contains(tensor.name); });

  v1::Attention with_all;
  with_all.set_backward(true);
  with_all.set_return_lse(true);
  with_all.mutable_block_mask();
  own.merge(OwnTensors(with_all));
  own.insert("max_scores");
  KCD_RETURN_IF_ERROR(
      CheckNamesFree(captured, [&](std::string_view name) { return own.contains(name); }));
  const auto is_named = [&](const auto& operand) { return named.Has(operand.name); };
  std::erase_if(captured.tensors, is_named);
  std::erase_if(captured.scalars, is_named);
  return captured;
}

}  // namespace

absl::Status PlanAttention(const v1::CompileKernelRequest& request, const Operands& operands,
                           PlanBuilder& plan) {
  const v1::Attention& attention = request.attention();
  KCD_RETURN_IF_ERROR(CheckTarget(plan.target()));
  if (!attention.backward() && !attention.captured_gradients().empty()) {
    return InvalidArgument("attention.captured_gradients is for the backward pass; set `backward`");
  }
  NamedOperands named(operands, plan);
  KCD_ASSIGN_OR_RETURN(const Problem problem, ReadProblem(attention, operands, named, plan));
  KCD_ASSIGN_OR_RETURN(const Operands captured, Captured(attention, operands, named));

  const bool single = problem.dtype == DType::kFloat32;
  Mods mods(plan, {.approximate = !single, .backward = attention.backward()});
  KCD_RETURN_IF_ERROR(mods.Compile({"attention.score_mod", attention.score_mod()},
                                   {"attention.mask_mod", attention.mask_mod()}, captured,
                                   request.clamp_indices(), &named));
  // Without a score mod, kernels fold the scale into the exponent. That needs an ordinary positive
  // scale, and rounds too coarsely for float32.
  if (single || problem.scale < 0x1p-40F || problem.scale > 0x1p40F) mods.ForceScoreMod();
  if (!single) mods.FindTable(problem);
  KCD_ASSIGN_OR_RETURN(Masking masking, Masking::Read(attention, problem, mods, operands, plan));

  std::optional<SequenceIndex> index;
  if (problem.sequences) index.emplace(problem, plan);
  const Context context = {
      attention, operands, problem, mods, masking, plan, index ? &*index : nullptr};
  return attention.backward() ? PlanBackward(context) : PlanForward(context);
}

}  // namespace kcd::attention
