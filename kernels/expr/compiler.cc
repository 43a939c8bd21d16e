#include "kernels/expr/compiler.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numbers>
#include <set>
#include <utility>

#include "base/text.h"
#include "kernels/expr/eager_builder.h"
#include "kernels/expr/functions.h"
#include "kernels/expr/reductions.h"
#include "kernels/expr/rounding.h"

namespace kcd::expr {
namespace {

using Kind = Term::Kind;

constexpr size_t kMostNamesListed = 12;
// Two or three trials settle the roundings of any program that was not built to need more.
constexpr int kMostTrials = 8;

template <class Named>
const Named* Find(const std::vector<Named>& all, std::string_view name) {
  const auto found = std::ranges::find(all, name, &Named::name);
  return found == all.end() ? nullptr : &*found;
}

// Evaluates the terms of one program, once, into a graph.
class Evaluator {
 public:
  Evaluator(Graph& graph, const Scope& scope, std::vector<Fault>& faults, const Program& program)
      : builder_(graph, faults, program.source), scope_(scope), program_(program) {}

  // `roundings` has one for each term.
  absl::Status Run(std::span<const Rounding> roundings) {
    steps_.reserve(program_.terms.size());
    for (const Term& term : program_.terms) {
      const Rounding rounding = roundings[steps_.size()];
      builder_.MoveTo(term.offset, term.text);
      builder_.ExpectRounding(rounding != Rounding::kNever);
      std::optional<TypedNode> value = Evaluate(term);
      KCD_RETURN_IF_ERROR(builder_.status());
      if (value && !term.children.empty()) value->varies = Varies(term, *value);
      const std::optional<TensorRole> role = RoleOf(term);
      if (value && scope_.whole_tensors && !role && !term.children.empty()) {
        value->shape = scope_.whole_tensors->Broadcast(builder_, ValuesOf(term.children));
        KCD_RETURN_IF_ERROR(builder_.status());
      }
      steps_.push_back(
          {.computed = value,
           .value = value && rounding == Rounding::kAtOnce ? builder_.Settled(*value) : value,
           .arguments = role ? TensorArguments(term, *role) : term.children,
           .operation = term.kind == Kind::kCall || term.kind == Kind::kOperator ? term.text : "",
           .constant = value ? builder_.graph().ConstantValue(value->node) : std::nullopt,
           .converted = builder_.TakeConverted(),
           .unconverted = builder_.TakeUnconverted(),
           .rounds_arguments = builder_.TakeRoundedArgument(),
           .narrows = value && !role && Narrows(term, *value),
           .sums = role ? role == TensorRole::kSums : term.kind == Kind::kCall && IsSum(term.text),
           .moves = role == TensorRole::kMoves || role == TensorRole::kMeasures});
    }
    return absl::OkStatus();
  }

  std::span<EvaluatedTerm> steps() { return steps_; }

  absl::StatusOr<TypedNode> LastValue() {
    const TypedNode value = ValueOf(static_cast<int>(steps_.size()) - 1);
    KCD_RETURN_IF_ERROR(builder_.status());
    return value;
  }

  Compiler::Assignments& assignments() { return assigned_; }

 private:
  // Nothing, unless the term is one that Scope::whole_tensors evaluates.
  std::optional<TensorRole> RoleOf(const Term& term) const {
    if (!scope_.whole_tensors) return std::nullopt;
    if (term.kind == Kind::kLookUp) return TensorRole::kMoves;
    return term.kind == Kind::kCall ? scope_.whole_tensors->RoleOf(term.text) : std::nullopt;
  }

  // The terms that an argument stands for: itself, or a list's items.
  std::vector<int> ItemsOf(int argument) const {
    const Term& term = program_.terms[argument];
    return term.kind == Kind::kList ? term.children : std::vector{argument};
  }

  // The terms whose elements reach the result. A gradient has none, so that asking for one changes
  // no rounding of what it differentiates.
  std::vector<int> TensorArguments(const Term& term, TensorRole role) {
    std::vector<int> arguments;
    if (role == TensorRole::kMeasures) return arguments;
    if (term.kind == Kind::kLookUp && assigned_by_.contains(term.text)) {
      arguments.push_back(assigned_by_[term.text]);
    }
    for (const int child : term.children) {
      const std::string_view keyword = program_.terms[child].keyword;
      const bool is_first = keyword.empty() ? child == term.children[0] : keyword == "outputs";
      for (const int item : ItemsOf(child)) {
        const std::optional<TypedNode>& value = steps_[item].value;
        if (role == TensorRole::kDifferentiates) {
          steps_[item].is_output |= is_first;
        } else if (value && value->kind != OperandKind::kPythonNumber) {
          arguments.push_back(item);
        }
      }
    }
    return arguments;
  }

  std::vector<TypedNode> ValuesOf(std::span<const int> terms) const {
    std::vector<TypedNode> values;
    for (const int term : terms) {
      if (const std::optional<TypedNode>& value = steps_[term].value) values.push_back(*value);
    }
    return values;
  }

  // Text, lists and `None` have no value.
  std::optional<TypedNode> Evaluate(const Term& term) {
    switch (term.kind) {
      case Kind::kBool:
        return builder_.Bool(term.number.i != 0);
      case Kind::kInteger:
        return builder_.Int(term.number.i);
      case Kind::kFloat:
        return builder_.Float(term.number.f);
      case Kind::kName:
        return Named(term.text);
      case Kind::kOperator:
        return Operator(term);
      case Kind::kCall:
        return term.text == "index" ? Coordinate(term) : Call(term);
      case Kind::kLookUp:
        return LookUp(term);
      case Kind::kAssign:
        assigned_by_[term.text] = term.children[0];
        return assigned_[std::string(term.text)] = ValueOf(term.children[0]);
      default:
        return std::nullopt;
    }
  }

  // As in eager, `x += y` keeps a tensor's dtype. What eager would refuse promotes instead.
  TypedNode Operator(const Term& term) {
    const std::vector<TypedNode> args = Children(term);
    TypedNode result = ApplyOperator(builder_, term.text, args);
    const TypedNode& old = args[0];
    if (term.in_place && old.kind != OperandKind::kPythonNumber && old.kind == result.kind &&
        DomainOf(old.dtype) == DomainOf(result.dtype)) {
      result = builder_.Retyped(result, old.dtype);
    }
    return result;
  }

  bool Varies(const Term& term, const TypedNode& value) const {
    if (term.kind == Kind::kCall && term.text == "index") return value.varies;
    if (term.kind == Kind::kCall && IsReduction(term.text)) return false;
    return AnyChild(term, [](const TypedNode& child) { return child.varies; });
  }

  bool Narrows(const Term& term, const TypedNode& value) const {
    return value.exact && term.kind != Kind::kLookUp && AnyChild(term, [&](const TypedNode& child) {
             return child.dtype != value.dtype && child.dtype != DType::kBool &&
                    child.kind != OperandKind::kPythonNumber;
           });
  }

  bool AnyChild(const Term& term, const auto& test) const {
    return std::ranges::any_of(term.children, [&](int child) {
      const std::optional<TypedNode>& value = steps_[child].value;
      return value && test(*value);
    });
  }

  TypedNode ValueOf(int term) {
    if (const std::optional<TypedNode>& value = steps_[term].value) return *value;
    builder_.MoveTo(program_.terms[term].offset, "");
    if (program_.terms[term].kind == Kind::kList) {
      return builder_.Fail("a number is needed here, not a list");
    }
    return builder_.Fail("a number is needed here, not text or None");
  }

  std::vector<TypedNode> Children(const Term& term) {
    std::vector<TypedNode> values;
    values.reserve(term.children.size());
    for (const int child : term.children) values.push_back(ValueOf(child));
    return values;
  }

  TypedNode Named(std::string_view name) {
    if (const auto found = assigned_.find(name); found != assigned_.end()) return found->second;
    if (const auto* variable = Find(scope_.variables, name)) {
      return builder_.Leaf(variable->node, variable->dtype, OperandKind::kTensor);
    }
    if (const auto* scalar = Find(scope_.scalars, name)) {
      DType dtype = IsFloat(scalar->dtype) ? DType::kFloat64 : DType::kInt64;
      if (scalar->dtype == DType::kBool) dtype = DType::kBool;
      return builder_.Leaf(builder_.graph().Capture(Op::kScalar, scalar->dtype, scalar->operand),
                           dtype, OperandKind::kPythonNumber);
    }
    if (const auto* tensor = Find(scope_.tensors, name)) {
      if (tensor->element) {
        TypedNode value =
            builder_.Leaf(*tensor->element, tensor->dtype,
                          tensor->rank == 0 ? OperandKind::kZeroDimTensor : OperandKind::kTensor);
        value.varies = true;
        value.shape = tensor->shape;
        return value;
      }
      if (tensor->rank == 0) return builder_.LookUp(*tensor, {}, false);
      constexpr std::string_view kIndices = "ijklmnop";
      return builder_.Refuse(fmt::format("is a tensor, which must be indexed here, as in {}[{}]",
                                         name, fmt::join(kIndices.substr(0, tensor->rank), ", ")));
    }
    if (name == "inf") return builder_.Float(std::numeric_limits<double>::infinity());
    if (name == "nan") return builder_.Float(std::numeric_limits<double>::quiet_NaN());
    if (name == "pi") return builder_.Float(std::numbers::pi);
    return Unknown(name);
  }

  TypedNode Unknown(std::string_view name) {
    std::vector<std::string> names;
    names.reserve(scope_.variables.size() + scope_.tensors.size() + scope_.scalars.size());
    for (const auto& variable : scope_.variables) names.push_back(variable.name);
    for (const auto& tensor : scope_.tensors) names.push_back(tensor.name);
    for (const auto& scalar : scope_.scalars) names.push_back(scalar.name);
    std::string cure = "; assign it first, or add it to the request's tensors or scalars";
    if (!names.empty() && names.size() <= kMostNamesListed) {
      cure += fmt::format(" (the code can see {})", fmt::join(names, ", "));
    }
    for (const auto& [assigned, value] : assigned_) names.push_back(assigned);
    names.insert(names.end(), {"inf", "nan", "True", "False"});
    // Any one letter is a single slip from any other.
    const std::string guess = name.size() > 1 ? DidYouMean(name, names) : "";
    return builder_.Fail(
        fmt::format("unknown name {}{}", Quoted(name), guess.empty() ? cure : guess));
  }

  TypedNode LookUp(const Term& term) {
    if (scope_.whole_tensors) {
      const TypedNode table = Named(term.text);
      const std::vector<TypedNode> indices = Children(term);
      if (!builder_.status().ok()) return table;
      return scope_.whole_tensors->LookUp(builder_, term.text, table, indices);
    }
    const auto* tensor = Find(scope_.tensors, term.text);
    if (assigned_.contains(term.text) || Find(scope_.variables, term.text) ||
        Find(scope_.scalars, term.text)) {
      return builder_.Refuse("cannot be indexed; only the request's tensors can");
    }
    if (tensor == nullptr) return Unknown(term.text);
    return builder_.LookUp(*tensor, Children(term), scope_.clamp_indices);
  }

  TypedNode Call(const Term& term) {
    std::vector<Argument> args;
    for (const int child : term.children) {
      const Term& arg = program_.terms[child];
      args.push_back({.value = steps_[child].value, .keyword = arg.keyword});
      if (arg.kind == Kind::kString) args.back().text = arg.text;
      if (arg.kind == Kind::kList) args.back().items = Children(arg);
    }
    if (TensorScope* tensors = scope_.whole_tensors; tensors && builder_.status().ok()) {
      return tensors->RoleOf(term.text)
                 ? tensors->Call(builder_, term.text, args)
                 : CallFunction(builder_, term.text, args, tensors->FunctionNames());
    }
    if (!IsReduction(term.text)) return CallFunction(builder_, term.text, args);
    if (!scope_.reducer) return builder_.Refuse("reduces, which only a `reduction` request can");
    return CallReduction(builder_, *scope_.reducer, term.text, args);
  }

  TypedNode Coordinate(const Term& term) {
    if (scope_.whole_tensors) return builder_.Refuse("has no meaning here; use arange(size(x, d))");
    if (!scope_.coordinates)
      return builder_.Refuse("has no meaning here; use b, h, q_idx or kv_idx");
    const std::vector<TypedNode> args = Children(term);
    if (args.size() != 1 || !IsInteger(args[0].dtype) ||
        !builder_.graph().ConstantValue(args[0].node)) {
      return builder_.Refuse("takes one constant integer, as in index(0) or index(-1)");
    }
    const int64_t dim = builder_.graph()[args[0].node].value.i;
    const int64_t rank = std::ssize(*scope_.coordinates);
    if (dim < -rank || dim >= rank) {
      return builder_.Refuse(
          fmt::format("is given dimension {}, but the result has {}", dim, rank));
    }
    const size_t at = dim < 0 ? dim + rank : dim;
    TypedNode value = builder_.Leaf((*scope_.coordinates)[at], DType::kInt64, OperandKind::kTensor);
    value.varies = scope_.reducer && scope_.reducer->dims[at];
    return value;
  }

  EagerBuilder builder_;
  const Scope& scope_;
  const Program& program_;
  std::vector<EvaluatedTerm> steps_;
  Compiler::Assignments assigned_;
  // The term that gave each name its value.
  std::map<std::string_view, int> assigned_by_;
};

// A copy of `scope` that calls none of the planner's callbacks. Its folds are variables of `graph`.
Scope Detached(Scope scope, Graph& graph) {
  for (Scope::Tensor& tensor : scope.tensors) tensor.layout = nullptr;
  if (!scope.reducer) return scope;
  scope.reducer->require_elements = [] {};
  scope.reducer->forbid_repeats = nullptr;
  scope.reducer->fold = [&graph, numbers = std::map<std::pair<Fold, NodeId>, int>()](
                            Fold kind, NodeId input) mutable {
    // No kernel numbers a variable of its own this high.
    constexpr int kFirst = 1 << 16;
    const int next = kFirst + static_cast<int>(numbers.size());
    return graph.Variable(numbers.try_emplace({kind, input}, next).first->second,
                          Info(kind).gives_position ? DType::kInt64 : graph[input].dtype);
  };
  return scope;
}

// How a value is rounded depends on its later uses, which trials find. They work on a copy of the
// graph, unless a TensorScope adds to it too, whose planner takes only the nodes that it needs.
std::vector<Rounding> ChooseRoundings(Graph& original, const Scope& scope, const Program& program,
                                      std::span<const std::string> outputs) {
  std::optional<Graph> copy;
  Graph& graph = scope.whole_tensors ? original : copy.emplace(original);
  const Scope detached = Detached(scope, graph);
  std::vector<Rounding> roundings(program.terms.size(), Rounding::kNever);
  for (int trial = 0; trial < kMostTrials; ++trial) {
    std::vector<Fault> faults;
    Evaluator evaluator(graph, detached, faults, program);
    // The evaluation that follows the trials meets the same error, and reports it.
    if (!evaluator.Run(roundings).ok()) return roundings;
    std::set<std::string_view> pending(outputs.begin(), outputs.end());
    for (size_t at = program.terms.size(); at-- > 0;) {
      const Term& term = program.terms[at];
      evaluator.steps()[at].is_output |=
          term.kind == Kind::kAssign && pending.erase(term.text) != 0;
    }
    if (!RaiseRoundings(evaluator.steps(), roundings)) return roundings;
  }
  std::ranges::fill(roundings, Rounding::kAtOnce);
  return roundings;
}

}  // namespace

absl::StatusOr<TypedNode> Compiler::CompileExpression(const Program& program) {
  if (program.empty()) return program.source.Error(0, "there is no expression here; write one");
  if (!program.ends_in_expression) {
    const Term& last = program.terms.back();
    return program.source.Error(
        last.offset, fmt::format("the code must end in a bare expression; add a last line that is "
                                 "just {}",
                                 Quoted(last.text)));
  }
  Evaluator evaluator(graph_, scope_, faults_, program);
  KCD_RETURN_IF_ERROR(evaluator.Run(ChooseRoundings(graph_, scope_, program, {})));
  return evaluator.LastValue();
}

absl::StatusOr<Compiler::Assignments> Compiler::CompileAssignments(
    const Program& program, std::span<const std::string> outputs) {
  if (program.ends_in_expression) {
    return program.source.Error(program.terms.back().offset,
                                "this value is never used; assign it, as in `out = ...`");
  }
  Evaluator evaluator(graph_, scope_, faults_, program);
  KCD_RETURN_IF_ERROR(evaluator.Run(ChooseRoundings(graph_, scope_, program, outputs)));
  return std::move(evaluator.assignments());
}

NodeId Stored(Graph& graph, const TypedNode& value, DType dtype) {
  NodeId node = graph.Cast(ComputeType(dtype), value.node);
  if (!IsFloat(dtype)) return node;
  if (IsStorageOnly(dtype) && graph[node].op == Op::kCast) {
    const Node& rounded = graph[graph[node].arg[0]];
    if (rounded.op == Op::kCast && rounded.dtype == dtype) node = rounded.arg[0];
  }
  const NodeId faulty = graph.Apply(Op::kNe, {value.faults, graph.Int(DType::kInt32, 0)});
  const NodeId nan = graph.Float(ComputeType(dtype), std::numeric_limits<double>::quiet_NaN());
  return graph.Apply(Op::kSelect, {faulty, nan, node});
}

}  // namespace kcd::expr
