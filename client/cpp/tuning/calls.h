// The calls of tuning.proto, to the daemon that a connection compiles with, which they start if
// need be. UNIMPLEMENTED means that the daemon is older than tuning. They need MayUseGrpc().

#pragma once

#include <vector>

#include "client/cpp/connection/connection.h"
#include "kcd/v1/tuning.pb.h"

namespace kcd::client {

absl::StatusOr<std::vector<v1::Candidate>> CompileCandidates(
    Connection& connection, const v1::CompileKernelRequest& request, const Hooks& hooks);

absl::StatusOr<std::vector<v1::TuningRecord>> ListTuningRecords(Connection& connection,
                                                                const Hooks& hooks);

absl::Status StoreTuningRecords(Connection& connection,
                                const std::vector<v1::TuningRecord>& records, bool publish,
                                const Hooks& hooks);

}  // namespace kcd::client
