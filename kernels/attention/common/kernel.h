// One of attention's kernels, as a planner puts it together: the generated text that precedes its
// header, its parameters, and its launch.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/attention/common/problem.h"
#include "kernels/plan/parameter_struct.h"

namespace kcd::attention {

// The most shared memory, in bytes, that one block may have.
int SharedMemoryLimit(const Target& target);

// The size of a SharedTile (kernels/device/shared_tile.cuh).
int TileBytes(int rows, int columns, DType dtype);

// The planner's side of the struct of this name in work_order.cuh.
struct WorkOrder {
  SymInt heads;
  SymInt all_heads;
  SymInt tiles_per_head;
  SymInt section_heads;

  // Each run of `sharing_heads` streams the same `streamed_bytes`. With `is_uneven`, some tiles
  // are much longer than others.
  static WorkOrder Of(SymInt batch, SymInt heads, SymInt tiles_per_head, SymInt sharing_heads,
                      SymInt streamed_bytes, bool is_uneven, PlanBuilder& plan);

  SymInt tiles() const { return all_heads * tiles_per_head; }
};

class Kernel {
 public:
  // `header`, under kernels/attention/, defines the kernel `symbol`.
  Kernel(PlanBuilder& plan, std::string symbol, std::string header);

  PlanBuilder& plan() { return plan_; }
  // The struct Params, which is the kernel's first parameter.
  ParameterStruct& params() { return params_; }

  // A header, under kernels/, that the generated text needs.
  void Include(std::string_view header);
  void Text(std::string_view text) { Text(text, text); }
  // For a kernel that has routines. What is compiled to PTX has `stand_in` in place of the text.
  void Text(std::string_view text, std::string_view stand_in);
  // Has the kernel compiled to PTX by itself, and the routines that `header` makes of `text`
  // inlined there (kernels/plan/assembly.h).
  void Routines(std::string_view includes, std::string_view text, std::string_view header);
  void Constant(std::string_view name, int value);
  void Flag(std::string_view name, bool value);
  void Type(std::string_view name, DType dtype);
  // Makes `captures` the kernel's second parameter. The text must declare it.
  void SecondParameter(const ParameterStruct& captures);

  // These add members to Params.

  // A TensorView, whose last dimension is `columns`. A float8 one may be `read_as` a 16-bit dtype.
  void View(std::string_view name, const PlanTensor& tensor, int columns,
            std::optional<DType> read_as = {});
  // A RowView, which is null without a tensor.
  void Rows(std::string_view name, const std::optional<PlanTensor>& tensor);
  // The same for a tensor that is [heads], or [batch or 1, heads or 1]. It is the same in each row.
  void Heads(std::string_view name, const std::optional<PlanTensor>& tensor);
  // A TensorMap, or a RaggedMap, whose box is one panel of `rows`. The tensor must have aligned
  // rows.
  void Boxes(std::string_view name, const PlanTensor& tensor, int rows, bool ragged);
  // The WorkOrder `order`.
  void Order(const WorkOrder& order);

  // Adds the kernel's module and its launch to the plan.
  void Launch(std::vector<SymInt> grid, int threads, int shared_bytes = 0,
              bool may_start_early = false) {
    LaunchAtMost(std::move(grid), threads, threads, shared_bytes, may_start_early);
  }
  // The same, for a kernel that takes any number of `threads` up to its kThreads, which is `most`.
  void LaunchAtMost(std::vector<SymInt> grid, SymInt threads, int most, int shared_bytes,
                    bool may_start_early);

 private:
  PlanBuilder& plan_;
  std::string symbol_;
  std::string header_;
  std::string includes_;
  std::string text_;
  std::string text_for_ptx_;
  std::string routines_;
  ParameterStruct params_;
  std::optional<v1::Parameter> captures_;
};

}  // namespace kcd::attention
