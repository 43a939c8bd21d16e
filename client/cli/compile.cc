// `compile` and `prefetch`: many requests at once.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <functional>
#include <future>
#include <map>
#include <thread>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/sha256.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/support/output.h"
#include "client/cpp/repro/recorder.h"
#include "client/cpp/runtime/kernel.h"
#include "proto/support/artifact_file.h"
#include "proto/support/request_file.h"

namespace kcd::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// Enough to keep the workers of a large host busy.
constexpr size_t kCallsInFlight = 128;

struct Job {
  fs::path file;
  // Replaces the request's own, or with `default_target` stands in for a missing one.
  std::string target;
  bool default_target = false;
  v1::CallOptions call;
  // Where the artifact goes, if anywhere.
  fs::path output;
  // Added to a request of CUDA source.
  v1::Source source;
  std::vector<fs::path> include_folders;
  // Null if no repro is wanted.
  std::shared_ptr<const client::repro::Recorder> recorder;
};

struct Outcome {
  absl::Status status;
  std::vector<std::string> warnings;
  std::string served_from;
  std::string sha256;
  std::string target;
  size_t bytes = 0;
  std::chrono::duration<double, std::milli> time{};
};

// The daemon's header folders that can be read from here.
absl::StatusOr<std::vector<fs::path>> FindToolkit(const client::Connection& connection,
                                                  Outcome& outcome) {
  KCD_ASSIGN_OR_RETURN(const auto channel, connection.Reach());
  KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, channel->GetStatus({}));
  std::vector<fs::path> folders;
  for (const std::string& folder : status.header_folders()) {
    if (access(folder.c_str(), R_OK | X_OK) == 0) {
      folders.emplace_back(folder);
      continue;
    }
    outcome.warnings.push_back(fmt::format(
        "the daemon's headers in {} cannot be read from here, so a file under -I that only they "
        "include is not sent; if you have one, include it yourself under `#if 0`",
        Printable(folder)));
  }
  return folders;
}

absl::Status Attempt(client::Connection& connection, const Job& job, Outcome& outcome) {
  const IncludeSearch search = {.folders = job.include_folders,
                                .options = job.source.options(),
                                .find_toolkit = [&] { return FindToolkit(connection, outcome); }};
  KCD_ASSIGN_OR_RETURN(v1::CompileKernelRequest request, ReadRequestFile(job.file, search));
  const std::string place = Printable(job.file.native());
  if (!job.target.empty() && (!job.default_target || request.target().empty())) {
    request.set_target(job.target);
  }
  if (request.has_source()) {
    request.mutable_source()->MergeFrom(job.source);
  } else if (job.source.ByteSizeLong() > 0) {
    return InvalidArgument("{}: --name, --option and --ptx are only for CUDA source", place);
  }
  request.mutable_call()->MergeFrom(job.call);
  if (const absl::Status aimed = client::FillInTarget(request); !aimed.ok()) {
    return InvalidArgument("{}: {}, or pass --target", place, Message(aimed));
  }

  const client::Hooks hooks{
      .warn = [&](const std::string& text) { outcome.warnings.push_back(text); }};
  absl::StatusOr<v1::CompileKernelResponse> response;
  const auto compile = [&] {
    const Clock::time_point began = Clock::now();
    response = connection.Compile(request, hooks);
    outcome.time = Clock::now() - began;
    return response.status();
  };
  absl::Status status = job.recorder ? job.recorder->Compile(request, hooks, compile) : compile();
  if (absl::IsUnavailable(status)) return status;
  KCD_RETURN_IF_ERROR(At(place, status));
  const absl::StatusOr<v1::Artifact> artifact = DecodeArtifact(response->artifact());
  KCD_RETURN_IF_ERROR(At(place, artifact.status()));

  const std::string source = v1::ServedFrom_Name(response->served_from());
  outcome.served_from =
      source.empty() ? "unknown" : absl::AsciiStrToLower(source.substr(source.rfind('_') + 1));
  outcome.sha256 = Hex(Sha256Of(response->artifact()));
  outcome.target = artifact->target();
  outcome.bytes = response->artifact().size();
  if (job.output.empty()) return absl::OkStatus();
  return WriteFileAtomically(job.output, response->artifact());
}

// Runs the jobs at once, and reports each one's outcome and then its errors, in order and on this
// thread. Without a daemon it stops at the first.
absl::Status RunAll(client::Connection& connection, const std::vector<Job>& jobs,
                    const std::function<void(const Job&, const Outcome&)>& report) {
  std::vector<std::promise<Outcome>> outcomes(jobs.size());
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kCallsInFlight);
  for (size_t n = 0; n < std::min(jobs.size(), kCallsInFlight); ++n) {
    threads.emplace_back([&](const std::stop_token& stop) {
      for (size_t i = 0; !stop.stop_requested() && (i = next++) < jobs.size();) {
        Outcome outcome;
        outcome.status = Attempt(connection, jobs[i], outcome);
        if (absl::IsUnavailable(outcome.status)) next = jobs.size();
        outcomes[i].set_value(std::move(outcome));
      }
    });
  }
  absl::Status result;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Outcome outcome = outcomes[i].get_future().get();
    report(jobs[i], outcome);
    for (const std::string& warning : outcome.warnings) Warn(jobs[i].file.native(), warning);
    if (absl::IsUnavailable(outcome.status)) return outcome.status;
    Complain(outcome.status);
    result.Update({outcome.status.code(), ""});
  }
  return result;
}

// Gives each job its file under -o.
absl::Status PlaceOutputs(const fs::path& output, std::vector<Job>& jobs) {
  std::error_code error;
  const bool folder = jobs.size() > 1 || !output.has_filename() || fs::is_directory(output, error);
  std::map<fs::path, fs::path> sources;
  for (Job& job : jobs) {
    job.output = folder ? output / job.file.filename().replace_extension(".kcd") : output;
    if (fs::equivalent(job.output, job.file, error)) {
      return InvalidArgument("-o {} would replace the request; choose another name",
                             output.string());
    }
    if (const auto [other, added] = sources.emplace(job.output, job.file);
        !added && other->second != job.file) {
      return InvalidArgument("{} and {} would both be written to {}; compile them apart",
                             other->second.string(), job.file.string(), job.output.string());
    }
  }
  if (folder && !fs::create_directories(output, error) && error) {
    return ErrnoStatus(error.value(), fmt::format("cannot use {} as a folder", output.string()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<fs::path>> RequestsUnder(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return std::vector{path};
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator it(path, error); !error && it != fs::end(it);
       it.increment(error)) {
    if (it->path().filename().native().starts_with('.')) {
      it.disable_recursion_pending();
    } else if (std::error_code gone; HasRequestExtension(*it) && it->is_regular_file(gone)) {
      files.push_back(*it);
    }
  }
  if (error) return ErrnoStatus(error.value(), path.native());
  if (files.empty()) return InvalidArgument("{} has no .json or .textproto file", path.string());
  std::ranges::sort(files);
  return files;
}

// Draws on stderr if that is a terminal. The cursor stays at the start of the line.
class ProgressBar {
 public:
  explicit ProgressBar(size_t total) : total_(total) { Show(0); }

  void Show(size_t done) const {
    constexpr size_t kWidth = 30;
    Write(fmt::format("[{:<{}}] {}/{}", std::string(done * kWidth / total_, '#'), kWidth, done,
                      total_));
  }
  void Clear() const { Write(""); }

 private:
  void Write(std::string_view line) const {
    if (terminal_) fmt::print(stderr, "\x1b[K{}\r", line);
  }

  const size_t total_;
  const bool terminal_ = isatty(STDERR_FILENO) == 1;
};

}  // namespace

absl::Status Compile(const std::shared_ptr<client::Connection>& connection,
                     const CompileOptions& options) {
  v1::Source source;
  for (const std::string& name : options.name_expressions) source.add_name_expressions(name);
  for (const std::string& option : options.nvrtc_options) source.add_options(option);
  source.set_ptx(options.ptx);
  const std::vector<fs::path> folders(options.include_folders.begin(),
                                      options.include_folders.end());
  KCD_ASSIGN_OR_RETURN(const auto recorder, client::repro::Recorder::Create(connection));
  std::vector<Job> jobs;
  for (const std::string& file : options.files) {
    jobs.push_back({.file = file,
                    .target = options.target,
                    .source = source,
                    .include_folders = folders,
                    .recorder = recorder});
    jobs.back().call.set_no_cache(options.no_cache);
  }
  if (!options.output.empty()) KCD_RETURN_IF_ERROR(PlaceOutputs(options.output, jobs));

  return RunAll(*connection, jobs, [&](const Job& job, const Outcome& outcome) {
    if (!outcome.status.ok()) return;
    // The artifact itself may be going to stdout.
    std::FILE* stream = job.output == "/dev/stdout" ? stderr : stdout;
    if (options.json) {
      fmt::print(stream, "{}\n",
                 JsonLine({{"file", job.file.native()},
                           {"sha256", outcome.sha256},
                           {"served_from", outcome.served_from}}));
    } else {
      fmt::print(stream, "{}: {} in {:.1f} ms ({}, {}){}\n", Printable(job.file.native()),
                 outcome.served_from == "compiled" || outcome.served_from == "joined"
                     ? outcome.served_from
                     : "from " + outcome.served_from,
                 outcome.time.count(), Printable(outcome.target), FormatBytes(outcome.bytes),
                 job.output.empty() ? "" : " -> " + Printable(job.output.native()));
    }
    std::fflush(stream);
  });
}

absl::Status Prefetch(client::Connection& connection, const PrefetchOptions& options) {
  const std::vector<std::string> targets =
      options.targets.empty() ? std::vector<std::string>{""} : options.targets;
  std::vector<Job> jobs;
  for (const std::string& path : options.paths) {
    KCD_ASSIGN_OR_RETURN(const std::vector<fs::path> files, RequestsUnder(path));
    for (const fs::path& file : files) {
      for (const std::string& target : targets) {
        jobs.push_back({.file = file, .target = target, .default_target = true});
        jobs.back().call.set_background(true);
      }
    }
  }

  const Clock::time_point began = Clock::now();
  const ProgressBar bar(jobs.size());
  size_t done = 0;
  size_t compiled = 0;
  size_t failed = 0;
  absl::Status status = RunAll(connection, jobs, [&](const Job&, const Outcome& outcome) {
    failed += !outcome.status.ok();
    compiled += outcome.served_from == "compiled";
    bar.Show(++done);
    if (!outcome.status.ok() || !outcome.warnings.empty()) bar.Clear();
  });
  bar.Clear();
  if (absl::IsUnavailable(status)) return status;
  fmt::print("{} compiled, {} already there, {} failed, in {:.1f} s\n", compiled,
             done - compiled - failed, failed,
             std::chrono::duration<double>(Clock::now() - began).count());
  KCD_RETURN_IF_ERROR(status);

  const std::shared_ptr<client::Channel> daemon = connection.LastUsed();
  if (!daemon) return absl::OkStatus();
  KCD_ASSIGN_OR_RETURN(const v1::GetStatusResponse after, daemon->GetStatus({}));
  if (after.disk_cache().problem().empty()) return absl::OkStatus();
  return FailedPrecondition("the daemon keeps them in memory only, since it cannot store: {}",
                            after.disk_cache().problem());
}

}  // namespace kcd::cli
