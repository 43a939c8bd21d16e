#include "kernels/program/reader.h"

#include <algorithm>

#include "kernels/expr/functions.h"
#include "kernels/fused/outputs.h"
#include "kernels/program/call.h"
#include "proto/support/kind.h"

namespace kcd::program {
namespace {

const FunctionTable& Functions() {
  static const auto* const table = [] {
    auto* all = new FunctionTable;
    AddViews(*all);
    AddReductions(*all);
    AddLayers(*all);
    AddWindows(*all);
    AddProducts(*all);
    return all;
  }();
  return *table;
}

class WholeTensors : public expr::TensorScope {
 public:
  explicit WholeTensors(Context& context) : context_(context) {
    for (const auto& [name, function] : Functions()) names_.emplace_back(name);
  }

  std::span<const std::string> FunctionNames() const override { return names_; }

  std::optional<expr::TensorRole> RoleOf(std::string_view name) const override {
    const auto found = Functions().find(name);
    return found == Functions().end() ? std::nullopt : std::optional(found->second.role);
  }

  TypedNode Call(expr::EagerBuilder& builder, std::string_view name,
                 std::span<const expr::Argument> args) override {
    const Function& function = Functions().at(name);
    std::vector<std::string_view> names;
    names.reserve(function.parameters.size());
    for (const Parameter& parameter : function.parameters) names.push_back(parameter.name);
    const auto matched = expr::MatchArguments(builder, name, names, function.required, args);
    if (!matched) return {};
    program::Call call(context_, builder);
    const absl::Status status = call.Read(function, *matched);
    return Checked(builder, status.ok() ? function.body(call) : status);
  }

  TypedNode LookUp(expr::EagerBuilder& builder, std::string_view name, const TypedNode& table,
                   std::span<const TypedNode> indices) override {
    program::Call call(context_, builder);
    return Checked(builder, program::LookUp(call, name, table, indices));
  }

  int Broadcast(expr::EagerBuilder& builder, std::span<const TypedNode> operands) override {
    int number = 0;
    for (const TypedNode& operand : operands) {
      if (operand.shape == 0 || operand.shape == number) continue;
      const absl::StatusOr<Shape> shape =
          CheckedBroadcast(context_.shapes[number], context_.shapes[operand.shape]);
      if (!shape.ok()) return builder.Refuse(Message(shape.status())).shape;
      number = number == 0 ? operand.shape : context_.NumberOf(*shape);
    }
    return number;
  }

 private:
  TypedNode Checked(expr::EagerBuilder& builder, const absl::StatusOr<TypedNode>& result) const {
    const absl::Status status =
        result.ok() ? CheckShape(context_.shapes[result->shape]) : result.status();
    return status.ok() ? *result : builder.Refuse(Message(status));
  }

  Context& context_;
  std::vector<std::string> names_;
};

}  // namespace

absl::StatusOr<Computation> ReadProgram(const v1::CompileKernelRequest& request,
                                        std::span<const PlanTensor> inputs,
                                        std::vector<expr::Scope::Scalar> scalars,
                                        TensorGraph& graph) {
  KCD_ASSIGN_OR_RETURN(const expr::Program program,
                       expr::Parse({"program.code", request.program().code()}));
  const std::vector<std::string> names = OutputNames(request);
  for (const v1::Tensor& tensor : request.tensors()) {
    const std::string& name = tensor.name();
    if (std::ranges::count(names, name) != 0 && (program.Reads(name) || program.LooksUp(name))) {
      return InvalidArgument(
          "program.outputs: `{}` is also an input, and a program changes nothing in place; give "
          "the output another name",
          name);
    }
  }

  Computation computation;
  Context context{graph, request.clamp_indices()};
  WholeTensors whole_tensors(context);
  expr::Scope scope{.scalars = std::move(scalars), .whole_tensors = &whole_tensors};
  for (const PlanTensor& tensor : inputs) {
    Definition input{.form = Input{static_cast<int>(scope.tensors.size())}, .dtype = tensor.dtype};
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      input.shape.push_back(Known(tensor.sizes[dim]));
      input.layout.emplace_back(tensor.strides[dim].example());
    }
    const Array array = graph.Define(std::move(input));
    computation.inputs.push_back(array.node);
    scope.tensors.push_back({.name = tensor.name,
                             .dtype = tensor.dtype,
                             .rank = tensor.rank(),
                             .element = array.node,
                             .shape = context.NumberOf(array.shape)});
  }

  expr::Compiler compiler(graph.nodes(), scope);
  KCD_ASSIGN_OR_RETURN(const auto assigned, compiler.CompileAssignments(program, names));
  for (const std::string& name : names) {
    const absl::StatusOr<TypedNode> value = fused::FindOutput(name, assigned);
    KCD_RETURN_IF_ERROR(At("program.outputs", value.status()));
    computation.outputs.push_back({name, *value, context.shapes[value->shape]});
  }
  for (const auto& [place, pair] : context.known) graph.SetKnown(pair.first, pair.second);
  computation.faults = compiler.faults();
  return computation;
}

}  // namespace kcd::program
