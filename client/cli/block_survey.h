// Finds, on the CPU, which blocks of scores a mask keeps.

#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "client/cli/support/elements.h"
#include "kernels/expr/compiler.h"

namespace kcd::cli {

// A compiled mask mod of two variables, and the operands that it reads, by Node::operand.
struct Mask {
  enum Variable : uint8_t { kQueryIndex, kKeyIndex };

  expr::Graph graph;
  expr::TypedNode value;
  std::vector<expr::Fault> faults;
  std::vector<Array> tensors;
  std::vector<expr::Number> scalars;
};

// The queries, or the keys.
struct Axis {
  int64_t length = 0;
  int64_t block = 0;

  int64_t blocks() const { return (length + block - 1) / block; }
};

// What a block holds. One that holds both is partial.
enum Holds : uint8_t { kKept = 1, kMasked = 2 };

struct Survey {
  int64_t rows = 0;
  int64_t columns = 0;
  // Row by row, a set of Holds for each block. In a large mask, one block stands for several.
  std::vector<uint8_t> blocks;
  // False if only a sample of the blocks, or of some block's positions, was looked at.
  bool exact = true;
};

// Takes a few seconds at most. Neither length may be 0. A fault of the mask is an error.
absl::StatusOr<Survey> SurveyBlocks(const Mask& mask, Axis queries, Axis keys);

}  // namespace kcd::cli
