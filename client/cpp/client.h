// Puts the layers together. A request passes repros, bundles and tuning, in that order, on its way
// to the connection.

#pragma once

#include <memory>
#include <string>

#include "client/cpp/connection/connection.h"
#include "client/cpp/repro/recorder.h"
#include "client/cpp/tuning/tuned_kernel.h"
#include "client/cpp/tuning/tuner.h"

namespace kcd::client {

// Any thread may use a Client. Its kernels may outlive it.
class Client {
 public:
  // The layers take their options from the connection. Fails if those for repros are malformed.
  static absl::StatusOr<Client> Create(std::shared_ptr<Connection> connection);

  // As Kernel::Compile. The kernel follows the tuning records that the process has once it is
  // compiled.
  absl::StatusOr<std::unique_ptr<TunedKernel>> Compile(v1::CompileKernelRequest request,
                                                       const Hooks& hooks) const;
  // As Kernel::Load. The kernel follows no tuning record until it is tuned.
  absl::StatusOr<std::unique_ptr<TunedKernel>> Load(std::string bytes) const;

  // As the functions of tuning/tuner.h, except that a process that runs from its bundles alone asks
  // no daemon.
  absl::StatusOr<TuneReport> Tune(TunedKernel& kernel, int ordinal, const Operands& operands,
                                  TuneOptions options, const Hooks& hooks) const;
  absl::Status PrepareTuning(v1::CompileKernelRequest request, const Hooks& hooks) const;

  const std::shared_ptr<repro::Recorder>& recorder() const { return recorder_; }

 private:
  Client(std::shared_ptr<Connection> connection, std::shared_ptr<repro::Recorder> recorder);

  std::shared_ptr<Connection> connection_;
  std::shared_ptr<repro::Recorder> recorder_;
  Compiler compiler_;
};

}  // namespace kcd::client
