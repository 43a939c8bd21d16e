// Writes a mod as C++ in stages, so that a kernel computes each value only as often as it changes:
//
//   struct Head;    static Head AtHead(captures, b, h);
//   struct Row;     static Row AtRow(captures, head, q_idx);
//   struct Column;  static Column AtColumn(captures, head, kv_idx);
//
// The structs' members are the terms, and `Each(visit)` calls `visit` with every one.
// What is left is computed for each score, from those and `captures`, `distance` and `score`.

#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "kernels/expr/emitter.h"
#include "kernels/expr/graph.h"

namespace kcd::attention {

// The numbers of a mod's variables. In a score mod, kDistance stands for kv_idx - q_idx.
enum Variable { kScore, kB, kH, kQueryIndex, kKeyIndex, kDistance, kVariableCount };

enum class Stage { kHead, kRow, kColumn, kElement };

Stage StageOf(const expr::Node& node);

class StagedMod {
 public:
  // `graph` must outlive it.
  StagedMod(const expr::Graph& graph, std::span<const expr::NodeId> roots,
            const expr::EmitOptions& options);

  // The three structs and their functions.
  std::string EarlyStages() const;

  // An emitter for the last stage, to which the members of those structs are known.
  expr::Emitter ElementEmitter() const;

  // The nodes that an early stage hands on, and the name of one in its struct.
  const std::vector<expr::NodeId>& Members(Stage stage) const {
    return members_.at(static_cast<size_t>(stage));
  }
  static std::string MemberName(expr::NodeId node);

 private:
  std::string EarlyStage(Stage stage) const;
  void BindMembers(Stage stage, expr::Emitter& emitter) const;
  void BindVariables(Stage stage, expr::Emitter& emitter) const;

  const expr::Graph& graph_;
  expr::EmitOptions options_;
  std::vector<expr::NodeId> variables_;
  std::array<std::vector<expr::NodeId>, 3> members_;
};

}  // namespace kcd::attention
