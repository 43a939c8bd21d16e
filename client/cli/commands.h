// kcdctl's commands. Their --help says what each does.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "client/cli/support/command.h"
#include "client/cpp/connection/connection.h"

namespace kcd::cli {

struct CompileOptions {
  std::vector<std::string> files;
  std::string target;
  std::string output;
  bool no_cache = false;
  bool json = false;
  // For CUDA source.
  std::vector<std::string> include_folders;
  std::vector<std::string> name_expressions;
  std::vector<std::string> nvrtc_options;
  bool ptx = false;
};

struct PrefetchOptions {
  std::vector<std::string> paths;
  std::vector<std::string> targets;
};

struct BenchOptions {
  RunOptions run;
  bool json = false;
};

struct MaskOptions {
  std::string file;
  // Each is NAME=TEXT.
  std::vector<std::string> inputs;
  std::vector<std::string> scalars;
  int batch = 0;
  int head = 0;
};

struct TopOptions {
  bool once = false;
};

struct CacheOptions {
  // "list", "verify" or "prune".
  std::string action;
  uint32_t limit = 20;
  std::string max_size;
  std::string unused_for;
  bool json = false;
};

// A command that reports its own errors returns their code with an empty message.
absl::Status Compile(const std::shared_ptr<client::Connection>& connection,
                     const CompileOptions& options);
absl::Status Prefetch(client::Connection& connection, const PrefetchOptions& options);
absl::Status Run(const std::shared_ptr<client::Connection>& connection, const RunOptions& options);
absl::Status Bench(const std::shared_ptr<client::Connection>& connection,
                   const BenchOptions& options);
absl::Status Inspect(const InspectOptions& options);
absl::Status DrawMask(const MaskOptions& options);
absl::Status ShowStatus(const client::Connection& connection, bool json);
absl::Status Stop(const client::Connection& connection);
absl::Status Top(const client::Connection& connection, const TopOptions& options);
absl::Status Trace(const client::Connection& connection, const std::string& output);
absl::Status Cache(const client::Connection& connection, const CacheOptions& options);
absl::Status Doctor(const client::Options& options);

// The share of scores that the request's mask keeps, from a sample. It ignores `options.file`.
absl::StatusOr<double> KeptShare(const v1::CompileKernelRequest& request,
                                 const MaskOptions& options);

}  // namespace kcd::cli
