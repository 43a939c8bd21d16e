#include "client/cpp/runtime/kernel.h"

#include <algorithm>
#include <bit>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "client/cpp/runtime/plan_check.h"
#include "proto/support/target.h"

namespace kcd::client {
namespace {

constexpr size_t kMaxBindings = 4096;
constexpr std::string_view kGpuPrefix = "cuda:";
// Every planner that launches clusters has this knob, which leaves the results' bits as they are.
constexpr std::string_view kNoClusters = "clusters=0";

bool NamesNoKindOfTarget(const v1::CompileKernelRequest& request) {
  return request.target().empty() || request.target().starts_with(kGpuPrefix);
}

void AimAt(const Device& device, v1::CompileKernelRequest& request) {
  request.set_target(TargetForDevice(device.sm).Name());
  request.mutable_call()->set_driver_version(device.driver->version);
}

// The key of a cached binding. It holds all that decides the binding except the integer scalars.
std::string KeyOf(const Device& device, const Operands& operands) {
  std::string key;
  key.reserve(64 * operands.layouts.size());
  const auto add = [&](std::span<const int64_t> numbers) {
    key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
  };
  add(std::array<int64_t, 1>{device.ordinal});
  for (size_t i = 0; i < operands.layouts.size(); ++i) {
    const std::optional<Layout>& layout = operands.layouts[i];
    key += static_cast<char>(layout ? std::countr_zero(operands.words[i] | 16) : -1);
    if (!layout) continue;
    add(layout->sizes);
    add(layout->strides);
  }
  return key;
}

bool SameSignature(const v1::LaunchPlan& a, const v1::LaunchPlan& b) {
  const auto same = [](const auto& x, const auto& y) {
    return x.name() == y.name() && x.dtype() == y.dtype();
  };
  const auto same_tensor = [&](const v1::TensorOperand& x, const v1::TensorOperand& y) {
    return same(x, y) && x.rank() == y.rank() && x.access() == y.access();
  };
  return std::ranges::equal(a.tensors(), b.tensors(), same_tensor) &&
         std::ranges::equal(a.scalars(), b.scalars(), same);
}

absl::StatusOr<std::shared_ptr<const Binding>> TryVariant(
    const std::shared_ptr<const Launcher>& variant, const Device& device,
    const Operands& operands) {
  KCD_ASSIGN_OR_RETURN(BoundPlan bound,
                       Bind(variant->artifact().plan(), operands, device.sm_count));
  KCD_RETURN_IF_ERROR(CheckPassedAlignment(bound, operands.words));
  KCD_RETURN_IF_ERROR(variant->Load(device));
  KCD_RETURN_IF_ERROR(variant->CheckClusters(device, bound));
  return std::make_shared<const Binding>(variant, device, std::move(bound));
}

bool HasClusters(const v1::LaunchPlan& plan) {
  return std::ranges::any_of(plan.steps(),
                             [](const v1::Step& step) { return !step.launch().cluster().empty(); });
}

// Says why a compile was tried, if it failed for want of a daemon.
absl::Status WhyNoVariant(const absl::Status& need, const absl::Status& failure) {
  if (!absl::IsUnavailable(failure)) return failure;
  return At(fmt::format("another variant is needed ({})", Message(need)), failure);
}

}  // namespace

absl::Status FillInTarget(v1::CompileKernelRequest& request) {
  if (!NamesNoKindOfTarget(request)) return absl::OkStatus();
  if (const std::string_view target = request.target(); !target.empty()) {
    int ordinal = 0;
    if (!absl::SimpleAtoi(std::string(target.substr(kGpuPrefix.size())), &ordinal) || ordinal < 0) {
      return InvalidArgument("the target {} names no GPU; write its number, as in cuda:0",
                             Quoted(target));
    }
    KCD_ASSIGN_OR_RETURN(const Device* device, FindDevice(ordinal));
    AimAt(*device, request);
    return absl::OkStatus();
  }
  const absl::StatusOr<const Device*> device = FindDevice(kCurrentDevice);
  if (!device.ok()) {
    return InvalidArgument(
        "the request names no target, and {}; give it a `target`, such as sm_90a for an H100 or "
        "host for this CPU",
        Message(device.status()));
  }
  AimAt(**device, request);
  return absl::OkStatus();
}

absl::Status Binding::Launch(std::span<const Word> words, uint64_t workspace,
                             cuda::Handle stream) const {
  if (bound_.HoldsFor(words)) return variant_->Launch(device_, bound_, words, workspace, stream);

  // An integer that changes at each call, such as a position, usually moves only parameters.
  Operands operands{.words = {words.begin(), words.end()}};
  for (const BoundPlan::Tensor& tensor : bound_.tensors) {
    operands.layouts.push_back(tensor.passed ? std::optional(tensor.layout) : std::nullopt);
  }
  KCD_ASSIGN_OR_RETURN(const BoundPlan again, Bind(*bound_.plan, operands, device_.sm_count));
  const auto layout = &BoundPlan::Tensor::layout;
  if (again.workspace_bytes > bound_.workspace_bytes ||
      !std::ranges::equal(again.tensors, bound_.tensors, {}, layout, layout)) {
    return absl::AbortedError("these scalars change the outputs or the workspace");
  }
  return variant_->Launch(device_, again, words, workspace, stream);
}

Kernel::Kernel(std::string bytes, v1::Artifact artifact, Compiler compiler)
    : bytes_(std::move(bytes)),
      first_(std::make_shared<const Launcher>(std::move(artifact))),
      compiler_(std::move(compiler)),
      variants_{{"", {first_}}} {}

absl::StatusOr<std::unique_ptr<Kernel>> Kernel::Compile(v1::CompileKernelRequest request,
                                                        Compiler compiler, const Hooks& hooks) {
  const bool any_target = NamesNoKindOfTarget(request);
  KCD_RETURN_IF_ERROR(FillInTarget(request));
  KCD_ASSIGN_OR_RETURN(std::string bytes, compiler(request, hooks));
  KCD_ASSIGN_OR_RETURN(auto kernel, Load(std::move(bytes), std::move(compiler)));
  kernel->any_target_ = any_target;
  kernel->no_cache_ = request.call().no_cache();
  return kernel;
}

absl::StatusOr<std::unique_ptr<Kernel>> Kernel::Load(std::string bytes, Compiler compiler) {
  KCD_ASSIGN_OR_RETURN(v1::Artifact artifact, DecodeAndCheck(bytes));
  return std::make_unique<Kernel>(std::move(bytes), std::move(artifact), std::move(compiler));
}

absl::StatusOr<const Device*> Kernel::DeviceAt(int ordinal) const {
  if (for_host() && ordinal != kCurrentDevice) {
    return InvalidArgument(
        "the kernel was compiled for the host, not for cuda:{}; pass device -1 and host memory",
        ordinal);
  }
  return for_host() ? &HostDevice() : FindDevice(ordinal);
}

absl::StatusOr<std::shared_ptr<const Binding>> Kernel::Bind(int ordinal, const Operands& operands,
                                                            const Hooks& hooks) {
  KCD_ASSIGN_OR_RETURN(const Device* device, DeviceAt(ordinal));
  std::string key = KeyOf(*device, operands);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = bindings_.find(key); found != bindings_.end()) {
      const BoundPlan& bound = found->second->bound();
      if (bound.HoldsFor(operands.words) && CheckPassedAlignment(bound, operands.words).ok()) {
        return found->second;
      }
    }
  }
  KCD_ASSIGN_OR_RETURN(auto binding, chooser_ ? chooser_(*device, operands, hooks)
                                              : BindIn("", *device, operands, hooks));
  const std::scoped_lock lock(mutex_);
  if (bindings_.size() >= kMaxBindings) bindings_.clear();
  return bindings_[std::move(key)] = std::move(binding);
}

void Kernel::ForgetBindings() {
  const std::scoped_lock lock(mutex_);
  bindings_.clear();
}

std::string Kernel::TargetOn(const Device& device) const {
  return any_target_ ? TargetForDevice(device.sm).Name() : artifact().target();
}

absl::StatusOr<std::shared_ptr<const Binding>> Kernel::BindCompiled(
    const std::string& configuration, const Device& device, const Operands& operands) {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<const Launcher>> variants = variants_[configuration];
  lock.unlock();

  absl::Status reason =
      absl::AbortedError(fmt::format("cuda:{} is another kind of GPU", device.ordinal));
  for (const auto& variant : variants) {
    if (absl::Status suits = variant->CheckDevice(device); !suits.ok()) {
      if (any_target_) continue;
      return suits;
    }
    auto binding = TryVariant(variant, device, operands);
    if (!absl::IsAborted(binding.status())) return binding;
    reason = binding.status();
  }
  return reason;
}

absl::StatusOr<std::shared_ptr<const Binding>> Kernel::BindIn(const std::string& configuration,
                                                              const Device& device,
                                                              const Operands& operands,
                                                              const Hooks& hooks) {
  auto binding = BindCompiled(configuration, device, operands);
  if (!absl::IsAborted(binding.status())) return binding;

  auto variant = CompileVariant(configuration, device, operands, hooks);
  if (!variant.ok()) return WhyNoVariant(binding.status(), variant.status());
  binding = TryNewVariant(*variant, device, operands, hooks);
  if (absl::IsAborted(binding.status())) {
    return FailedPrecondition("no variant of the kernel serves these operands: {}",
                              Message(binding.status()));
  }
  if (binding.ok()) {
    const std::scoped_lock lock(mutex_);
    variants_[configuration].push_back(*std::move(variant));
  }
  return binding;
}

absl::StatusOr<std::shared_ptr<const Binding>> Kernel::TryNewVariant(
    std::shared_ptr<const Launcher>& variant, const Device& device, const Operands& operands,
    const Hooks& hooks) const {
  auto binding = TryVariant(variant, device, operands);
  if (!absl::IsAborted(binding.status()) || !HasClusters(variant->artifact().plan()))
    return binding;

  const std::string& own = variant->artifact().provenance().request().configuration();
  auto other = CompileVariant(fmt::format("{}{}{}", own, own.empty() ? "" : " ", kNoClusters),
                              device, operands, hooks);
  if (!other.ok()) return WhyNoVariant(binding.status(), other.status());
  variant = *std::move(other);
  return TryVariant(variant, device, operands);
}

absl::StatusOr<v1::CompileKernelRequest> Kernel::RequestFor(const Device& device,
                                                            const Operands& operands) const {
  KCD_ASSIGN_OR_RETURN(auto request, client::RequestFor(artifact(), operands, device.sm_count));
  if (!for_host()) AimAt(device, request);
  request.set_target(TargetOn(device));
  request.mutable_call()->set_no_cache(no_cache_);
  return request;
}

absl::StatusOr<std::shared_ptr<const Launcher>> Kernel::CompileVariant(
    const std::string& configuration, const Device& device, const Operands& operands,
    const Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(auto request, RequestFor(device, operands));
  if (!configuration.empty()) request.set_configuration(configuration);
  absl::StatusOr<std::string> bytes = compiler_(request, hooks);
  // The request's own configuration was written for its example operands. A variant for other
  // operands may have other knobs, and then gets the default.
  if (configuration.empty() && request.has_configuration() &&
      (absl::IsInvalidArgument(bytes.status()) || absl::IsNotFound(bytes.status()))) {
    request.clear_configuration();
    bytes = compiler_(request, hooks);
  }
  KCD_RETURN_IF_ERROR(bytes.status());
  return OpenVariant(*bytes);
}

absl::StatusOr<std::shared_ptr<const Launcher>> Kernel::OpenVariant(std::string_view bytes) const {
  KCD_ASSIGN_OR_RETURN(v1::Artifact variant, DecodeAndCheck(bytes));
  if (!SameSignature(variant.plan(), artifact().plan()) ||
      ParseTarget(variant.target())->IsHost() != for_host()) {
    return FailedPrecondition(
        "the daemon's variant for these operands has another signature; compile the kernel again");
  }
  return std::make_shared<const Launcher>(std::move(variant));
}

absl::StatusOr<std::shared_ptr<const Binding>> Kernel::BindArtifact(std::string_view bytes,
                                                                    const Device& device,
                                                                    const Operands& operands,
                                                                    const Hooks& hooks) const {
  KCD_ASSIGN_OR_RETURN(auto variant, OpenVariant(bytes));
  return TryNewVariant(variant, device, operands, hooks);
}

}  // namespace kcd::client
