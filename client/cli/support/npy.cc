#include "client/cli/support/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>

#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/cpp/runtime/layout.h"
#include "client/cpp/runtime/operands.h"

namespace kcd::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct Code {
  std::string_view text;
  DType dtype;
};
constexpr std::array<Code, 9> kCodes = {{{"b1", DType::kBool},
                                         {"u1", DType::kUint8},
                                         {"i1", DType::kInt8},
                                         {"i2", DType::kInt16},
                                         {"i4", DType::kInt32},
                                         {"i8", DType::kInt64},
                                         {"f2", DType::kFloat16},
                                         {"f4", DType::kFloat32},
                                         {"f8", DType::kFloat64}}};

absl::Status Damaged() {
  return InvalidArgument("the .npy header is damaged; save the array again");
}

// Reads the Python dict literal that describes the array.
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view text) : rest_(text) {}

  bool Take(std::string_view token) {
    SkipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  std::optional<std::string_view> String() {
    const char quote = Take("'") ? '\'' : Take("\"") ? '"' : '\0';
    const size_t end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) return std::nullopt;
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::optional<std::vector<int64_t>> Shape() {
    if (!Take("(")) return std::nullopt;
    std::vector<int64_t> sizes;
    while (!Take(")")) {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) return std::nullopt;
      rest_.remove_prefix(end - rest_.data());
      sizes.push_back(size);
      Take("L");  // Python 2's long.
      Take(",");
    }
    return sizes;
  }

 private:
  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n"), rest_.size()));
  }

  std::string_view rest_;
};

struct Header {
  std::optional<std::string_view> type;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> sizes;
};

absl::StatusOr<Header> ParseHeader(std::string_view text) {
  HeaderReader reader(text);
  Header header;
  if (!reader.Take("{")) return Damaged();
  while (!reader.Take("}")) {
    const std::optional<std::string_view> key = reader.String();
    if (!key || !reader.Take(":")) return Damaged();
    if (key == "descr") {
      if (reader.Take("[")) return InvalidArgument("the array has named fields; save one of them");
      header.type = reader.String();
    } else if (key == "shape") {
      header.sizes = reader.Shape();
    } else if (key == "fortran_order" && reader.Take("True")) {
      header.fortran_order = true;
    } else if (key == "fortran_order" && reader.Take("False")) {
      header.fortran_order = false;
    } else {
      return Damaged();
    }
    reader.Take(",");
  }
  if (!header.type || !header.fortran_order || !header.sizes) return Damaged();
  return header;
}

absl::StatusOr<DType> ParseType(std::string_view type, DType raw_dtype) {
  const std::string_view code = type.substr(std::min(type.find_first_not_of("<>|="), type.size()));
  if (const auto found = std::ranges::find(kCodes, code, &Code::text); found != kCodes.end()) {
    return found->dtype;
  }
  const bool numpy_lacks_it = std::ranges::count(kCodes, raw_dtype, &Code::dtype) == 0;
  if (numpy_lacks_it && (code == fmt::format("V{}", SizeOf(raw_dtype)) ||
                         (code == "f1" && raw_dtype == DType::kFloat8E5M2))) {
    return raw_dtype;
  }
  return InvalidArgument("kcd has no dtype for NumPy's {}; convert the array with astype()",
                         Quoted(type));
}

}  // namespace

absl::StatusOr<Array> ParseNpy(std::string_view file, DType raw_dtype) {
  if (file.starts_with("PK")) {
    return InvalidArgument(
        "this is an archive, as numpy.savez and torch.save write; save one array with numpy.save");
  }
  if (!file.starts_with(kMagic)) {
    return InvalidArgument("this is not a .npy file; write one with numpy.save");
  }
  if (file.size() < kMagic.size() + 6) return Damaged();
  const int version = static_cast<unsigned char>(file[kMagic.size()]);
  if (version < 1 || version > 3) {
    return InvalidArgument("the .npy format's version is {}, and kcd reads 1 to 3", version);
  }
  file.remove_prefix(kMagic.size() + 2);
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, file.data(), length_bytes);
  file.remove_prefix(length_bytes);
  if (length > file.size()) return Damaged();
  KCD_ASSIGN_OR_RETURN(const Header header, ParseHeader(file.substr(0, length)));
  file.remove_prefix(length);

  KCD_ASSIGN_OR_RETURN(const DType dtype, ParseType(*header.type, raw_dtype));
  client::Layout layout{SizeOf(dtype), *header.sizes, client::ContiguousStrides(*header.sizes)};
  const std::optional<int64_t> expected = client::ExtentBytes(layout);
  if (!expected || std::cmp_less(file.size(), *expected)) {
    return InvalidArgument("the file is cut short: {} bytes are too few for {} of shape {}",
                           file.size(), Name(dtype), client::FormatSizes(layout.sizes));
  }
  if (std::cmp_greater(file.size(), *expected)) {
    return InvalidArgument("{} bytes follow the array; save one array to a file",
                           file.size() - *expected);
  }

  if (*header.fortran_order) {
    layout.strides =
        client::ContiguousStrides(std::vector(layout.sizes.rbegin(), layout.sizes.rend()));
    std::ranges::reverse(layout.strides);
  }
  Array array{dtype, layout.sizes, Gather(file, layout)};
  if (header.type->starts_with('>')) {
    for (auto at = array.bytes.begin(); at != array.bytes.end(); at += layout.element_bytes) {
      std::reverse(at, at + layout.element_bytes);
    }
  }
  return array;
}

std::string EncodeNpy(const Array& array) {
  const auto code = std::ranges::find(kCodes, array.dtype, &Code::dtype);
  if (code == kCodes.end()) return EncodeNpy(*Convert(array, DType::kFloat32));

  std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                  SizeOf(array.dtype) == 1 ? '|' : '<', code->text,
                  absl::StrJoin(array.sizes, ", "), array.sizes.size() == 1 ? "," : "");
  // The data starts at a multiple of 64 bytes.
  const size_t before = kMagic.size() + 4;
  header.resize((before + header.size() + 64) / 64 * 64 - before - 1, ' ');
  header += '\n';
  std::string file(kMagic);
  file += {1, 0, static_cast<char>(header.size() & 0xff), static_cast<char>(header.size() >> 8)};
  return file.append(header).append(array.bytes);
}

}  // namespace kcd::cli
