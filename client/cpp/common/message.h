// Messages of several lines, as a client hands them to its user.

#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/text.h"

namespace kcd::client {

// Printable for each line of `text`. The line feeds between them stay, and one at the end goes.
inline std::string PrintableLines(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    shown += Printable(line) + (text.empty() ? "" : "\n");
  }
  return shown;
}

}  // namespace kcd::client
