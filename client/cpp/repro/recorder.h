// Writes repros of a client's compiles and launches, as its level says (docs/repros.md).

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "client/cpp/common/options.h"
#include "client/cpp/connection/connection.h"
#include "client/cpp/repro/file.h"
#include "client/cpp/runtime/kernel.h"

namespace kcd::client::repro {

// Fills in the versions and settings that are in effect for the repro's request. It starts no
// daemon.
void DescribeSetting(Connection& connection, const Hooks& hooks, v1::Repro& record);

// `word` as a shell needs it.
std::string ShellWord(const std::string& word);

// Any thread may use it. A repro that cannot be written fails no call.
class Recorder {
 public:
  // Takes its settings from the connection's options, and fails if those are malformed.
  static absl::StatusOr<std::shared_ptr<Recorder>> Create(std::shared_ptr<Connection> connection);

  Recorder(Settings settings, std::shared_ptr<Connection> connection)
      : settings_(std::move(settings)), connection_(std::move(connection)) {}

  bool WatchesLaunches() const { return settings_.level >= Level::kBeforehand; }

  // Calls `compile`. If the kernel is to blame for its error, adds the repro's file to that.
  absl::Status Compile(const v1::CompileKernelRequest& request, const Hooks& hooks,
                       const std::function<absl::Status()>& compile) const;

  // Warns if the level asks for this binding's results to be checked, and they cannot be.
  void WarnIfUnchecked(const Binding& binding, const Hooks& hooks) const;

  // As Binding::Launch, for a recorder that WatchesLaunches. Outside a graph's capture it waits for
  // a binding's first launch, or at the last level for each. A wrong result is INTERNAL.
  absl::Status Launch(const std::shared_ptr<const Binding>& binding, std::span<const Word> words,
                      uint64_t workspace, cuda::Handle stream);

 private:
  bool IsNew(const std::shared_ptr<const Binding>& binding);
  void NoteLaunch(const std::shared_ptr<const Binding>& binding);
  void KeepBeforehand(std::string_view occasion, Repro repro, const Hooks& hooks) const;
  absl::Status Report(const absl::Status& status, Failure::Kind kind, Repro repro,
                      const Hooks& hooks) const;

  const Settings settings_;
  const std::shared_ptr<Connection> connection_;

  std::mutex mutex_;
  // Holding a weak pointer keeps another binding from getting the address.
  std::map<const Binding*, std::weak_ptr<const Binding>> launched_;
};

}  // namespace kcd::client::repro
