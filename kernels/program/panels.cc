#include "kernels/program/panels.h"

#include <algorithm>
#include <ranges>

namespace kcd::program {
namespace {

// The axes along which an index moves, outermost first, if they count through all of `size`. With a
// `run`, they count through every other run of that length.
std::optional<std::vector<int>> AxesOf(const Index& index, SymInt size, std::optional<SymInt> run,
                                       const Frame& frame) {
  if (!index.IsLinear() || !Same(index.offset, 0)) return std::nullopt;
  std::vector<int> axes = AllDimensions(frame.sizes.size());
  std::erase_if(axes, [&](int axis) { return index.steps[axis].Is(0); });
  std::ranges::sort(axes, std::greater(), [&](int axis) { return index.steps[axis].example(); });
  SymInt count = 1;
  const auto skip_run = [&] {
    if (!run || !Same(count, *run)) return;
    count = 2 * count;
    run.reset();
  };
  for (const int axis : std::views::reverse(axes)) {
    if (!Same(index.steps[axis], count)) return std::nullopt;
    count = count * frame.sizes[axis];
    skip_run();
  }
  return !run && Same(count, size) ? std::optional(axes) : std::nullopt;
}

bool AreOneView(const PlanTensor& a, const PlanTensor& b) {
  return a.name == b.name && a.in_workspace == b.in_workspace && a.byte_offset.Is(b.byte_offset) &&
         Same(a.sizes, b.sizes) && Same(a.strides, b.strides);
}

// Whether a tile can have one half of each. Sets `run` if they are of one product.
bool Pair(const Panel& first, const Panel& second, std::optional<SymInt>& run) {
  Position moved = second.at;
  if (first.product == second.product) {
    run = std::exchange(moved[2].offset, 0);
    // TMA starts a box only at a multiple of 16 bytes.
    const SymBool is_aligned = *run % kAlignedElements == 0;
    const SymBool fits =
        (2 * *run == first.right.sizes[1] && (is_aligned || first.right.strides[2] == 1)) ||
        *run % fused::kLongestShortRun == 0 ||
        (is_aligned && fused::kLongestShortRun % Max(*run, 1) == 0);
    if (!fits) return false;
  }
  const PlanTensor& a = first.right;
  const PlanTensor& b = second.right;
  return Same(first.at, moved) && AreOneView(first.left, second.left) && Same(a.sizes, b.sizes) &&
         Same((a.strides[2] == 1).AsInt(), (b.strides[2] == 1).AsInt()) &&
         Same((a.strides[0] == 0).AsInt(), (b.strides[0] == 0).AsInt());
}

}  // namespace

std::optional<fused::Products> ArrangePanels(std::vector<Panel> panels, const Frame& frame) {
  if (panels.empty() || panels.size() > 2) return std::nullopt;
  if (panels.back().at[2].offset.example() < panels[0].at[2].offset.example())
    std::ranges::reverse(panels);
  const Panel& first = panels[0];
  fused::Products products = {.left = first.left};
  if (panels.size() == 2 && !Pair(first, panels[1], products.run)) return std::nullopt;
  const Shape shape = {first.left.sizes[0], first.left.sizes[1], first.right.sizes[1]};
  std::vector<int> all;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto axes =
        AxesOf(first.at[dim], shape[dim], dim == 2 ? products.run : std::nullopt, frame);
    if (!axes) return std::nullopt;
    products.dims[dim] = *axes;
    all.insert(all.end(), axes->begin(), axes->end());
  }
  std::ranges::sort(all);
  if (all != AllDimensions(frame.sizes.size())) return std::nullopt;
  for (const Panel& panel : panels) {
    products.rights.push_back(panel.right);
    products.nodes.push_back(panel.node);
  }
  return products;
}

bool SuitsEpilogue(const fused::Problem& problem) {
  // Longer code would call its long operations, which serialises wgmma.
  constexpr size_t kMostInstructions = 256;
  constexpr size_t kMostStreams = 12;
  const fused::Body& body = problem.body;
  if (!problem.products || body.Instructions() > kMostInstructions ||
      body.streams.size() > kMostStreams)
    return false;
  const int column = problem.products->dims[2].back();
  return std::ranges::all_of(body.streams, [&](const fused::Stream& stream) {
    return !stream.tensor || (!stream.Scatters() && stream.strides[column].example() <= 1);
  });
}

}  // namespace kcd::program
