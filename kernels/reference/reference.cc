#include "kernels/reference/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/expr/interpreter.h"

namespace kcd::reference {
namespace {

using expr::Number;
using expr::Op;

// Decoding a 16-bit float would take most of attention's time.
template <DType kDType>
double Decode(const char* element) {
  static const std::vector<float> table = [] {
    std::vector<float> all(1 << 16);
    for (uint32_t bits = 0; bits < all.size(); ++bits) {
      all[bits] = static_cast<float>(expr::ReadElement(&bits, kDType).f);
    }
    return all;
  }();
  uint16_t bits = 0;
  std::memcpy(&bits, element, sizeof bits);
  return table[bits];
}

std::string Spell(Number value, DType dtype) {
  if (dtype == DType::kFloat64) return fmt::format("{}", value.f);
  return IsFloat(dtype) ? fmt::format("{}", static_cast<float>(value.f)) : std::to_string(value.i);
}

std::string Spell(const Bounds& bounds, DType dtype) {
  if (IsFloat(dtype) && bounds.low.f > bounds.high.f) return "nan";
  const std::string low = Spell(bounds.low, dtype);
  const std::string high = Spell(bounds.high, dtype);
  return (low == high ? low : fmt::format("from {} to {}", low, high)) +
         (bounds.nan ? ", or nan" : "");
}

// Those with a NaN come first, since infinities are more often meant.
std::set<int64_t> RowsThatAreNotFinite(const Evidence& evidence, int64_t most,
                                       const RowOf& row_of) {
  std::set<int64_t> rows;
  for (const bool nan : {true, false}) {
    for (const auto& result : evidence.results) {
      result.second.ForEachNonFinite(nan, [&](std::span<const int64_t> at) {
        const int64_t row = row_of(result.first, at);
        if (row >= 0) rows.insert(row);
        return row >= 0 && std::ssize(rows) < most;
      });
    }
  }
  return rows;
}

}  // namespace

int64_t View::Offset(std::span<const int64_t> coordinates) const {
  int64_t offset = 0;
  for (size_t back = 1; back <= std::min(coordinates.size(), sizes.size()); ++back) {
    const size_t dim = sizes.size() - back;
    if (sizes[dim] > 1) offset += coordinates[coordinates.size() - back] * strides[dim];
  }
  return offset;
}

Number View::Load(int64_t offset) const {
  if (static_cast<uint64_t>(offset) >= memory.size() / element_bytes) return {};
  const char* element = memory.data() + offset * element_bytes;
  if (dtype == DType::kFloat16) return {.f = Decode<DType::kFloat16>(element)};
  if (dtype == DType::kBFloat16) return {.f = Decode<DType::kBFloat16>(element)};
  return expr::ReadElement(element, dtype);
}

void View::ForEachNonFinite(bool nan,
                            const std::function<bool(std::span<const int64_t>)>& visit) const {
  if (!IsFloat(dtype) || memory.empty()) return;
  // The longest stride moves the slowest, so that memory is read in order.
  std::vector<int> moving;
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] > 0) moving.push_back(dim);
  }
  std::ranges::sort(moving, {}, [&](int dim) { return strides[dim]; });
  std::vector<int64_t> at(rank());
  for (int64_t offset = 0;;) {
    const double value = Load(offset).f;
    if ((nan ? std::isnan(value) : std::isinf(value)) && !visit(at)) return;
    auto dim = moving.begin();
    for (; dim != moving.end() && at[*dim] + 1 == sizes[*dim]; ++dim) {
      offset -= std::exchange(at[*dim], 0) * strides[*dim];
    }
    if (dim == moving.end()) return;
    ++at[*dim];
    offset += strides[*dim];
  }
}

Formulas::Formulas(const Evidence& evidence)
    : scope{.clamp_indices = evidence.request.clamp_indices()} {
  for (const auto& [name, view] : evidence.inputs) {
    const expr::TableLayout layout = {.empty = view.memory.empty()};
    scope.tensors.push_back({.name = name,
                             .operand = static_cast<int>(tensors.size()),
                             .dtype = view.dtype,
                             .rank = view.rank(),
                             .layout = [layout] { return layout; }});
    tensors.push_back(view);
  }
  for (const v1::Scalar& scalar : evidence.request.scalars()) {
    const auto value = evidence.scalars.find(scalar.name());
    const absl::StatusOr<DType> dtype = ParseDType(scalar.dtype());
    if (value == evidence.scalars.end() || !dtype.ok()) continue;
    scope.scalars.push_back({scalar.name(), static_cast<int>(scalars.size()), *dtype});
    scalars.push_back(value->second);
  }
}

Evaluator::Evaluator(const Formulas& formulas, std::span<const expr::NodeId> roots)
    : formulas_(formulas), values_(formulas.graph.size()) {
  for (const expr::NodeId id : formulas.graph.Reachable(roots)) {
    const expr::Node& node = formulas.graph[id];
    if (node.op == Op::kVariable) continue;
    if (node.depends_on != 0) {
      order_.push_back(id);
    } else {
      values_[id] = Evaluate(node);
    }
  }
}

void Evaluator::Run() {
  for (const expr::NodeId id : order_) values_[id] = Evaluate(formulas_.graph[id]);
}

Bounds Evaluator::Evaluate(const expr::Node& node) const {
  const expr::Graph& graph = formulas_.graph;
  switch (node.op) {
    case Op::kConstant:
    case Op::kAddress:
      return Bounds::Of(node.value);
    case Op::kScalar:
      return Bounds::Of(formulas_.scalars[node.operand]);
    case Op::kSize:
      return Bounds::Of({.i = formulas_.tensors[node.operand].sizes[node.dim]});
    case Op::kStride:
      return Bounds::Of({.i = formulas_.tensors[node.operand].strides[node.dim]});
    case Op::kLoad: {
      const Bounds& offset = values_[node.arg[1]];
      if (offset.low.i != offset.high.i) return Bounds::Anything(node.dtype);
      return Bounds::Of(formulas_.tensors[graph[node.arg[0]].operand].Load(offset.low.i));
    }
    case Op::kCast:
      return CastBounds(values_[node.arg[0]], graph[node.arg[0]].dtype, node.dtype);
    default: {
      const std::span<const expr::NodeId> ids = node.args();
      std::array<Bounds, 3> args;
      for (size_t i = 0; i < ids.size(); ++i) args[i] = values_[ids[i]];
      return ApplyToBounds(node.op, graph[ids.back()].dtype, {args.data(), ids.size()},
                           ids.front() == ids.back(), formulas_.forms);
    }
  }
}

Tally::Tally(const Evidence& evidence) {
  for (const auto& [name, view] : evidence.results) {
    if (IsFloat(view.dtype) || !evidence.ignore_non_float) counts_[name].result = &view;
  }
}

void Tally::Compare(const std::string& name, std::span<const int64_t> coordinates,
                    const Bounds& right) {
  const auto found = counts_.find(name);
  if (found == counts_.end()) return;
  Count& count = found->second;
  count.checked.fetch_add(1, std::memory_order_relaxed);
  if (right.Holds(count.result->At(coordinates), count.result->dtype)) return;
  const std::scoped_lock lock(mutex_);
  if (count.wrong++ == 0 || std::ranges::lexicographical_compare(coordinates, count.first)) {
    count.first.assign(coordinates.begin(), coordinates.end());
    count.right = right;
  }
}

std::optional<std::string> Tally::Verdict() const {
  for (const auto& [name, count] : counts_) {
    if (count.wrong == 0) continue;
    const DType dtype = count.result->dtype;
    return fmt::format(
        "`{0}` differs from the float64 reference; {1} of the {2} elements checked are "
        "wrong: {0}[{3}] is {4}, and should be {5}",
        name, count.wrong, count.checked.load(), absl::StrJoin(count.first, ", "),
        Spell(count.result->At(count.first), dtype), Spell(count.right, dtype));
  }
  return std::nullopt;
}

void Sample(const Evidence& evidence, int64_t count, int64_t most, const RowOf& row_of,
            const std::function<void(int64_t, int64_t)>& visit) {
  const int64_t wanted = evidence.check_all ? count : std::min(count, most);
  const int64_t parts = std::min<int64_t>(wanted, 256);
  if (parts <= 0) return;
  const std::set<int64_t> suspects =
      wanted < count ? RowsThatAreNotFinite(evidence, most, row_of) : std::set<int64_t>();
  const auto share = [&](int64_t total, int64_t part) {
    return total / parts * part + std::min(part, total % parts);
  };
  evidence.in_parallel(parts, [&](uint32_t part) {
    const int64_t first = share(count, part), end = share(count, part + 1);
    const int64_t length = share(wanted, part + 1) - share(wanted, part);
    const int64_t room = end - first - length;
    int64_t begin = first;
    if (part + 1 == parts) {
      begin += room;
    } else if (part > 0) {
      begin += static_cast<int64_t>(std::mt19937_64(part)() % (room + 1));
    }
    visit(begin, begin + length);
    const auto is_left = [&](int64_t row) { return row < begin || row >= begin + length; };
    for (auto row = suspects.lower_bound(first); row != suspects.end() && *row < end;) {
      const int64_t from = *row++;
      if (!is_left(from)) continue;
      int64_t to = from + 1;
      for (; row != suspects.end() && *row == to && to < end && is_left(to); ++row) ++to;
      visit(from, to);
    }
  });
}

int64_t ElementCount(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

void Unravel(int64_t number, std::span<const int64_t> sizes, std::span<int64_t> coordinates) {
  for (size_t dim = sizes.size(); dim-- > 0; number /= sizes[dim]) {
    coordinates[dim] = number % sizes[dim];
  }
}

}  // namespace kcd::reference
