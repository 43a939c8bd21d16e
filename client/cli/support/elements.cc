#include "client/cli/support/elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/expr/interpreter.h"

namespace kcd::cli {
namespace {

using expr::Number;

// Calls visit(byte offset) for each element, in the order of a contiguous array.
template <class Visit>
void ForEachOffset(const client::Layout& layout, size_t dim, int64_t offset, const Visit& visit) {
  if (dim == layout.sizes.size()) return visit(offset * layout.element_bytes);
  for (int64_t i = 0; i < layout.sizes[dim]; ++i) {
    ForEachOffset(layout, dim + 1, offset + i * layout.strides[dim], visit);
  }
}

bool IsDense(const client::Layout& layout) {
  return client::ExtentBytes(layout) == 0 ||
         client::SameElements(
             layout, {layout.element_bytes, layout.sizes, client::ContiguousStrides(layout.sizes)});
}

// The inverse of expr::ReadElement, for values that the dtype holds exactly.
class ElementWriter {
 public:
  explicit ElementWriter(DType dtype) : dtype_(dtype) {
    // In every float format the bits count up through the magnitudes, and then reach NaN.
    for (uint16_t bits = 0; expr::IsStorageOnly(dtype); ++bits) {
      const double magnitude = expr::ReadElement(&bits, dtype).f;
      if (std::isnan(magnitude)) break;
      magnitudes_.push_back(magnitude);
    }
  }

  void Append(Number value, std::string& bytes) const {
    const auto append = [&](auto bits) {
      bytes.append(reinterpret_cast<const char*>(&bits), SizeOf(dtype_));
    };
    if (!IsFloat(dtype_)) return append(value.i);
    if (dtype_ == DType::kFloat64) return append(value.f);
    if (dtype_ == DType::kFloat32) return append(static_cast<float>(value.f));
    const int64_t sign = int64_t{1} << (8 * SizeOf(dtype_) - 1);
    if (std::isnan(value.f)) return append(sign - 1);
    const int64_t bits =
        std::ranges::lower_bound(magnitudes_, std::abs(value.f)) - magnitudes_.begin();
    append(std::signbit(value.f) ? sign | bits : bits);
  }

 private:
  DType dtype_;
  std::vector<double> magnitudes_;
};

double AsDouble(Number value, DType dtype) {
  return IsFloat(dtype) ? value.f : static_cast<double>(value.i);
}

}  // namespace

std::string Gather(std::string_view memory, const client::Layout& layout) {
  if (IsDense(layout)) return std::string(memory);
  std::string elements;
  ForEachOffset(layout, 0, 0,
                [&](int64_t offset) { elements += memory.substr(offset, layout.element_bytes); });
  return elements;
}

std::string Scatter(std::string_view elements, const client::Layout& layout) {
  if (IsDense(layout)) return std::string(elements);
  std::string memory(*client::ExtentBytes(layout), '\0');
  ForEachOffset(layout, 0, 0, [&](int64_t offset) {
    elements.remove_prefix(elements.copy(&memory[offset], layout.element_bytes));
  });
  return memory;
}

absl::StatusOr<Array> Convert(Array array, DType dtype) {
  if (array.dtype == dtype) return array;
  const ElementWriter writer(dtype);
  const size_t step = SizeOf(array.dtype);
  Array converted{dtype, array.sizes};
  converted.bytes.reserve(array.bytes.size() / step * SizeOf(dtype));
  for (size_t at = 0; at < array.bytes.size(); at += step) {
    const Number before = expr::ReadElement(&array.bytes[at], array.dtype);
    const Number after = expr::Convert(before, array.dtype, dtype);
    if (!IsFloat(dtype) && (IsFloat(array.dtype) ? static_cast<long double>(after.i) != before.f
                                                 : after.i != before.i)) {
      return InvalidArgument("element {} is {}, which {} cannot hold; convert it with astype()",
                             at / step, AsDouble(before, array.dtype), Name(dtype));
    }
    writer.Append(after, converted.bytes);
  }
  return converted;
}

std::string RandomElements(DType dtype, size_t count, std::mt19937_64& random) {
  // Drawing from a pool is much quicker than rounding each element.
  constexpr size_t kPool = size_t{1} << 16;
  const ElementWriter writer(dtype);
  std::normal_distribution<double> normal;
  std::uniform_int_distribution<int64_t> small(dtype == DType::kBool ? 0 : 1,
                                               dtype == DType::kBool ? 1 : 7);
  std::string pool;
  for (size_t i = 0; i < std::min(count, kPool); ++i) {
    writer.Append(IsFloat(dtype) ? expr::Convert({.f = normal(random)}, DType::kFloat64, dtype)
                                 : Number{.i = small(random)},
                  pool);
  }
  if (count <= kPool) return pool;
  const size_t step = SizeOf(dtype);
  std::string bytes(count * step, '\0');
  for (size_t at = 0; at < bytes.size(); at += step) {
    std::memcpy(&bytes[at], &pool[random() % kPool * step], step);
  }
  return bytes;
}

std::string Summary(const Array& array) {
  if (array.bytes.empty()) return "empty";
  double least = std::numeric_limits<double>::infinity();
  double greatest = -least;
  double sum = 0;
  size_t numbers = 0;
  size_t nans = 0;
  for (size_t at = 0; at < array.bytes.size(); at += SizeOf(array.dtype)) {
    const double value = AsDouble(expr::ReadElement(&array.bytes[at], array.dtype), array.dtype);
    ++(std::isnan(value) ? nans : numbers);
    if (std::isnan(value)) continue;
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    sum += value;
  }
  if (numbers == 0) return "all NaN";
  return fmt::format("min {:.6g}, max {:.6g}, mean {:.6g}{}", least, greatest,
                     sum / static_cast<double>(numbers),
                     nans > 0 ? fmt::format(", beside {} NaN", nans) : "");
}

}  // namespace kcd::cli
