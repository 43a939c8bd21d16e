#include <algorithm>

#include "kernels/expr/syntax.h"
#include "kernels/tools/kinds.h"
#include "proto/support/kind.h"

namespace kcd::tools {
namespace {

// It does nothing unless that dimension has size 1.
void DropFirstDimension(Request& request) {
  int rank = 0;
  for (const v1::Tensor& tensor : request.tensors()) rank = std::max(rank, tensor.shape_size());
  const auto stays = [&](const v1::Tensor& t) { return t.shape_size() == rank && t.shape(0) != 1; };
  if (rank < 2 || std::ranges::any_of(request.tensors(), stays)) return;
  for (v1::Tensor& tensor : *request.mutable_tensors()) {
    if (tensor.shape_size() != rank) continue;
    tensor.mutable_shape()->erase(tensor.shape().begin());
    if (!tensor.strides().empty()) tensor.mutable_strides()->erase(tensor.strides().begin());
  }
  if (!request.has_reduction()) return;
  for (int& dim : *request.mutable_reduction()->mutable_dims()) dim -= dim > 0;
}

class FusedTools : public KindTools {
 public:
  absl::Status Check(const reference::Evidence& evidence, reference::Tally& tally) const override {
    return reference::CheckFused(evidence, tally);
  }

  std::vector<Edit> ShapeEdits(const Request&) const override { return {DropFirstDimension}; }

  std::optional<Request> Probe(const Request& request) const override {
    Request probe = request;
    if (probe.has_reduction()) probe.mutable_reduction()->set_keepdim(true);
    return probe;
  }

  std::set<std::string> Tables(const Request& request) const override {
    const std::string code = CodeOf(request)[0];
    const absl::StatusOr<expr::Program> program = expr::Parse({"", code});
    std::set<std::string> tables;
    for (const v1::Tensor& tensor : request.tensors()) {
      const std::string& name = tensor.name();
      if (program.ok() && program->LooksUp(name) && !program->Reads(name)) tables.insert(name);
    }
    return tables;
  }
};

class ProgramTools : public KindTools {
 public:
  absl::Status Check(const reference::Evidence& evidence, reference::Tally& tally) const override {
    return reference::CheckProgram(evidence, tally);
  }

  std::optional<Request> Probe(const Request& request) const override { return request; }
};

}  // namespace

const KindTools& ForPrograms() {
  static const ProgramTools tools;
  return tools;
}

const KindTools& ForFusedKernels() {
  static const FusedTools tools;
  return tools;
}

}  // namespace kcd::tools
