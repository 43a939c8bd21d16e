// Writes the loops that compute nodes for each element `i` of a run.
//
// An operation that only a library can vectorise (bulk.cuh) stands between two loops, and values
// pass from loop to loop in buffers.

#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "kernels/expr/emitter.h"

namespace kcd::host {

// Stands for one C++ scope, as an Emitter does. A copy serves an inner scope.
class LoopWriter {
 public:
  // The statements that use the results, at the end of the last loop.
  using Sink = std::function<std::string(const expr::Emitter&)>;

  // `in_pieces` is as in EmitOptions, and only for code that is not vectorised.
  LoopWriter(const expr::Graph& graph, bool vectorised, bool in_pieces);

  // As Emitter::Bind. The expression may use `i`.
  void Bind(expr::NodeId node, std::string expression);
  bool Knows(expr::NodeId node) const { return known_.contains(node); }

  // Straight-line code for the nodes under `roots` that are the same for every element.
  std::string Uniform(std::span<const expr::NodeId> roots);

  // `length` is an expression.
  std::string Loops(std::span<const expr::NodeId> roots, std::string_view length,
                    const Sink& sink) const;

 private:
  bool IsBulk(expr::NodeId id) const;

  const expr::Graph* graph_;
  bool vectorised_;
  bool in_pieces_;
  expr::Emitter emitter_;
  std::set<expr::NodeId> known_;
};

// Declares room for a run.
std::string DeclareBuffer(std::string_view type, std::string_view name);

}  // namespace kcd::host
