#include "kernels/expr/emitter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>
#include <stdexcept>

namespace kcd::expr {
namespace {

// A run of this many nodes is not worth a call.
constexpr size_t kShortRun = 32;

std::string FloatLiteral(DType dtype, double value) {
  const std::string_view type = CType(dtype);
  if (std::isnan(value)) return fmt::format("op::Nan<{}>()", type);
  if (std::signbit(value)) return fmt::format("(-{})", FloatLiteral(dtype, -value));
  if (std::isinf(value)) return fmt::format("op::Infinity<{}>()", type);
  const bool single = dtype == DType::kFloat32;
  std::string text = single ? fmt::to_string(static_cast<float>(value)) : fmt::to_string(value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return single ? text + "f" : text;
}

std::string Literal(DType dtype, Number value) {
  if (IsStorageOnly(dtype)) {
    return fmt::format("op::Cast<{}>({})", CType(dtype), FloatLiteral(DType::kFloat32, value.f));
  }
  if (IsFloat(dtype)) return FloatLiteral(dtype, value.f);
  if (dtype == DType::kBool) return value.i != 0 ? "true" : "false";
  if (dtype == DType::kInt32 && value.i >= 0) return fmt::to_string(value.i);
  // C++ has no literal for the least int64.
  if (value.i == Range{}.min) return fmt::format("int64{{{} - 1}}", value.i + 1);
  return fmt::format("{}{{{}}}", CType(dtype), value.i);
}

// The C++ operator that means what `node` does, or "".
std::string_view Operator(const Node& node) {
  // Signed overflow is undefined in C++, which lets the compiler reorder sums that cannot wrap.
  const bool never_wraps = IsFloat(node.dtype) || node.range != RangeOf(node.dtype);
  const bool logical = node.dtype == DType::kBool;
  switch (node.op) {
    case Op::kEq:
      return "==";
    case Op::kNe:
      return "!=";
    case Op::kLt:
      return "<";
    case Op::kLe:
      return "<=";
    case Op::kNot:
      return logical ? "!" : "~";
    case Op::kAnd:
      return "&";
    case Op::kOr:
      return "|";
    case Op::kXor:
      return "^";
    case Op::kAdd:
      return never_wraps ? "+" : "";
    case Op::kNeg:
    case Op::kSub:
      return never_wraps ? "-" : "";
    case Op::kMul:
      return !IsFloat(node.dtype) && never_wraps ? "*" : "";
    default:
      return "";
  }
}

std::string_view FileOf(Header header) {
  static const std::map<Header, std::string_view> kFiles = {{Header::kBasic, "scalar_basic"},
                                                            {Header::kCommon, "scalar_common"},
                                                            {Header::kTrig, "scalar_trig"},
                                                            {Header::kFull, "scalar"}};
  return kFiles.at(header);
}

}  // namespace

void Emitter::Bind(NodeId node, std::string expression) { names_[node] = std::move(expression); }

void Emitter::NoteProduct(NodeId node, std::string left, std::string right) {
  factors_[node] = {std::move(left), std::move(right)};
}

bool Emitter::HasName(NodeId node) const {
  const Op op = (*graph_)[node].op;
  return op == Op::kConstant || IsCapture(op) || names_.contains(node);
}

std::string Emitter::Ref(NodeId node) const {
  if (const auto found = names_.find(node); found != names_.end()) return found->second;
  const Node& leaf = (*graph_)[node];
  if (leaf.op == Op::kConstant) return Literal(leaf.dtype, leaf.value);
  if (IsCapture(leaf.op)) return fmt::format("{}.{}", options_.captures, CaptureName(node));
  throw std::logic_error(fmt::format("node {} is neither bound nor emitted", node));
}

std::string Emitter::Emit(std::span<const NodeId> wanted, std::string_view indent) {
  std::set<NodeId> needed;
  std::vector<NodeId> pending(wanted.begin(), wanted.end());
  while (!pending.empty()) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (HasName(id) || !needed.insert(id).second) continue;
    for (const NodeId arg : (*graph_)[id].args()) pending.push_back(arg);
  }
  if (!options_.in_pieces || needed.size() <= kShortRun) return InLine(Define(needed), indent);

  // Each number from outside is read once, so that the pieces do not repeat how it is reached.
  std::set<NodeId> nodes = needed;
  for (const NodeId id : needed) {
    for (const NodeId arg : (*graph_)[id].args()) {
      const Op op = (*graph_)[arg].op;
      if (IsLeaf(op) && op != Op::kConstant && op != Op::kAddress) nodes.insert(arg);
    }
  }
  Emitter inner = *this;
  const std::vector<Definition> run = inner.Define(nodes);
  std::vector<NodeId> results;
  for (const NodeId id : wanted) {
    if (!needed.contains(id)) continue;
    results.push_back(id);
    Bind(id, inner.Ref(id));
  }
  return InPieces(run, results, indent);
}

std::vector<Definition> Emitter::Define(const std::set<NodeId>& nodes) {
  std::vector<Definition> run;
  for (const NodeId id : nodes) {
    run.push_back({id, CType((*graph_)[id].dtype), fmt::format("{}{}", options_.prefix, id),
                   Compute(id), Uses(id)});
    Bind(id, run.back().name);
    if (std::optional<Factors> factors = FactorsOf(id)) factors_[id] = *std::move(factors);
  }
  return run;
}

std::string Emitter::EmitUniform(std::span<const NodeId> roots, std::string_view indent) {
  const auto varies = [&](NodeId id) { return (*graph_)[id].depends_on != 0; };
  std::vector<NodeId> used(roots.begin(), roots.end());
  for (const NodeId id : graph_->Reachable(roots)) {
    if (varies(id)) std::ranges::copy((*graph_)[id].args(), std::back_inserter(used));
  }
  std::erase_if(used, varies);
  return Emit(used, indent);
}

// A fused sum names the factors of a product, and FactorsOf may take those from one product more.
std::vector<NodeId> Emitter::Uses(NodeId id) const {
  const std::span<const NodeId> args = (*graph_)[id].args();
  std::vector<NodeId> uses(args.begin(), args.end());
  if (!options_.fused) return uses;
  for (const NodeId arg : args) {
    const Node& product = (*graph_)[arg];
    if (!factors_.contains(arg) || product.args().empty()) continue;
    uses.insert(uses.end(), {product.arg[0], product.arg[1]});
    if (ApproximateFactor(product.arg[0])) uses.push_back((*graph_)[product.arg[0]].arg[0]);
  }
  return uses;
}

std::optional<double> Emitter::ApproximateFactor(NodeId id) const {
  const Node& node = (*graph_)[id];
  if (node.dtype != DType::kFloat32 || (node.op != Op::kMul && node.op != Op::kDiv) ||
      !options_.approximate || !options_.approximate(id)) {
    return std::nullopt;
  }
  const Node& right = (*graph_)[node.arg[1]];
  if (right.op != Op::kConstant) return std::nullopt;
  const double factor = node.op == Op::kMul ? right.value.f : 1 / right.value.f;
  return std::isnormal(static_cast<float>(factor)) ? std::optional(factor) : std::nullopt;
}

std::optional<Emitter::Factors> Emitter::FactorsOf(NodeId id) const {
  const Node& node = (*graph_)[id];
  if (const std::optional<double> factor = ApproximateFactor(id)) {
    // Two constant factors in a row, as in the slope of c * tanh(score / c), are multiplied into
    // one.
    const std::optional<double> inner = ApproximateFactor(node.arg[0]);
    const auto found = factors_.find(node.arg[0]);
    if (options_.fused && inner && found != factors_.end() &&
        !ApproximateFactor((*graph_)[node.arg[0]].arg[0]) &&
        std::isnormal(static_cast<float>(*inner * *factor))) {
      return Factors(found->second.first, FloatLiteral(node.dtype, *inner * *factor));
    }
    return Factors(Ref(node.arg[0]), FloatLiteral(node.dtype, *factor));
  }
  if (node.dtype != DType::kFloat32 || node.op != Op::kMul) return std::nullopt;
  return Factors(Ref(node.arg[0]), Ref(node.arg[1]));
}

std::string Emitter::FusedSum(const Node& node) const {
  const std::array<std::string_view, 2> signs = {"", node.op == Op::kSub ? "-" : ""};
  for (const int side : {0, 1}) {
    const auto product = factors_.find(node.arg[side]);
    if (product == factors_.end() || !options_.fused(node.arg[side])) continue;
    return fmt::format("__fmaf_rn({}{}, {}, {}{})", signs[side], product->second.first,
                       product->second.second, signs[1 - side], Ref(node.arg[1 - side]));
  }
  return fmt::format("__fadd_rn({}, {}{})", Ref(node.arg[0]), signs[1], Ref(node.arg[1]));
}

std::string Emitter::Compute(NodeId id) const {
  const Node& node = (*graph_)[id];
  if (IsLeaf(node.op)) return Ref(id);
  if (const std::optional<Factors> factors = FactorsOf(id)) {
    return fmt::format("op::Mul({}, {})", factors->first, factors->second);
  }
  const bool is_sum = node.op == Op::kAdd || node.op == Op::kSub;
  if (options_.fused && is_sum && node.dtype == DType::kFloat32) return FusedSum(node);
  std::vector<std::string> args;
  for (const NodeId arg : node.args()) args.push_back(Ref(arg));
  if (node.op == Op::kSelect) return fmt::format("{} ? {} : {}", args[0], args[1], args[2]);
  if (node.op == Op::kCast) return fmt::format("op::Cast<{}>({})", CType(node.dtype), args[0]);
  if (const std::string_view symbol = Operator(node); !symbol.empty()) {
    return args.size() == 1 ? fmt::format("{}({})", symbol, args[0])
                            : fmt::format("{} {} {}", args[0], symbol, args[1]);
  }

  const OpInfo& info = Info(node.op);
  const Node& first = (*graph_)[node.arg[0]];
  const Node& last = (*graph_)[node.args().back()];
  const bool by_constant = last.op == Op::kConstant;
  std::string_view name = info.device_name;
  std::string_view form;
  if (node.op == Op::kLoad && options_.coherent_loads) name = "LoadCoherent";
  if (node.dtype == DType::kFloat32) {
    if (info.has_no_call_form && options_.no_calls) form = "<op::kNoCall>";
    if (info.has_approximate_form && options_.approximate && options_.approximate(id)) {
      form = "<op::kApproximate>";
    }
  } else if (IsInteger(node.dtype) && info.has_no_call_form) {
    // The compiler divides by a constant with a multiplication.
    if (options_.no_calls && !by_constant) form = "<op::kNoCall>";
    if (first.range.min >= 0 && last.range.min > 0) {
      name = node.op == Op::kMod || node.op == Op::kFmod ? "UnsignedMod" : "UnsignedDiv";
    }
  }
  std::string function = fmt::format("op::{}{}", name, form);
  if (options_.outline && IsLong(node.op)) {
    function = fmt::format("op::Outlined<{}, {}>", CType(node.dtype), function);
  }
  return fmt::format("{}({})", function, fmt::join(args, ", "));
}

std::string IncludeLine(Op op) {
  return fmt::format("#include \"kernels/device/{}.cuh\"\n", FileOf(Info(op).header));
}

std::set<std::string> IncludeLines(const Graph& graph) {
  std::map<Header, Op> examples;
  for (NodeId id = 0; id < graph.size(); ++id) examples[Info(graph[id].op).header] = graph[id].op;
  std::set<std::string> lines;
  for (const auto& [header, op] : examples) lines.insert(IncludeLine(op));
  return lines;
}

std::string Includes(const Graph& graph) {
  return fmt::to_string(fmt::join(IncludeLines(graph), ""));
}

std::string_view CType(DType dtype) {
  static const std::map<DType, std::string_view> kTypes = {{DType::kBool, "bool"},
                                                           {DType::kUint8, "uint8"},
                                                           {DType::kInt8, "int8"},
                                                           {DType::kInt16, "int16"},
                                                           {DType::kInt32, "int32"},
                                                           {DType::kInt64, "int64"},
                                                           {DType::kFloat8E4M3, "Float8E4M3"},
                                                           {DType::kFloat8E5M2, "Float8E5M2"},
                                                           {DType::kFloat16, "Half"},
                                                           {DType::kBFloat16, "BFloat16"},
                                                           {DType::kFloat32, "float"},
                                                           {DType::kFloat64, "double"}};
  return kTypes.at(dtype);
}

std::string CaptureName(NodeId node) { return fmt::format("c{}", node); }

}  // namespace kcd::expr
