#include "kernels/attention/mods/band.h"

#include <cstdlib>

#include "kernels/attention/mods/staged.h"

namespace kcd::attention {
namespace {

using expr::NodeId;
using expr::Op;

constexpr int64_t kFar = 1 << 30;
// No constant is larger, and a scalar that is much larger decides a comparison by itself.
constexpr int64_t kHuge = int64_t{1} << 40;
// A longer mask is no band that anyone writes, and this bounds the search of a graph that shares
// its nodes.
constexpr int kMostSteps = 64;

// query * q_idx + key * kv_idx + rest
struct Linear {
  int query = 0;
  int key = 0;
  SymInt rest;

  Linear operator+(const Linear& b) const { return {query + b.query, key + b.key, rest + b.rest}; }
  Linear operator-() const { return {-query, -key, 0 - rest}; }
};

class Finder {
 public:
  Finder(const expr::Graph& graph, const std::function<SymInt(const expr::Node&)>& scalar)
      : graph_(graph), scalar_(scalar) {}

  Band band() const { return {Min(first_, kFar), Max(end_, -kFar)}; }

  // Narrows the band to where the node has this `truth`. False if that is no band.
  bool Require(NodeId id, bool truth) {
    const expr::Node& node = graph_[id];
    if (++steps_ > kMostSteps) return false;
    switch (node.op) {
      case Op::kConstant:
        return (node.value.i != 0) == truth;
      case Op::kNot:
        return Require(node.arg[0], !truth);
      case Op::kAnd:
      case Op::kOr:
        return (node.op == Op::kAnd) == truth && Require(node.arg[0], truth) &&
               Require(node.arg[1], truth);
      case Op::kEq:
        return truth && AtMost(node.arg[0], node.arg[1], 0) && AtMost(node.arg[1], node.arg[0], 0);
      case Op::kLe:
      case Op::kLt: {
        const int gap = (node.op == Op::kLt) == truth ? 1 : 0;
        return AtMost(node.arg[truth ? 0 : 1], node.arg[truth ? 1 : 0], gap);
      }
      default:
        return false;
    }
  }

 private:
  // Requires that less + gap <= greater.
  bool AtMost(NodeId less, NodeId greater, int gap) {
    while (graph_[less].op == Op::kCast && IsExact(graph_[less])) less = graph_[less].arg[0];
    const bool is_abs = graph_[less].op == Op::kAbs && IsExact(graph_[less]);
    const std::optional<Linear> left = Read(is_abs ? graph_[less].arg[0] : less);
    const std::optional<Linear> right = Read(greater);
    if (!left || !right) return false;
    const Linear room = *right + Linear{.rest = -gap};
    return NotNegative(room + -*left) && (!is_abs || NotNegative(room + *left));
  }

  bool NotNegative(const Linear& sum) {
    if (sum.key + sum.query != 0 || std::abs(sum.key) != 1) return false;
    if (sum.key == 1) {
      first_ = Max(first_, 0 - sum.rest);
    } else {
      end_ = Min(end_, sum.rest + 1);
    }
    return true;
  }

  // Whether an operation on integers cannot wrap.
  bool IsExact(const expr::Node& node) const {
    if (!IsInteger(node.dtype) || !IsInteger(graph_[node.arg[0]].dtype)) return false;
    return node.range != expr::RangeOf(node.dtype);
  }

  std::optional<Linear> Read(NodeId id) {
    const expr::Node& node = graph_[id];
    if (++steps_ > kMostSteps || !IsInteger(node.dtype)) return std::nullopt;
    if (node.op == Op::kConstant && node.value.i > -kHuge && node.value.i < kHuge)
      return Linear{.rest = node.value.i};
    if (node.op == Op::kVariable && node.operand == kQueryIndex) return Linear{.query = 1};
    if (node.op == Op::kVariable && node.operand == kKeyIndex) return Linear{.key = 1};
    // Only one that stands alone can be so large, since any sum of it might wrap.
    constexpr int64_t kLimit = kHuge * 2 * kMostSteps;
    if (node.op == Op::kScalar) return Linear{.rest = Min(Max(scalar_(node), -kLimit), kLimit)};
    const bool is_sum = node.op == Op::kAdd || node.op == Op::kSub;
    if (!(is_sum || node.op == Op::kNeg || node.op == Op::kCast) || !IsExact(node))
      return std::nullopt;
    const std::optional<Linear> a = Read(node.arg[0]);
    if (!a || !is_sum) return a && node.op == Op::kNeg ? -*a : a;
    const std::optional<Linear> b = Read(node.arg[1]);
    return b ? *a + (node.op == Op::kAdd ? *b : -*b) : b;
  }

  const expr::Graph& graph_;
  const std::function<SymInt(const expr::Node&)>& scalar_;
  SymInt first_ = -kFar;
  SymInt end_ = kFar;
  int steps_ = 0;
};

}  // namespace

std::optional<Band> Band::Find(const expr::Graph& graph, NodeId mask,
                               const std::function<SymInt(const expr::Node&)>& scalar) {
  Finder finder(graph, scalar);
  return finder.Require(mask, true) ? std::optional(finder.band()) : std::nullopt;
}

}  // namespace kcd::attention
