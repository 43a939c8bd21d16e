// A kernel as its user sees it: one signature, and as many artifacts as its operands have needed.

#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "client/cpp/binder.h"
#include "client/cpp/compiler.h"
#include "client/cpp/launcher.h"

namespace kcd::v1 {
class TuningRecord;
}

namespace kcd::client {

// If the target of `request` is a GPU by its number, as in "cuda:1", or is empty for the current
// one, gives it that GPU's kind and the driver's version.
absl::Status FillInTarget(v1::CompileKernelRequest& request);

// One variant of a kernel, evaluated for one device and one set of shapes. Immutable.
class Binding {
 public:
  Binding(std::shared_ptr<const Launcher> variant, const Device& device, BoundPlan bound)
      : variant_(std::move(variant)), device_(device), bound_(std::move(bound)) {}

  const v1::Artifact& artifact() const { return variant_->artifact(); }
  const BoundPlan& bound() const { return bound_; }
  const Device& device() const { return device_; }

  // As Launcher::Launch. ABORTED if these words need another binding: an address is less aligned
  // than the variant allows, or an integer scalar changes the outputs or the workspace.
  absl::Status Launch(std::span<const Word> words, uint64_t workspace, cuda::Handle stream) const;

 private:
  std::shared_ptr<const Launcher> variant_;
  const Device& device_;
  BoundPlan bound_;
};

// Any thread may use it. Its bindings may outlive it.
//
// One that was compiled follows the tuning records that the process knew of then, and no later ones
// unless it is told to, so equal operands always get the same variant.
class Kernel {
 public:
  // A request that names no kind of target follows its operands to a GPU of any kind.
  static absl::StatusOr<std::unique_ptr<Kernel>> Compile(v1::CompileKernelRequest request,
                                                         Compiler compiler, const Hooks& hooks);
  // `compiler` is used only when another variant is needed.
  static absl::StatusOr<std::unique_ptr<Kernel>> Load(std::string bytes, Compiler compiler);

  Kernel(std::string bytes, v1::Artifact artifact, Compiler compiler);

  // The first variant. All have the same operands, in the same order.
  const std::string& bytes() const { return bytes_; }
  const v1::Artifact& artifact() const { return first_->artifact(); }
  bool for_host() const { return first_->for_host(); }

  // Finds, or has compiled, a variant that serves operands that were matched to artifact().plan().
  // Shapes that it has seen lately cost one look-up.
  absl::StatusOr<std::shared_ptr<const Binding>> Bind(int device, const Operands& operands,
                                                      const Hooks& hooks);

  // For tuning.

  absl::StatusOr<const Device*> DeviceAt(int ordinal) const;
  // Null if it may be.
  const char* WhyNotTuned() const;
  void IgnoreTuning();
  std::string TuningKey(const Device& device, const Operands& operands) const;
  // The kernel's own request, with these operands as its examples.
  absl::StatusOr<v1::CompileKernelRequest> RequestFor(const Device& device,
                                                      const Operands& operands) const;
  // Whatever records say. With an empty `configuration`, it is the request's own.
  absl::StatusOr<std::shared_ptr<const Binding>> BindIn(const std::string& configuration,
                                                        const Device& device,
                                                        const Operands& operands,
                                                        const Hooks& hooks);
  // A variant that the kernel does not keep.
  absl::StatusOr<std::shared_ptr<const Binding>> BindArtifact(std::string_view bytes,
                                                              const Device& device,
                                                              const Operands& operands) const;
  // From now on, if the record's configuration serves these operands, which are of its class.
  absl::Status Follow(const v1::TuningRecord& record, const Device& device,
                      const Operands& operands, const Hooks& hooks);

 private:
  // A tuning record's key and device.
  using ShapeClass = std::pair<std::string, std::string>;

  absl::StatusOr<std::shared_ptr<const Binding>> BindAnew(const Device& device,
                                                          const Operands& operands,
                                                          const Hooks& hooks);
  // ABORTED, with the reason, if none of those that it has will do.
  absl::StatusOr<std::shared_ptr<const Binding>> TryKnownVariants(const std::string& configuration,
                                                                  const Device& device,
                                                                  const Operands& operands);
  absl::StatusOr<std::shared_ptr<const Launcher>> CompileVariant(const std::string& configuration,
                                                                 const Device& device,
                                                                 const Operands& operands,
                                                                 const Hooks& hooks) const;
  absl::StatusOr<std::shared_ptr<const Launcher>> OpenVariant(std::string_view bytes) const;

  const std::string bytes_;
  const std::shared_ptr<const Launcher> first_;
  const Compiler compiler_;
  bool any_target_ = false;
  bool no_cache_ = false;
  uint64_t tuning_epoch_ = 0;
  std::atomic<bool> ignores_tuning_ = false;

  // Not held while compiling, so that warm calls never wait for a cold one.
  std::mutex mutex_;
  // By the configuration that tuning asked for.
  std::map<std::string, std::vector<std::shared_ptr<const Launcher>>> variants_;
  std::unordered_map<std::string, std::shared_ptr<const Binding>> bindings_;
  std::map<ShapeClass, std::string> followed_;
  // Those whose configuration could not be had, and is not asked for again.
  std::set<ShapeClass> refused_;
};

}  // namespace kcd::client
