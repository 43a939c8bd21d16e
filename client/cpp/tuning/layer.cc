#include "client/cpp/tuning/layer.h"

#include <mutex>

#include "client/cpp/tuning/key.h"
#include "client/cpp/tuning/records.h"

namespace kcd::client {
namespace {

class RecordFetch {
 public:
  // Other threads wait for the first, so that no kernel's choice depends on a race. Records are
  // only advice, and so nothing but an interruption is an error.
  absl::Status Once(Connection& connection, const Hooks& hooks) {
    if (!MayUseGrpc()) return absl::OkStatus();
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock_for(Hooks::kPollInterval)) KCD_RETURN_IF_ERROR(hooks.Poll());
    const std::shared_ptr<Channel> channel = attempts_left_ > 0 ? connection.LastUsed() : nullptr;
    if (!channel) return absl::OkStatus();
    const auto listed = channel->ListTuningRecords(hooks);
    if (absl::IsCancelled(listed.status())) return listed.status();
    // After the next compile, another daemon of a farm may answer.
    const bool transient =
        absl::IsUnavailable(listed.status()) || absl::IsDeadlineExceeded(listed.status());
    attempts_left_ = transient ? attempts_left_ - 1 : 0;
    if (listed.ok()) {
      AddTuningRecords({listed->records().begin(), listed->records().end()}, Origin::kDaemon);
    }
    return absl::OkStatus();
  }

 private:
  // The mutex is recursive because a hook may itself compile. A forked child never takes it.
  std::recursive_timed_mutex mutex_;
  int attempts_left_ = 3;
};

}  // namespace

Compiler WithTuning(Compiler inner, const std::shared_ptr<Connection>& connection) {
  if (connection->options().no_tuning) return inner;
  return [inner = std::move(inner), connection, fetch = std::make_shared<RecordFetch>()](
             const v1::CompileKernelRequest& request,
             const Hooks& hooks) -> absl::StatusOr<std::string> {
    KCD_ASSIGN_OR_RETURN(std::string artifact, inner(request, hooks));
    if (!WhyNotTuned(request)) KCD_RETURN_IF_ERROR(fetch->Once(*connection, hooks));
    return artifact;
  };
}

}  // namespace kcd::client
