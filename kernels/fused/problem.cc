#include "kernels/fused/problem.h"

#include <ranges>
#include <utility>

namespace kcd::fused {

std::vector<int> Problem::InOrder(bool reduced) const {
  std::vector<int> dims = order;
  std::erase_if(dims, [&](int dim) { return is_reduced[dim] != reduced; });
  return dims;
}

bool Problem::RowsAreAdjacent() const {
  for (const int dim : std::views::reverse(order)) {
    if (sizes[dim].example() != 1) return is_reduced[dim];
  }
  return false;
}

SymInt Problem::CountOf(std::span<const int> dims) const {
  SymInt count = 1;
  for (const int dim : dims) count = count * sizes[dim];
  return count;
}

std::vector<SymInt> Problem::PositionStrides() const {
  std::vector<SymInt> strides(sizes.size());
  SymInt stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (is_reduced[dim]) strides[dim] = std::exchange(stride, stride * sizes[dim]);
  }
  return strides;
}

}  // namespace kcd::fused
