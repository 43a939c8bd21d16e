// A kernel as its user sees it: one signature, and as many artifacts as its operands have needed.

#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "client/cpp/binder.h"
#include "client/cpp/compiler.h"
#include "client/cpp/launcher.h"

namespace kcd::client {

// If `request` names no target, gives it that of the current GPU, and that driver's version.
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
class Kernel {
 public:
  // A request that names no target follows its operands to a GPU of any kind.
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

 private:
  absl::StatusOr<std::shared_ptr<const Binding>> BindAnew(const Device& device,
                                                          const Operands& operands,
                                                          const Hooks& hooks);
  absl::StatusOr<std::shared_ptr<const Launcher>> CompileVariant(const Device& device,
                                                                 const Operands& operands,
                                                                 const Hooks& hooks) const;

  const std::string bytes_;
  const std::shared_ptr<const Launcher> first_;
  const Compiler compiler_;
  bool any_target_ = false;
  bool no_cache_ = false;

  // Not held while compiling, so that warm calls never wait for a cold one.
  std::mutex mutex_;
  std::vector<std::shared_ptr<const Launcher>> variants_;
  std::unordered_map<std::string, std::shared_ptr<const Binding>> bindings_;
};

}  // namespace kcd::client
