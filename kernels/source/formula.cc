#include "kernels/source/formula.h"

#include <algorithm>

#include "base/text.h"

namespace kcd::source {
namespace {

using Kind = expr::Term::Kind;

constexpr size_t kMostTerms = 100'000;

bool IsMeasure(const expr::Term& term) {
  return term.kind == Kind::kCall && !term.children.empty() &&
         (term.text == "numel" || term.text == "size" || term.text == "stride");
}

absl::Status NotAFormula(const expr::Program& program, const expr::Term& term) {
  return program.source.Error(
      term.offset,
      "a formula has only integers, integer scalars, + - * // %, min(a, b), max(a, b), cdiv(a, b), "
      "numel(x), size(x, d) and stride(x, d); pass any other number as a scalar");
}

}  // namespace

Formulas::Formulas(const Operands& operands, PlanBuilder& plan) : plan_(plan) {
  for (const TensorSpec& tensor : operands.tensors) tensors_.push_back(plan.Input(tensor));
  for (const ScalarSpec& scalar : operands.scalars) scalars_.push_back(plan.Scalar(scalar));
}

const PlanTensor* Formulas::FindTensor(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &PlanTensor::name);
  return found == tensors_.end() ? nullptr : &*found;
}

const PlanScalar* Formulas::FindScalar(std::string_view name) const {
  const auto found = std::ranges::find(scalars_, name, &PlanScalar::name);
  return found == scalars_.end() ? nullptr : &*found;
}

std::string Formulas::CureFor(std::string_view name) const {
  std::vector<std::string> names;
  names.reserve(tensors_.size() + scalars_.size());
  for (const PlanTensor& tensor : tensors_) names.push_back(tensor.name);
  for (const PlanScalar& scalar : scalars_) names.push_back(scalar.name);
  std::erase(names, name);
  const std::string guess = DidYouMean(name, names);
  return guess.empty() ? "; declare it in the request" : guess;
}

absl::StatusOr<Formula> Formulas::Read(const std::string& field, const std::string& text) {
  KCD_ASSIGN_OR_RETURN(const expr::Program program, expr::Parse({field, text}));
  if (program.empty()) return InvalidArgument("{}: it is empty; write a name or a formula", field);
  const std::vector<expr::Term>& terms = program.terms;
  terms_read_ += terms.size();
  if (terms_read_ > kMostTerms) {
    return InvalidArgument(
        "{}: the launch's formulas have over {} terms in all; pass their results as scalars", field,
        kMostTerms);
  }

  Formula formula;
  size_t root = terms.size() - 1;
  if (const expr::Term& last = terms.back();
      last.kind == Kind::kCall && last.text == "cast" && last.children.size() == 2) {
    const expr::Term& dtype = terms[last.children[1]];
    formula.dtype = ParseDType(dtype.text).value_or(DType::kBool);
    if (formula.dtype != DType::kInt32 && formula.dtype != DType::kInt64) {
      return program.source.Error(dtype.offset, "a formula can be cast only to int32 or int64");
    }
    root = last.children[0];
  }
  // The names of tensors that are measured, which are no values.
  std::set<size_t> measured;
  for (const expr::Term& term : terms) {
    if (IsMeasure(term)) measured.insert(term.children[0]);
  }

  Earlier values;
  for (size_t i = 0; i <= root; ++i) {
    const expr::Term& term = terms[i];
    if (!term.keyword.empty()) return NotAFormula(program, term);
    KCD_ASSIGN_OR_RETURN(const SymInt value, measured.contains(i)          ? SymInt()
                                             : term.kind == Kind::kInteger ? SymInt(term.number.i)
                                             : term.kind == Kind::kName    ? Named(program, term)
                                             : IsMeasure(term) ? Measure(program, term, values)
                                                               : Compute(program, term, values));
    values.push_back(value);
  }
  formula.value = values.back();
  return formula;
}

void Formulas::Demand(SymBool condition, const std::string& message) {
  if (condition.AsInt().IsConstant() && condition.example()) return;
  v1::Guard& guard = guards_.emplace_back();
  guard.set_condition(plan_.Index(condition.AsInt()));
  guard.set_kind(v1::Guard::KIND_INVALID);
  guard.set_message(message);
}

absl::StatusOr<SymInt> Formulas::Named(const expr::Program& program, const expr::Term& term) {
  const PlanScalar* scalar = FindScalar(term.text);
  if (scalar && !IsFloat(scalar->dtype)) return plan_.ValueOf(*scalar, 1);
  const std::string problem =
      scalar ? "is a float, and a formula has only integers"
      : FindTensor(term.text)
          ? fmt::format("is a tensor; write numel({0}) or size({0}, 0)", term.text)
          : "is neither a tensor nor a scalar" + CureFor(term.text);
  return program.source.Error(term.offset, fmt::format("{} {}", Quoted(term.text), problem));
}

absl::StatusOr<SymInt> Formulas::Measure(const expr::Program& program, const expr::Term& term,
                                         const Earlier& earlier) {
  const expr::Term& name = program.terms[term.children[0]];
  if (name.kind != Kind::kName || term.children.size() != (term.text == "numel" ? 1 : 2)) {
    return NotAFormula(program, term);
  }
  const PlanTensor* tensor = FindTensor(name.text);
  if (!tensor) {
    return program.source.Error(
        name.offset, fmt::format("{} is not a tensor{}", Quoted(name.text), CureFor(name.text)));
  }
  if (term.text == "numel") return Product(tensor->sizes);

  const SymInt given = earlier[term.children[1]];
  const int64_t dim = given.example() + (given.example() < 0 ? tensor->rank() : 0);
  if (!given.IsConstant() || dim < 0 || dim >= tensor->rank()) {
    return program.source.Error(program.terms[term.children[1]].offset,
                                fmt::format("`{}` has {} dimensions; write the number of one",
                                            tensor->name, tensor->rank()));
  }
  if (term.text == "size") return tensor->sizes[dim];
  strided_.insert(tensor->index);
  return tensor->strides[dim];
}

absl::StatusOr<SymInt> Formulas::Compute(const expr::Program& program, const expr::Term& term,
                                         const Earlier& earlier) {
  const std::string_view op = term.text;
  if (term.kind != Kind::kOperator && term.kind != Kind::kCall) return NotAFormula(program, term);
  if (op == "-" && term.children.size() == 1) return 0 - earlier[term.children[0]];
  if (term.children.size() != 2) return NotAFormula(program, term);
  const SymInt a = earlier[term.children[0]];
  const SymInt b = earlier[term.children[1]];
  if (op == "+") return a + b;
  if (op == "-") return a - b;
  if (op == "*") return a * b;
  if (op == "min") return Min(a, b);
  if (op == "max") return Max(a, b);
  if (op != "//" && op != "%" && op != "cdiv") return NotAFormula(program, term);
  Demand(b != 0, program.source.Place(term.offset) + ": this divides by zero");
  return op == "//" ? a / b : op == "%" ? a % b : 0 - (0 - a) / b;
}

}  // namespace kcd::source
