#include "kernels/fused/problem.h"

#include <algorithm>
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

int Problem::DimensionAcrossRows() const {
  int across = -1;
  bool along = false;
  for (const Stream& stream : body.streams) {
    if (!stream.tensor || stream.cached || stream.shift >= 0 ||
        !(stream.IsInput() || stream.role == Stream::Role::kOutput)) {
      continue;
    }
    for (const int dim : order) {
      if (stream.strides[dim].example() != 1 || sizes[dim].example() < kLeastTiledSize) continue;
      const auto is_in_row = [&](int other) { return stream.strides[other].example() != 0; };
      along |= is_reduced[dim];
      if (!is_reduced[dim] && std::ranges::any_of(Reduced(), is_in_row)) across = dim;
    }
  }
  return along ? across : -1;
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
