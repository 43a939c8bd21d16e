// What a pointwise kernel or a reduction computes, whatever the layout and the target.

#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/expr/compiler.h"
#include "kernels/pointwise/schedule.h"

namespace kcd::pointwise {

struct Folded {
  expr::Fold kind;
  expr::NodeId input;
  // A variable.
  expr::NodeId result;
  // How many passes over the row must end before its own can start.
  int pass = 0;
};

struct Body {
  expr::Graph graph;
  // For each stream: the variable that it gives, or the value that it takes, which is of
  // ComputeType of the tensor's dtype.
  std::vector<expr::NodeId> nodes;
  // The outputs' nodes that the code itself rounds. Another kernel may compute such a value again
  // and must get the same bits, so nothing in it is approximate.
  std::vector<expr::NodeId> settled;
  // Of the outputs that have every element.
  expr::NodeId faults = -1;

  // The rest is for a reduction. A fold comes after those that it needs.
  std::vector<Folded> folds;
  // Of the reduced outputs.
  expr::NodeId reduced_faults = -1;
  // Variables: the length of a row, and an element's place in it, by PyTorch's count.
  expr::NodeId count = -1;
  expr::NodeId position = -1;

  // The result of a fold, which is added unless it is there. A new one's variable is `number` plus
  // the count of those before it.
  expr::NodeId AddFold(expr::Fold kind, expr::NodeId input, int number);
  // Drops the folds that no output needs, and gives each of the others the earliest pass.
  void OrderFolds();

  std::vector<expr::NodeId> Roots() const;
  // Roughly.
  size_t Instructions() const;
  // Whether one function of it all would be slow to compile.
  bool NeedsPieces() const;
  // Whether a fold gives a position.
  bool NeedsPosition() const;
  // Those that fold. Writing the outputs that have every element is pass number Passes().
  int Passes() const;
  // What that pass computes for each element.
  std::vector<expr::NodeId> RootsOfPass(int pass, std::span<const Stream> streams) const;
  std::vector<expr::NodeId> ReducedRoots(std::span<const Stream> streams) const;
  // The streams that `roots` read, by index.
  std::vector<size_t> StreamsOf(std::span<const expr::NodeId> roots,
                                std::span<const Stream> streams) const;
  // Such as "fold::Sum<float>" (kernels/device/fold.cuh).
  std::string TypeOf(const Folded& fold) const;

  // The nodes in which a small relative error does no harm: they reach the results only through
  // operations that do not magnify it, and are then rounded to 16 bits.
  std::vector<bool> TolerantNodes(std::span<const Stream> streams) const;
};

}  // namespace kcd::pointwise
