#include "base/text.h"

#include <algorithm>
#include <boost/endian/conversion.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace kcd {
namespace {

namespace utf = boost::locale::utf;
using boost::endian::order;

struct Character {
  char32_t code = 0;
  // In bytes. It is 0 if the bytes are not well-formed UTF-8.
  size_t length = 0;
};

Character FirstCharacter(std::string_view text) {
  const char* end = text.data();
  const char32_t code = utf::utf_traits<char>::decode(end, text.data() + text.size());
  if (code == utf::illegal || code == utf::incomplete) return {};
  return {code, static_cast<size_t>(end - text.data())};
}

// Whether a character drives a terminal, breaks a line, or changes the order or the look of the
// text around it. Joiners, variation selectors and tags are not among them, since words and emoji
// are spelt with those. client/python/kcd/_text.py has the same ranges.
bool IsControl(char32_t code) {
  struct Range {
    char32_t first, last;
  };
  constexpr Range kControls[] = {
      {0x0000, 0x001f},  // C0.
      {0x007f, 0x009f},  // Delete, and C1.
      {0x061c, 0x061c},  // The Arabic letter mark.
      {0x200e, 0x200f},  // The left-to-right and right-to-left marks.
      {0x2028, 0x202e},  // Line and paragraph separators, embeddings and overrides.
      {0x2066, 0x206f},  // Isolates, and the switches for mirroring, shaping and digits.
      {0xfff9, 0xfffb},  // Annotations, which lift text out of its line.
  };
  return std::ranges::any_of(
      kControls, [&](const Range& range) { return range.first <= code && code <= range.last; });
}

template <class Unit>
absl::StatusOr<std::string> WideToUtf8(std::string_view bytes, order saved) {
  const auto damaged = [] {
    return InvalidArgument("the file is damaged UTF-{}, or is not text; save it as UTF-8",
                           8 * sizeof(Unit));
  };
  if (bytes.size() % sizeof(Unit) != 0) return damaged();
  std::basic_string<Unit> units(bytes.size() / sizeof(Unit), 0);
  std::memcpy(units.data(), bytes.data(), bytes.size());
  for (Unit& unit : units) unit = boost::endian::conditional_reverse(unit, saved, order::native);
  try {
    return boost::locale::conv::utf_to_utf<char>(units, boost::locale::conv::stop);
  } catch (const boost::locale::conv::conversion_error&) {
    return damaged();
  }
}

// This is the rule of YAML 1.2, section 5.2: text starts with a byte-order mark or with an ASCII
// character, so its first bytes give its encoding.
absl::StatusOr<std::string> ToUtf8(std::string_view bytes) {
  const auto zero = [&](size_t i) { return i < bytes.size() && bytes[i] == 0; };
  if (zero(0) && zero(1)) return WideToUtf8<char32_t>(bytes, order::big);
  if (zero(2) && zero(3)) return WideToUtf8<char32_t>(bytes, order::little);
  if (bytes.starts_with("\xfe\xff") || zero(0)) return WideToUtf8<char16_t>(bytes, order::big);
  if (bytes.starts_with("\xff\xfe") || zero(1)) return WideToUtf8<char16_t>(bytes, order::little);
  return std::string(bytes);
}

// Edits between two names, where swapping neighbours is one edit and letter case is none.
size_t EditDistance(std::string_view a, std::string_view b) {
  const auto same = [](char x, char y) { return absl::ascii_tolower(x) == absl::ascii_tolower(y); };
  std::vector<size_t> older(b.size() + 1), old(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + !same(a[i - 1], b[j - 1])});
      if (i > 1 && j > 1 && same(a[i - 1], b[j - 2]) && same(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  KCD_ASSIGN_OR_RETURN(std::string text, ToUtf8(bytes));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  constexpr std::string_view kMark = "\ufeff";
  std::string_view whole = text;
  while (whole.starts_with(kMark)) whole.remove_prefix(kMark.size());
  for (size_t at = 0; at < whole.size();) {
    const auto [code, length] = FirstCharacter(whole.substr(at));
    if (code == 0) {
      return InvalidArgument(
          "line {} has the byte 0x{:02x}, which is not UTF-8 text; save it as UTF-8",
          std::ranges::count(whole.substr(0, at), '\n') + 1, static_cast<unsigned char>(whole[at]));
    }
    at += length;
  }
  return std::string(whole);
}

std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, length] = FirstCharacter(text);
    if (length > 0 && !IsControl(code)) {
      shown += text.substr(0, length);
    } else if (length > 1) {
      shown += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      shown += code == '\n' ? "\\n" : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 80;
  size_t end = 0;
  while (end < std::min(text.size(), kLongest)) {
    end += std::max<size_t>(FirstCharacter(text.substr(end)).length, 1);
  }
  return fmt::format("`{}{}`", Printable(text.substr(0, end)), end < text.size() ? "..." : "");
}

std::string DidYouMean(std::string_view name, std::span<const std::string> candidates) {
  constexpr size_t kLongestCompared = 256;
  if (name.size() > kLongestCompared) return "";
  const std::string* nearest = nullptr;
  size_t least = std::max<size_t>(1, (name.size() + 1) / 3) + 1;
  for (const std::string& candidate : candidates) {
    if (candidate.size() > kLongestCompared) continue;
    if (const size_t distance = EditDistance(name, candidate); distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  return nearest ? fmt::format("; did you mean {}?", Quoted(*nearest)) : "";
}

}  // namespace kcd
