#include "client/cpp/tuning/tuned_kernel.h"

#include <functional>

#include "client/cpp/tuning/key.h"
#include "client/cpp/tuning/records.h"

namespace kcd::client {

TunedKernel::TunedKernel(std::unique_ptr<Kernel> kernel, uint64_t epoch, const Options& options)
    : kernel_(std::move(kernel)), epoch_(epoch), no_tuning_(options.no_tuning) {
  kernel_->SetChooser(std::bind_front(&TunedKernel::Choose, this));
}

const char* TunedKernel::WhyNotTuned() const {
  if (ignores_tuning_) return "it was told to ignore tuning";
  if (const char* why = client::WhyNotTuned(kernel_->artifact().provenance().request())) return why;
  return no_tuning_ ? "KCD_NO_TUNING is set" : nullptr;
}

void TunedKernel::IgnoreTuning() {
  if (!ignores_tuning_.exchange(true)) kernel_->ForgetBindings();
}

std::string TunedKernel::KeyFor(const Device& device, const Operands& operands) const {
  return TuningKey(kernel_->artifact(), kernel_->TargetOn(device), operands);
}

absl::Status TunedKernel::Follow(const v1::TuningRecord& record, const Device& device,
                                 const Operands& operands, const Hooks& hooks) {
  KCD_RETURN_IF_ERROR(kernel_->BindIn(record.configuration(), device, operands, hooks).status());
  const ShapeClass shapes(record.key(), record.device());
  const std::scoped_lock lock(mutex_);
  const auto [followed, is_new] = followed_.try_emplace(shapes);
  if (is_new || followed->second != record.configuration()) kernel_->ForgetBindings();
  followed->second = record.configuration();
  refused_.erase(shapes);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Binding>> TunedKernel::Choose(const Device& device,
                                                                   const Operands& operands,
                                                                   const Hooks& hooks) {
  const auto untuned = [&] { return kernel_->BindIn("", device, operands, hooks); };
  if (TuningEpoch() == 0 || WhyNotTuned()) return untuned();

  const ShapeClass shapes(KeyFor(device, operands), ModelOf(device));
  std::string configuration;
  std::unique_lock lock(mutex_);
  if (const auto found = followed_.find(shapes); found != followed_.end()) {
    configuration = found->second;
  } else if (const auto record = UseTuningRecord(shapes.first, shapes.second, epoch_)) {
    configuration = record->configuration();
  }
  const bool refused = refused_.contains(shapes);
  lock.unlock();
  if (configuration.empty()) return untuned();

  auto binding = refused ? kernel_->BindCompiled(configuration, device, operands)
                         : kernel_->BindIn(configuration, device, operands, hooks);
  if (binding.ok() || absl::IsCancelled(binding.status())) return binding;
  binding = untuned();
  // If the default fails too, the operands are at fault and not the record's configuration.
  if (binding.ok()) {
    lock.lock();
    refused_.insert(shapes);
  }
  return binding;
}

}  // namespace kcd::client
