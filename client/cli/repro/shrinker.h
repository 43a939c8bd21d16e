// The search for a smaller repro that fails in the same way.

#pragma once

#include <chrono>
#include <functional>

#include "client/cli/repro/runner.h"

namespace kcd::cli {

struct Search {
  // Candidates at a time. 0 for as many as the daemon has workers. It never changes the result.
  size_t jobs = 0;
  // 0 for none.
  std::chrono::nanoseconds time_limit{};
  // If set, it decides whether a valid candidate is kept: ABORTED, with the reason, if it is not.
  // Several threads call it at once.
  std::function<absl::Status(const Repro&, const client::Hooks&)> test;
  // Whether to stop with what there is. Any thread may call it.
  std::function<bool()> interrupted;
  // Called for the repro as it is, and then after each batch of candidates.
  std::function<absl::Status(const Repro& best, bool is_new, size_t tried)> progress;
};

struct Shrunk {
  Repro repro;
  size_t tried = 0;
  // False if it was stopped.
  bool finished = true;
};

// FAILED_PRECONDITION if the repro does not fail to begin with.
absl::StatusOr<Shrunk> Shrink(const Runner& runner, Repro repro, const Search& search);

}  // namespace kcd::cli
