// A compile, as the builder, the scheduler and the pool speak of it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "cache/store.h"
#include "daemon/runtime/clock.h"
#include "kcd/v1/service.pb.h"

namespace kcd {

// One run of the compiler.
struct Job {
  Digest key{};
  std::string target;
  std::shared_ptr<const v1::ModuleInputs> inputs;
  // Neither shared with an equal job nor stored.
  bool no_cache = false;
  // It may come from the remote cache, and goes there.
  bool remote = false;
  // Its source is a user's own, and so might take over the compiler's process.
  bool users_source = false;
  // How many other hosts it has waited for in vain.
  int holders_awaited = 0;
  // If set, the result is stored only if this says that `key` still describes what was compiled.
  std::function<bool()> key_holds;
  // The module's, for people.
  std::string name;
  Clock::time_point queued_at;
};

// Who waits for a job.
struct Caller {
  // Unique to a call, which may wait for several jobs.
  uint64_t call = 0;
  // Those who differ in this take turns.
  std::string client;
  bool background = false;
  // It is the user that the daemon runs as.
  bool owner = false;
};

// A serialised v1::Module with what the compiler made; or why the compile failed; or why the
// caller gets neither.
using Outcome = std::variant<Blob, v1::CompileFailure, absl::Status>;

struct Delivery {
  Outcome outcome;
  v1::ServedFrom from = v1::SERVED_FROM_UNSPECIFIED;
};

// Such as "memory" or "timed_out".
inline std::string Word(v1::ServedFrom from) {
  return absl::AsciiStrToLower(v1::ServedFrom_Name(from).substr(sizeof "SERVED_FROM"));
}
inline std::string Word(v1::CompileFailure::Kind kind) {
  return absl::AsciiStrToLower(v1::CompileFailure::Kind_Name(kind).substr(sizeof "KIND"));
}

}  // namespace kcd
