#include "kernels/fused/kernel_builder.h"

namespace kcd::fused {

KernelBuilder::KernelBuilder(const Problem& problem, DType index_type, PlanBuilder& plan)
    : Builder(problem.captures, index_type), problem_(problem), plan_(plan) {
  if (body().HasFaults()) faults_ = Private(DType::kInt32, 1, /*zeroed=*/true);
  if (plan.target().IsHost()) return;
  kernel().outline = body().Instructions() > kMostInstructions;
  kernel().in_pieces = body().NeedsPieces();
  approximate_ = body().TolerantNodes();
  for (NodeId id = 0; id < body().graph.size(); ++id) {
    approximate_[id] = approximate_[id] && body().graph[id].op == expr::Op::kSigmoid;
  }
  // An epilogue is only a part of its kernel.
  if (!problem.products) Call(ir::Intrinsic::kOverlapLaunches);
}

DType KernelBuilder::StorageType(size_t stream) const {
  const DType dtype = this->stream(stream).tensor->dtype;
  return dtype == DType::kBool ? DType::kUint8 : dtype;
}

ir::Array KernelBuilder::Memory(size_t stream) {
  const auto [entry, is_new] = memories_.try_emplace(stream);
  if (is_new) {
    entry->second = Global(StorageType(stream), plan_.AddressOf(*this->stream(stream).tensor));
  }
  return entry->second;
}

ir::Values KernelBuilder::Compute(std::span<const NodeId> roots, const Known& known) {
  const auto with_count = [&](NodeId id) -> std::optional<ir::Value> {
    if (id != body().count) return known(id);
    return Integer(problem_.CountOf(problem_.Reduced()), DType::kInt64);
  };
  return Import(body().graph, roots, with_count, approximate_);
}

void KernelBuilder::NoteFaults(ir::Value faults) {
  if (faults_ && !faults.IsZero()) Write(faults_->First(), Read(faults_->First()) | faults);
}

ir::Kernel KernelBuilder::FinishKernel(SymInt tail_bytes) {
  if (faults_) {
    Call(ir::Intrinsic::kReportFaults, {Global(DType::kInt32, plan_.FaultWord()).First()},
         {Read(faults_->First())});
  }
  return Finish(tail_bytes);
}

}  // namespace kcd::fused
