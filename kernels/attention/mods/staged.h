// Writes a mod as C++ in stages, so that a kernel computes each value only as often as it changes:
//
//   struct Head;    static Head AtHead(captures, b, h);
//   struct Row;     static Row AtRow(captures, head, q_idx);
//   struct Column;  static Column AtColumn(captures, head, kv_idx);
//
// The structs' members are the terms, and `Each(visit)` calls `visit` with every one.
// What is left is computed for each score, from those and `captures`, `distance` and `score`.

#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/expr/emitter.h"
#include "kernels/expr/graph.h"

namespace kcd::attention {

// The numbers of a mod's variables. In a score mod, kDistance stands for kv_idx - q_idx, and
// kFromTable for the score's element of a Table.
enum Variable { kScore, kB, kH, kQueryIndex, kKeyIndex, kDistance, kFromTable };

enum class Stage { kHead, kRow, kColumn, kElement };

Stage StageOf(const expr::Node& node);

// A kernel has a copy of a mod for each score of a thread, so a longer one is called instead.
inline constexpr size_t kMostOperationsInLine = 400;
// The backward pass also copies the score mod's derivative, and its time to compile grows steeply
// much sooner. This limit counts only the operations of Stage::kElement.
inline constexpr size_t kMostBackwardOperationsInLine = 128;

class StagedMod {
 public:
  // `graph` must outlive the object. If the early stages would produce more than `most_terms`
  // terms, nothing is hoisted, and they hand on only their variables.
  StagedMod(const expr::Graph& graph, std::span<const expr::NodeId> roots,
            const expr::EmitOptions& options, size_t most_terms);

  // The stage that computes a node.
  Stage StageFor(expr::NodeId node) const;

  // The text of the structs Head, Row and Column, and of the functions that make them.
  std::string EarlyStages() const;

  // An emitter for the per-score stage, in which the members of Head, Row and Column have names.
  expr::Emitter ElementEmitter() const;

  // The nodes that an early stage hands on, and the name of one in its struct.
  const std::vector<expr::NodeId>& Members(Stage stage) const { return members_.at(stage); }
  static std::string MemberName(expr::NodeId node);

 private:
  std::set<expr::NodeId> HandedOn(std::span<const expr::NodeId> roots) const;
  std::string EarlyStage(Stage stage) const;
  void BindMembers(Stage stage, expr::Emitter& emitter) const;
  void BindVariables(Stage stage, expr::Emitter& emitter) const;

  const expr::Graph& graph_;
  expr::EmitOptions options_;
  bool hoists_ = true;
  std::vector<expr::NodeId> variables_;
  std::map<Stage, std::vector<expr::NodeId>> members_ = {
      {Stage::kHead, {}}, {Stage::kRow, {}}, {Stage::kColumn, {}}};
};

}  // namespace kcd::attention
