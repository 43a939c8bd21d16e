#include "client/cpp/runtime/layout.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

namespace kcd::client {
namespace {

// Leaves room to add a few extents without overflow.
constexpr int64_t kLargestExtent = int64_t{1} << 60;

// A sum of terms step * x, where each x is any integer from 0 to its bound.
class BoundedSum {
 public:
  void Add(int64_t step, int64_t bound) {
    if (step > 0 && bound > 0) bounds_[step] += bound;
  }

  bool MayEqual(int64_t total) {
    terms_.resize(bounds_.size() + 1);
    size_t i = bounds_.size();
    for (const auto& [step, bound] : bounds_) {
      const Term& rest = terms_[i];
      terms_[--i] = {step, bound, rest.reach + step * bound, std::gcd(rest.divisor, step)};
    }
    return Search(0, total);
  }

 private:
  // `reach` and `divisor` are the greatest sum and the common divisor from this term on.
  struct Term {
    int64_t step = 0, bound = 0, reach = 0, divisor = 0;
  };

  bool Search(size_t i, int64_t total) {
    const Term& term = terms_[i];
    if (total == 0 || --budget_ < 0) return true;
    if (total < 0 || total > term.reach || total % term.divisor != 0) return false;
    const int64_t rest = terms_[i + 1].reach;
    for (int64_t x = std::min(term.bound, total / term.step);
         x >= 0 && total - x * term.step <= rest; --x) {
      if (Search(i + 1, total - x * term.step)) return true;
    }
    return false;
  }

  std::map<int64_t, int64_t> bounds_;
  // By falling step, and then an empty one.
  std::vector<Term> terms_;
  int budget_ = 100000;
};

bool IsEmpty(const Layout& layout) { return std::ranges::count(layout.sizes, 0) > 0; }

}  // namespace

std::vector<int64_t> ContiguousStrides(std::span<const int64_t> sizes) {
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(sizes[d], 1), &stride)) {
      stride = std::numeric_limits<int64_t>::max();
    }
  }
  return strides;
}

std::optional<int64_t> ExtentBytes(const Layout& layout) {
  if (IsEmpty(layout)) return 0;
  int64_t elements = 1;
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    int64_t span = 0;
    if (__builtin_mul_overflow(layout.sizes[d] - 1, layout.strides[d], &span) ||
        __builtin_add_overflow(elements, span, &elements)) {
      return std::nullopt;
    }
  }
  if (elements > kLargestExtent / layout.element_bytes) return std::nullopt;
  return elements * layout.element_bytes;
}

bool SameElements(const Layout& a, const Layout& b) {
  if (a.element_bytes != b.element_bytes || a.sizes != b.sizes) return false;
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.sizes[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

bool MayOverlapItself(const Layout& layout) {
  if (IsEmpty(layout)) return false;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] > 1) dims.emplace_back(layout.strides[d], layout.sizes[d] - 1);
  }
  std::ranges::sort(dims, std::greater());
  // Two coordinates first differ in dimension d, by 1 or more. The later dimensions, moved either
  // way, must make up for it.
  for (size_t d = 0; d < dims.size(); ++d) {
    BoundedSum sum;
    sum.Add(dims[d].first, dims[d].second - 1);
    int64_t total = -dims[d].first;
    for (const auto& [stride, last] : std::span(dims).subspan(d + 1)) {
      sum.Add(stride, 2 * last);
      total += stride * last;
    }
    if (sum.MayEqual(total)) return true;
  }
  return false;
}

bool MayOverlap(uint64_t a_address, const Layout& a, uint64_t b_address, const Layout& b) {
  if (IsEmpty(a) || IsEmpty(b)) return false;
  if (a_address > b_address) return MayOverlap(b_address, b, a_address, a);
  const uint64_t distance = b_address - a_address;
  if (distance >= static_cast<uint64_t>(*ExtentBytes(a))) return false;
  // A shared byte's offset from a's first byte, and its offset back from b's last, add up to the
  // distance between those two.
  BoundedSum sum;
  for (const Layout* layout : {&a, &b}) {
    sum.Add(1, layout->element_bytes - 1);
    for (size_t d = 0; d < layout->sizes.size(); ++d) {
      if (layout->sizes[d] == 1) continue;
      sum.Add(layout->strides[d] * layout->element_bytes, layout->sizes[d] - 1);
    }
  }
  return sum.MayEqual(static_cast<int64_t>(distance) + *ExtentBytes(b) - 1);
}

}  // namespace kcd::client
