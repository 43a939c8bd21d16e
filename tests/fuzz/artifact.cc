// Any bytes are refused, or are an artifact that binds and patches within its own memory.

#include "client/cpp/runtime/binder.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/artifact_file.h"
#include "tests/fuzz/fuzz.h"

namespace kcd::fuzz {
namespace {

void Use(const v1::Artifact& artifact, int64_t size) {
  const v1::LaunchPlan& plan = artifact.plan();
  const std::vector<int64_t> sizes(client::kMaxRank, size);
  std::vector<client::TensorArgument> tensors;
  for (const v1::TensorOperand& tensor : plan.tensors()) {
    if (client::IsAllocatable(tensor)) continue;
    tensors.push_back({tensor.name(), tensor.dtype(), (tensors.size() + 1) << 40,
                       std::span(sizes).first(tensor.rank())});
  }
  std::vector<client::ScalarArgument> scalars;
  for (const v1::ScalarOperand& scalar : plan.scalars()) {
    scalars.push_back({scalar.name(), int64_t{1}});
  }
  const auto operands = client::MatchOperands(plan, tensors, scalars);
  if (!operands.ok()) return;
  client::RequestFor(artifact, *operands, 132).IgnoreError();
  const auto bound = client::Bind(plan, *operands, 132);
  if (!bound.ok()) return;
  client::CheckWords(*bound, operands->words).IgnoreError();
  std::string parameters = bound->parameters;
  client::PatchParameters(*bound, {.words = operands->words}, parameters.data());
}

}  // namespace

void Try(std::string_view input) {
  client::DecodeAndCheck(input).IgnoreError();

  // No mutation passes the checksum, so the input also stands for the message behind it.
  v1::Artifact message;
  if (!message.ParseFromArray(input.data(), static_cast<int>(input.size()))) return;
  const absl::StatusOr<v1::Artifact> artifact = client::DecodeAndCheck(EncodeArtifact(message));
  if (!artifact.ok()) return;
  for (const int64_t size : {0, 64, 1 << 20}) Use(*artifact, size);
}

}  // namespace kcd::fuzz
