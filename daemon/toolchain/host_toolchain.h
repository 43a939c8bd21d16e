#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <vector>

#include "base/status.h"
#include "cache/store.h"
#include "daemon/worker/frames.pb.h"
#include "proto/support/target.h"

namespace kcd {

// The absolute path of the C++ compiler that `given` names, or of the system's if it is empty.
// There need be no such file: it may be installed while the daemon runs.
std::filesystem::path FindHostCompiler(const std::filesystem::path& given);

// Adds the options that only this kind of compiler knows.
void AddOwnOptions(const v1::Compiler& compiler, v1::ModuleInputs& inputs);

// The C++ compiler for the host target. It is looked at only when a request needs it, and again
// whenever its files have changed. Any thread may call it.
class HostToolchain {
 public:
  HostToolchain(std::filesystem::path compiler, Store& memo)
      : path_(std::move(compiler)), memo_(memo) {}

  // FAILED_PRECONDITION, with the cure, unless there is one that can compile for `target`.
  absl::StatusOr<v1::Compiler> Identify(const Target& target);

  // The one that Identify last found. It never waits for a look at the compiler.
  std::optional<v1::Compiler> Known() const;

 private:
  absl::Status Examine();

  const std::filesystem::path path_;
  Store& memo_;

  std::mutex mutex_;
  // Empty unless the rest is known.
  std::vector<worker::LoadedFile> files_;
  v1::Compiler compiler_;
  // Such as "x86_64-linux-gnu".
  std::string machine_;

  mutable std::mutex known_mutex_;
  std::optional<v1::Compiler> known_;
};

}  // namespace kcd
