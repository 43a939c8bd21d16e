// Tunes a kernel on its caller's own inputs.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cpp/connection/connection.h"
#include "client/cpp/tuning/tuned_kernel.h"
#include "kcd/v1/tuning.pb.h"

namespace kcd::client {

struct TuneOptions {
  // The stream on which the inputs are ready.
  cuda::Handle stream = nullptr;
  // Time the candidates even if there is a record.
  bool again = false;
  // No daemon may be asked, so a record that the process has is followed, and nothing is timed.
  bool bundles_only = false;
};

struct TuneReport {
  struct Candidate {
    std::string configuration;
    // Why it was not timed, or else how long a launch takes.
    std::string dropped;
    double seconds = 0;
  };

  // Why nothing was done. If this is empty, the kernel now follows `record`.
  std::string skipped;
  v1::TuningRecord record;
  // Empty if the record was there already. The first is the default.
  std::vector<Candidate> candidates;
  // Whether the daemon has kept a new record.
  absl::Status stored;
};

// Finds the fastest configuration for the operands' class of shape, unless a record names it. It
// writes to no operand, and may wait for the stream. After a failure the kernel is as it was; a
// fault that it meets is returned as a launch's would be.
absl::StatusOr<TuneReport> Tune(const std::shared_ptr<Connection>& connection, TunedKernel& tuned,
                                int ordinal, const Operands& operands, const TuneOptions& options,
                                const Hooks& hooks);

// Fills the daemon's cache with the request's candidates, if it can be tuned. It has no operands,
// so it does so even where a record will spare Tune the work.
absl::Status PrepareTuning(Connection& connection, v1::CompileKernelRequest request,
                           const Hooks& hooks);

}  // namespace kcd::client
