// Any text is planned or refused, as a program, a pointwise kernel and either kind of mod.

#include "base/text.h"
#include "kernels/expr/syntax.h"
#include "kernels/planner.h"
#include "tests/fuzz/fuzz.h"

namespace kcd::fuzz {
namespace {

void AddTensor(v1::CompileKernelRequest& request, const char* name, const char* dtype,
               std::initializer_list<int64_t> shape) {
  v1::Tensor& tensor = *request.add_tensors();
  tensor.set_name(name);
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
}

void Plan(const v1::CompileKernelRequest& request) {
  const absl::Status status = PlanKernel(request).status();
  Require(status.ok() || absl::IsInvalidArgument(status), "a refusal must blame the request");
  Require(DecodeText(Message(status)).ok(), "a message must be text");
}

}  // namespace

void Try(std::string_view input) {
  const std::string text(input);
  const absl::StatusOr<expr::Program> program = expr::Parse({"code", text});
  if (!program.ok()) return;

  v1::CompileKernelRequest request;
  request.set_target("sm_90a");
  AddTensor(request, "table", "int32", {64});
  AddTensor(request, "grid", "float32", {8, 64});
  request.add_scalars()->set_name("n");
  request.mutable_scalars(0)->set_dtype("int64");
  if (!program->ends_in_expression) {
    AddTensor(request, "x", "bfloat16", {8, 64});
    request.mutable_program()->set_code(text);
    request.mutable_program()->add_outputs("out");
    Plan(request);
    request.mutable_pointwise()->set_code(text);
    request.mutable_pointwise()->add_outputs("out");
  } else {
    for (const char* name : {"query", "key", "value"}) {
      AddTensor(request, name, "float16", {1, 2, 256, 64});
    }
    v1::Attention& attention = *request.mutable_attention();
    *(program->Reads("score") ? attention.mutable_score_mod() : attention.mutable_mask_mod()) =
        text;
    attention.set_backward(text.size() % 2 == 0);
  }
  Plan(request);
}

}  // namespace kcd::fuzz
