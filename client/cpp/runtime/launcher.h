// Runs bound plans on a GPU, or has a HostProgram run them. It knows no kernel family.

#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "base/status.h"
#include "client/cpp/runtime/binder.h"
#include "client/cpp/runtime/context.h"
#include "client/cpp/runtime/host_program.h"
#include "kcd/v1/artifact.pb.h"

namespace kcd::client {

// One artifact, and its functions in each context that has used it. Any thread may use it.
class Launcher {
 public:
  // The artifact has passed CheckArtifact.
  explicit Launcher(v1::Artifact artifact);

  const v1::Artifact& artifact() const { return artifact_; }
  // An artifact for the host runs only on HostDevice.
  bool for_host() const { return for_host_; }

  // FAILED_PRECONDITION, naming both sides, unless this GPU and its driver can run the artifact.
  absl::Status CheckDevice(const Device& device) const;

  // Does ahead of time what the first launch in this context would.
  absl::Status Load(const Device& device) const;

  // ABORTED if the device cannot hold one of the clusters of `bound`, which is this artifact's
  // plan. A small MIG slice has the target of its GPU, but too few multiprocessors for some.
  absl::Status CheckClusters(const Device& device, const BoundPlan& bound) const;

  // Enqueues the steps of `bound`, which is this artifact's plan. Once loaded, it neither waits nor
  // allocates, except that a `workspace` of 0 is taken from the stream's memory pool. A fault from
  // an earlier launch in the context is returned instead, and nothing is enqueued.
  absl::Status Launch(const Device& device, const BoundPlan& bound, std::span<const Word> words,
                      uint64_t workspace, cuda::Handle stream) const;

 private:
  struct Loaded {
    // One for each step, and null for a fill.
    std::vector<cuda::Handle> functions;
    uint64_t fault_word = 0;
  };

  absl::StatusOr<const Loaded*> LoadInto(Context& context) const;
  absl::StatusOr<const HostProgram*> LoadOnHost() const;

  const v1::Artifact artifact_;
  const bool for_host_;
  mutable std::mutex mutex_;
  mutable std::map<const Context*, Loaded> loaded_;
  mutable std::unique_ptr<const HostProgram> host_program_;
};

}  // namespace kcd::client
