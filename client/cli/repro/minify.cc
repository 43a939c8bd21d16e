#include <google/protobuf/util/json_util.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/locations.h"
#include "base/text.h"
#include "base/units.h"
#include "client/cli/repro/commands.h"
#include "client/cli/repro/passes.h"
#include "client/cli/repro/shrinker.h"
#include "client/cli/support/output.h"
#include "proto/support/request_file.h"

namespace kcd::cli {
namespace {

namespace fs = std::filesystem;

std::atomic<bool> interrupted = false;

std::string ExtensionOf(const fs::path& path) {
  return absl::AsciiStrToLower(path.extension().string());
}

// Writes the repro in the format that the name asks for, and returns the name. A .cu file holds
// only code, so a source that needs more goes to NAME.repro.
absl::StatusOr<fs::path> Save(fs::path path, const Repro& repro) {
  v1::CompileKernelRequest request = repro.record.request();
  request.clear_call();
  const std::string extension = ExtensionOf(path);
  v1::Source extras = request.source();
  extras.clear_code();
  extras.clear_name();
  std::string text;
  if (extension == ".json") {
    google::protobuf::util::JsonPrintOptions style;
    style.add_whitespace = style.preserve_proto_field_names = true;
    if (!google::protobuf::util::MessageToJsonString(request, &text, style).ok()) {
      return InvalidArgument("the request cannot be written as JSON; choose another name for -o");
    }
  } else if (HasRequestExtension(path)) {
    text = client::repro::ReadableText(request);
  } else if (extension == ".cu" && request.has_source() && extras.ByteSizeLong() == 0) {
    text = request.source().code();
  } else {
    if (extension == ".cu") path += ".repro";
    text = Encode(repro);
  }
  KCD_RETURN_IF_ERROR(WriteFileAtomically(path, text, /*mode=*/0600));
  return path;
}

// How a test ended, and the last that it printed.
std::string Ending(int wait_status, const fs::path& log) {
  constexpr size_t kLines = 5;
  std::string text = WIFEXITED(wait_status)
                         ? fmt::format("it exits with {}", WEXITSTATUS(wait_status))
                         : fmt::format("it dies of signal {}", WTERMSIG(wait_status));
  const std::string printed = ReadFile(log, size_t{1} << 20).value_or("");
  const std::vector<std::string> lines = absl::StrSplit(printed, '\n', absl::SkipEmpty());
  for (const std::string& line : std::span(lines).last(std::min(lines.size(), kLines))) {
    text += "\n  " + Printable(line);
  }
  return text;
}

// As Search::test.
absl::Status RunTest(const ReproOptions& options, const Repro& candidate,
                     const client::Hooks& hooks) {
  KCD_ASSIGN_OR_RETURN(const fs::path parent, UserFolder());
  std::string folder = parent / "minify-XXXXXX";
  if (!mkdtemp(folder.data())) return ErrnoStatus(errno, folder);
  const absl::Cleanup remove = [&] {
    std::error_code gone;
    fs::remove_all(folder, gone);
  };
  KCD_ASSIGN_OR_RETURN(const fs::path file,
                       Save(folder / fs::path(options.output).filename(), candidate));
  const UniqueFd log(memfd_create("kcd-test", MFD_CLOEXEC));
  if (!log) return ErrnoStatus(errno, "cannot make a file in memory");
  const bool placed =
      options.test.find("$1") != std::string::npos || options.test.find("${1") != std::string::npos;
  const std::string command =
      std::string(absl::StripTrailingAsciiWhitespace(options.test)) + (placed ? "" : " \"$1\"");
  KCD_ASSIGN_OR_RETURN(
      client::Child test,
      client::Child::Spawn({"/bin/sh", "-c", command, "sh", file}, {-1, log.get(), log.get()}));
  const absl::Cleanup stop = [&] { test.KillGroup(); };
  for (; !test.HasExited(); std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    KCD_RETURN_IF_ERROR(hooks.Poll());
  }
  if (test.wait_status() == 0) return absl::OkStatus();
  return absl::AbortedError(Ending(test.wait_status(), fmt::format("/proc/self/fd/{}", log.get())));
}

std::string Counted(size_t count, std::string_view what) {
  return fmt::format("{} {}{}", count, what, count == 1 ? "" : "s");
}

std::string SizeOf(const Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  const size_t operations = CountOperations(repro);
  std::string size =
      operations > 0 ? Counted(operations, "operation") : Counted(CountLines(repro), "line");
  if (request.tensors().empty()) return size;
  uint64_t bytes = 0;
  for (const v1::Tensor& tensor : request.tensors()) {
    if (const auto layout = LayoutOf(tensor); layout.ok()) bytes += *client::ExtentBytes(*layout);
  }
  return fmt::format("{}, {} of {}", size, Counted(request.tensors_size(), "tensor"),
                     FormatBytes(bytes));
}

}  // namespace

absl::Status Minify(const std::shared_ptr<client::Connection>& connection,
                    const ReproOptions& options) {
  Search search{.jobs = options.jobs, .interrupted = [] { return interrupted.load(); }};
  if (!options.time_limit.empty()) {
    const auto limit = ParseDuration(options.time_limit);
    KCD_RETURN_IF_ERROR(At("--time-limit", limit.status()));
    search.time_limit = *limit;
  }
  KCD_ASSIGN_OR_RETURN(const Repro repro, OpenRepro(options.file, options.target));
  std::error_code absent;
  if (fs::equivalent(options.file, options.output, absent) ||
      (ExtensionOf(options.output) == ".cu" &&
       fs::equivalent(options.file, options.output + ".repro", absent))) {
    return InvalidArgument("-o {} would replace the repro; choose another name",
                           Printable(options.output));
  }
  if (!options.test.empty()) {
    // The candidates' failures would push the user's own repros out of their folder.
    setenv("KCD_REPRO_LEVEL", "0", /*replace=*/0);
    search.test = [&](const Repro& candidate, const client::Hooks& hooks) {
      return RunTest(options, candidate, hooks);
    };
  }
  const std::string place = Printable(options.file);
  const Say say = [&](const std::string& text) { Complain(At(place, absl::UnknownError(text))); };
  KCD_ASSIGN_OR_RETURN(const auto runner, Runner::Create(connection, repro.record, say));

  // The file always holds the best so far, so that nothing is lost when this is stopped.
  const bool terminal = isatty(STDERR_FILENO) == 1;
  const bool stream =
      fs::exists(options.output, absent) && !fs::is_regular_file(options.output, absent);
  fs::path written;
  std::string size;
  search.progress = [&](const Repro& best, bool is_new, size_t tried) -> absl::Status {
    if (is_new && !stream) {
      const fs::path before = written;
      KCD_ASSIGN_OR_RETURN(written, Save(options.output, best));
      if (!before.empty() && before != written) fs::remove(before, absent);
    }
    const bool changed = is_new && std::exchange(size, SizeOf(best)) != size;
    if (terminal || changed) {
      fmt::print(stderr, "{}{} tried: {}{}", terminal ? "\x1b[K" : "", tried, size,
                 terminal ? '\r' : '\n');
    }
    return absl::OkStatus();
  };
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = true; });
  const absl::StatusOr<Shrunk> shrunk = Shrink(*runner, repro, search);
  if (terminal) fmt::print(stderr, "\x1b[K");
  KCD_RETURN_IF_ERROR(At(place, shrunk.status()));
  if (stream) {
    KCD_ASSIGN_OR_RETURN(written, Save(options.output, shrunk->repro));
  }

  if (HasRequestExtension(written) && repro.record.has_launch()) {
    Warn(written.native(), "a request file holds no inputs; a name that ends in .repro keeps them");
  }
  fmt::print(stream ? stderr : stdout, "{}: from {} to {}, after {}{}\n",
             Printable(written.native()), SizeOf(repro), SizeOf(shrunk->repro),
             Counted(shrunk->tried, "candidate"),
             shrunk->finished ? "" : "; it was stopped, and may shrink further");
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace kcd::cli
