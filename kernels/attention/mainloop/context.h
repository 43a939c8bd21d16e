// What the planners of the forward and the backward pass both start from.

#pragma once

#include <initializer_list>
#include <string_view>

#include "kernels/attention/masking/masking.h"
#include "kernels/attention/sequences/index.h"

namespace kcd::attention {

struct Context {
  const v1::Attention& request;
  const Operands& operands;
  const Problem& problem;
  Mods& mods;
  Masking& masking;
  PlanBuilder& plan;
  // Null without sequences.
  SequenceIndex* index;

  // Why Hopper's kernels cannot move `tensors`, or "" if they can.
  std::string HopperObstacle(std::initializer_list<const PlanTensor*> tensors) const;
  // Whether there is no `obstacle`. Records the path, and its reason, as settings.
  bool ChooseHopper(const std::string& obstacle) const;

  // Gives `kernel` the constants and parameters that describe the problem's dtype and sizes.
  void DescribeProblem(Kernel& kernel) const;

  // Gives `kernel` the list `query_pieces`, if there are sequences, and the constant kPieceQueries.
  void DescribeQueryPieces(Kernel& kernel) const;

  // Gives `kernel` what it needs to draw the weights that dropout keeps.
  void DescribeDropout(Kernel& kernel) const;

  // How the main kernels use the mods. They have no mask mod if the masks are stored as bits.
  Mods::Use TileMods(bool no_calls) const { return {no_calls, !masking.StoresMasks()}; }
  bool TileModsAreLight() const { return mods.AreLight(!masking.StoresMasks()); }

  void RecordTile(TileSize tile) const;
};

}  // namespace kcd::attention
