// Writes a long run of definitions as calls of short functions.
//
// A compiler's time on one function grows with about the square of its length, and kernels repeat
// in-line code for each element that a thread has. Pieces are compiled once, and each on its own.
//
// That starts at about 1,500 primitive operations in a GPU's fused kernel, at some thousands on the
// host, and at 400 in a mod. A reduction's code counts once for each pass that needs it.

#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/expr/graph.h"

namespace kcd::expr {

// A C++ constant that holds the value of a node.
struct Definition {
  NodeId node = -1;
  std::string_view type;
  std::string name;
  std::string value;
  // The nodes whose names `value` may hold. Those that the run does not define are ignored.
  std::vector<NodeId> uses;
};

// One `const T name = value;` line for each definition, after `indent`.
std::string InLine(std::span<const Definition> run, std::string_view indent);

// Statements that compute `run` in calls, after which only the `wanted` nodes have their names.
// Values may use any name of the enclosing scope. Whatever the run's length, that scope gets one
// call.
std::string InPieces(std::span<const Definition> run, std::span<const NodeId> wanted,
                     std::string_view indent);

}  // namespace kcd::expr
