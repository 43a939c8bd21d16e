// Tries repros: compiles on a daemon, and launches in a process that may crash.

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/cli/repro/launch.h"
#include "client/cpp/common/options.h"
#include "client/cpp/connection/child.h"
#include "client/cpp/connection/connection.h"

namespace kcd::cli {

using Say = std::function<void(const std::string&)>;

// A repro or a request file. `target` replaces its own unless it is empty. Errors name the file.
absl::StatusOr<Repro> OpenRepro(const std::string& path, const std::string& target);

inline bool FailsAtCompile(const Failure& failure) {
  return failure.kind() != Failure::KIND_UNSPECIFIED && failure.kind() < Failure::KIND_LAUNCH;
}

struct Outcome {
  std::optional<Failure> failure;
  // As it was tried. If it was launched, it has the artifact and every input.
  Repro repro;
  // Why it was not launched, if that was asked for.
  absl::Status not_launched;
};

// Any thread may use it.
class Runner {
 public:
  enum class Depth : uint8_t { kCompile, kLaunch };

  // Puts into effect those of the repro's settings that are safe to take from a stranger, and says
  // what else differs. It changes the process's environment, so no other thread may be running.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(
      std::shared_ptr<client::Connection> connection, const v1::Repro& record, Say say);
  Runner(std::shared_ptr<client::Connection> connection, client::repro::Settings settings, Say say)
      : connection_(std::move(connection)), settings_(std::move(settings)), say_(std::move(say)) {}
  ~Runner();

  // From now on it runs a repro's own artifact even if that is native code.
  void TrustHostCode() { trusts_host_code_ = true; }

  client::Connection& connection() const { return *connection_; }
  // How many compiles the daemon runs at once.
  size_t Workers() const;

  // It launches the repro's own artifact where it may, and else compiles one. An error is for what
  // says nothing of the repro, such as a missing daemon.
  absl::StatusOr<Outcome> Try(Repro repro, Depth depth, const client::Hooks& hooks) const;

  // As LaunchHere, but any failure is an error.
  absl::StatusOr<Repro> Compute(Repro repro, const client::Hooks& hooks) const;

 private:
  absl::Status TakeLimits(const v1::Repro& record);
  absl::Status StartDaemon(const std::vector<std::string>& flags);
  // Attaches the artifact that is to be launched.
  absl::Status Compile(Repro& repro, bool no_cache, const client::Hooks& hooks) const;
  absl::Status MakeReady(Repro& repro, const client::Hooks& hooks) const;
  absl::Status AddForwardPass(Repro& repro, const client::Hooks& hooks) const;

  std::shared_ptr<client::Connection> connection_;
  const client::repro::Settings settings_;
  const Say say_;
  bool trusts_host_code_ = false;
  // A daemon for this runner alone, with the repro's limits.
  std::optional<client::Child> daemon_;
  std::filesystem::path socket_;
};

}  // namespace kcd::cli
