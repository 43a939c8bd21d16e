#include "kernels/expr/pieces.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <unordered_map>

namespace kcd::expr {
namespace {

// NVRTC slows down both on long functions and on very many of them.
constexpr size_t kPieceLength = 384;

// The body has the parameter `parameter`, which is given `argument`. Both may be empty.
std::string Called(std::string_view body, std::string_view indent, std::string_view parameter = "",
                   std::string_view argument = "") {
  return fmt::format("{0}[&]({2}) __attribute__((noinline)) {{\n{1}{0}}}({3});\n", indent, body,
                     parameter, argument);
}

}  // namespace

std::string InLine(std::span<const Definition> run, std::string_view indent) {
  std::string code;
  for (const Definition& each : run) {
    code += fmt::format("{}const {} {} = {};\n", indent, each.type, each.name, each.value);
  }
  return code;
}

// A value that leaves its piece waits in the struct `kept`. It is stored as soon as it exists and
// loaded just before its first use, so that no piece needs many registers.
std::string InPieces(std::span<const Definition> run, std::span<const NodeId> wanted,
                     std::string_view indent) {
  std::unordered_map<NodeId, size_t> places;
  for (size_t i = 0; i < run.size(); ++i) places[run[i].node] = i;
  const auto places_before = [&](std::span<const NodeId> nodes, size_t end) {
    std::set<size_t> found;
    for (const NodeId id : nodes) {
      const auto place = places.find(id);
      if (place != places.end() && place->second < end) found.insert(place->second);
    }
    return found;
  };
  const std::set<size_t> results = places_before(wanted, run.size());
  std::set<size_t> kept = results;
  for (size_t i = 0; i < run.size(); ++i) {
    kept.merge(places_before(run[i].uses, i - i % kPieceLength));
  }

  const std::string outer = fmt::format("{}  ", indent);
  const std::string inner = outer + "  ";
  std::string body = outer + "struct Kept {";
  for (const size_t i : kept) body += fmt::format(" {} {};", run[i].type, run[i].name);
  body += " } kept;\n";
  for (size_t first = 0; first < run.size(); first += kPieceLength) {
    std::string piece;
    std::set<size_t> loaded;
    for (size_t i = first; i < std::min(first + kPieceLength, run.size()); ++i) {
      for (const size_t used : places_before(run[i].uses, first)) {
        if (!loaded.insert(used).second) continue;
        piece += fmt::format("{0}[[maybe_unused]] const {1} {2} = kept.{2};\n", inner,
                             run[used].type, run[used].name);
      }
      piece += InLine(run.subspan(i, 1), inner);
      if (kept.contains(i)) piece += fmt::format("{0}kept.{1} = {1};\n", inner, run[i].name);
    }
    // With __restrict__, a store to `kept` does not make the compiler load other values again.
    body += Called(piece, outer, "Kept& __restrict__ kept", "kept");
  }

  std::string declarations;
  for (const size_t i : results) {
    declarations += fmt::format("{}{} {};\n", indent, run[i].type, run[i].name);
    body += fmt::format("{0}{1} = kept.{1};\n", outer, run[i].name);
  }
  return declarations + Called(body, indent);
}

}  // namespace kcd::expr
