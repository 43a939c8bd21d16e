#include "kernels/fused/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kcd::fused {

absl::StatusOr<std::vector<SymInt>> BroadcastSizes(std::span<const PlanTensor> tensors,
                                                   PlanBuilder& plan) {
  std::vector<SymInt> sizes;
  for (const PlanTensor& tensor : tensors) {
    if (tensor.sizes.size() > sizes.size()) {
      sizes.insert(sizes.begin(), tensor.sizes.size() - sizes.size(), 1);
    }
    const std::string others = &tensor == tensors.data() + 1
                                   ? fmt::format("`{}` has", tensors[0].name)
                                   : "a tensor before it has";
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      SymInt& size = sizes[sizes.size() - tensor.rank() + dim];
      const SymInt own = tensor.sizes[dim];
      if (!size.Is(1)) {
        const SymBool is_one = own == 1;
        KCD_RETURN_IF_ERROR(plan.Require(
            is_one || Select(size == 1, own, size) == own,
            fmt::format(
                "the shapes do not broadcast: `{}` has size {{}} in its dimension {}, where "
                "{} {{}}; counting from the last dimension, sizes must be equal or 1",
                tensor.name, dim, others),
            {own, size}));
      }
      size = Select(size == 1, own, size);
    }
  }
  return sizes;
}

std::vector<SymInt> BroadcastStrides(const PlanTensor& tensor, int rank) {
  std::vector<SymInt> strides(rank - tensor.rank(), 0);
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    strides.push_back(Select(tensor.sizes[dim] > 1, tensor.strides[dim], 0));
  }
  return strides;
}

std::vector<int> DimensionOrder(std::span<const PlanTensor> tensors, int rank) {
  // Positive if `a` lies outside `b`, negative if inside, and 0 if nothing says.
  const auto compare = [&](int a, int b) -> int64_t {
    for (const PlanTensor& tensor : tensors) {
      const auto stride = [&](int dim) {
        dim -= rank - tensor.rank();
        return dim >= 0 && tensor.sizes[dim].example() > 1 ? tensor.strides[dim].example() : 0;
      };
      if (stride(a) != 0 && stride(b) != 0 && stride(a) != stride(b)) return stride(a) - stride(b);
    }
    return 0;
  };
  // That is no strict weak order, so std::sort will not do.
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  for (int next = 1; next < rank; ++next) {
    int at = next;
    for (int outer = next - 1; outer >= 0; --outer) {
      const int64_t verdict = compare(order[at], order[outer]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[std::exchange(at, outer)], order[outer]);
    }
  }
  return order;
}

}  // namespace kcd::fused
