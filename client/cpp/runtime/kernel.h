// A kernel as its user sees it: one signature, and as many artifacts as its operands have needed.

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/status.h"
#include "client/cpp/common/compiler.h"
#include "client/cpp/runtime/binder.h"
#include "client/cpp/runtime/launcher.h"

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

// Any thread may use a Kernel. Its bindings may outlive it.
class Kernel {
 public:
  // Chooses the configuration for operands that have no binding yet, and binds them in it with
  // BindIn or BindCompiled. It is called with no lock held, and perhaps by several threads at once.
  using Chooser = std::function<absl::StatusOr<std::shared_ptr<const Binding>>(
      const Device&, const Operands&, const Hooks&)>;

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

  // Call this before another thread can use the kernel. With no chooser, Bind uses the request's
  // own configuration.
  void SetChooser(Chooser chooser) { chooser_ = std::move(chooser); }
  // Makes Bind ask the chooser again for shapes that it has seen. The variants are kept.
  void ForgetBindings();

  // The device that Bind would use for this ordinal.
  absl::StatusOr<const Device*> DeviceAt(int ordinal) const;
  // The name of the target that a new variant for `device` is compiled for.
  std::string TargetOn(const Device& device) const;
  // The kernel's own request, with these operands as its examples.
  absl::StatusOr<v1::CompileKernelRequest> RequestFor(const Device& device,
                                                      const Operands& operands) const;

  // Binds to a variant in `configuration`, and compiles one if need be. An empty `configuration`
  // stands for the request's own.
  absl::StatusOr<std::shared_ptr<const Binding>> BindIn(const std::string& configuration,
                                                        const Device& device,
                                                        const Operands& operands,
                                                        const Hooks& hooks);
  // As BindIn, but it compiles nothing. ABORTED, with the reason, if no variant serves.
  absl::StatusOr<std::shared_ptr<const Binding>> BindCompiled(const std::string& configuration,
                                                              const Device& device,
                                                              const Operands& operands);
  // Binds to the artifact in `bytes`, which the kernel does not keep among its variants.
  absl::StatusOr<std::shared_ptr<const Binding>> BindArtifact(std::string_view bytes,
                                                              const Device& device,
                                                              const Operands& operands,
                                                              const Hooks& hooks) const;

 private:
  absl::StatusOr<std::shared_ptr<const Launcher>> CompileVariant(const std::string& configuration,
                                                                 const Device& device,
                                                                 const Operands& operands,
                                                                 const Hooks& hooks) const;
  // If the device is too small for the clusters of `variant`, replaces it with one that has none.
  absl::StatusOr<std::shared_ptr<const Binding>> TryNewVariant(
      std::shared_ptr<const Launcher>& variant, const Device& device, const Operands& operands,
      const Hooks& hooks) const;
  absl::StatusOr<std::shared_ptr<const Launcher>> OpenVariant(std::string_view bytes) const;

  const std::string bytes_;
  const std::shared_ptr<const Launcher> first_;
  const Compiler compiler_;
  bool any_target_ = false;
  bool no_cache_ = false;
  Chooser chooser_;

  // The mutex is not held while compiling, so that warm calls never wait for a cold one.
  std::mutex mutex_;
  // By the configuration that BindIn was given.
  std::map<std::string, std::vector<std::shared_ptr<const Launcher>>> variants_;
  std::unordered_map<std::string, std::shared_ptr<const Binding>> bindings_;
};

}  // namespace kcd::client
