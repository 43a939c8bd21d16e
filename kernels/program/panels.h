// Whether one kernel can compute the matrix products that its work takes, and how.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/fused/problem.h"
#include "kernels/program/index.h"

namespace kcd::program {

// The 16 bytes on which the rows of an operand must start.
inline constexpr int kAlignedElements = 8;

// The elements of one product that a frame takes.
struct Panel {
  NodeId product = -1;
  Position at;
  // The variable of the kernel's body.
  NodeId node = -1;
  // In memory.
  PlanTensor left;
  PlanTensor right;
};

// Nothing unless the panels have each element of their products once, and fit one tile.
std::optional<fused::Products> ArrangePanels(std::vector<Panel> panels, const Frame& frame);

// Whether the problem has products, and the rest of it is quick as their epilogue.
bool SuitsEpilogue(const fused::Problem& problem);

}  // namespace kcd::program
