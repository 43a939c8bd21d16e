// A kernel whose configurations are chosen by tuning records.

#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "client/cpp/common/options.h"
#include "client/cpp/runtime/kernel.h"
#include "kcd/v1/tuning.pb.h"

namespace kcd::client {

// Owns a Kernel and is its chooser. Any thread may use it.
class TunedKernel {
 public:
  // The kernel follows the records that were in force at `epoch` (records.h), which for 0 are none.
  // It follows a later one only after Follow, so equal operands always get the same variant.
  TunedKernel(std::unique_ptr<Kernel> kernel, uint64_t epoch, const Options& options);

  Kernel& kernel() const { return *kernel_; }

  // Why the kernel neither follows records nor may be tuned, or null if it does and may.
  const char* WhyNotTuned() const;
  // From now on the kernel binds in its request's own configuration.
  void IgnoreTuning();

  // TuningRecord.key for these operands.
  std::string KeyFor(const Device& device, const Operands& operands) const;
  // Uses the record's configuration from now on for its class of operands, to which `operands` must
  // belong. If the configuration does not serve them, this fails and changes nothing.
  absl::Status Follow(const v1::TuningRecord& record, const Device& device,
                      const Operands& operands, const Hooks& hooks);

 private:
  // A tuning record's key and device.
  using ShapeClass = std::pair<std::string, std::string>;

  absl::StatusOr<std::shared_ptr<const Binding>> Choose(const Device& device,
                                                        const Operands& operands,
                                                        const Hooks& hooks);

  const std::unique_ptr<Kernel> kernel_;
  const uint64_t epoch_;
  const bool no_tuning_;
  std::atomic<bool> ignores_tuning_ = false;

  // The mutex is not held while compiling.
  std::mutex mutex_;
  // The configurations that Follow was given.
  std::map<ShapeClass, std::string> followed_;
  // The classes whose configuration failed to compile or bind, and is not compiled again.
  std::set<ShapeClass> refused_;
};

}  // namespace kcd::client
