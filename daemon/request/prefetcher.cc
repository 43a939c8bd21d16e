#include "daemon/request/prefetcher.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "daemon/runtime/log.h"
#include "daemon/runtime/machine.h"
#include "proto/support/request_file.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;

absl::Status StatusOf(const absl::StatusOr<Blob>& result) {
  if (!result.ok()) return result.status();
  v1::CompileKernelResponse response;
  if (response.ParseFromString(**result) && response.has_artifact()) return absl::OkStatus();
  return absl::UnknownError(response.failure().message());
}

}  // namespace

Prefetcher::Prefetcher(const Settings& settings, Builder& builder, PopularRequests& popular)
    : settings_(settings),
      builder_(builder),
      popular_(popular),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

v1::PrefetchStatus Prefetcher::Status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void Prefetcher::Run(const std::stop_token& stop) {
  const std::vector<std::string> stale = popular_.Stale();
  const std::vector<fs::path> files = ListFiles(stop);
  Expect(files.size() + stale.size());

  for (const fs::path& file : files) {
    if (!stop.stop_requested()) PrefetchFile(file, stop);
  }
  // Nobody asked for these, so they leave half of the workers free.
  for (const std::string& request : stale) {
    // Any user may have sent it, which matters only for source.
    v1::CompileKernelRequest parsed;
    const bool harmless = parsed.ParseFromString(request) && !IsUsersSource(parsed);
    Submit("a remembered request", request, /*from_owner=*/harmless, (settings_.workers + 1) / 2,
           stop);
  }

  std::unique_lock lock(mutex_);
  call_ended_.wait(lock, [this] { return under_way_ == 0; });
  if (!stop.stop_requested()) {
    popular_.MarkRebuilt();
    if (status_.total() > 0) {
      LogInfo("prefetched {} of {} requests", status_.done() - status_.failed(), status_.total());
    }
  }
  status_.set_finished(true);
}

std::vector<fs::path> Prefetcher::ListFiles(const std::stop_token& stop) {
  std::vector<fs::path> files;
  for (const fs::path& path : settings_.prefetch) {
    std::error_code error;
    if (!fs::is_directory(path, error)) {
      files.push_back(path);
      continue;
    }
    std::vector<fs::path> found;
    for (fs::recursive_directory_iterator it(path, fs::directory_options::skip_permission_denied,
                                             error);
         !error && it != fs::end(it) && !stop.stop_requested(); it.increment(error)) {
      // Such as an editor's lock file, or .git.
      if (it->path().filename().native().starts_with('.')) {
        it.disable_recursion_pending();
      } else if (std::error_code gone; HasRequestExtension(*it) && it->is_regular_file(gone)) {
        found.push_back(*it);
      } else if (it->is_directory(gone) && access(it->path().c_str(), R_OK | X_OK) != 0) {
        const int reason = errno;
        Expect(1);
        Record(ErrnoStatus(reason, it->path().native()));
      }
    }
    if (error || access(path.c_str(), R_OK) != 0) {
      Expect(1);
      Record(ErrnoStatus(error ? error.value() : errno, path.native()));
    }
    std::ranges::sort(found);
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

void Prefetcher::PrefetchFile(const fs::path& file, const std::stop_token& stop) {
  absl::StatusOr<v1::CompileKernelRequest> request = ReadRequestFile(file);
  if (!request.ok()) {
    Record(request.status());
    return;
  }
  request->clear_call();
  // Twice the workers, so that none waits for the next request to be planned.
  const size_t window = std::min(2 * settings_.workers, settings_.max_queue);
  if (!request->target().empty()) {
    Submit(file, request->SerializeAsString(), /*from_owner=*/true, window, stop);
    return;
  }

  if (!targets_) targets_ = settings_.targets.empty() ? InstalledGpuTargets() : settings_.targets;
  if (targets_->empty()) {
    Record(InvalidArgument("{}: it names no target and the daemon sees no GPU; pass --target",
                           file.string()));
    return;
  }
  Expect(targets_->size() - 1);
  for (const Target& target : *targets_) {
    request->set_target(target.Name());
    Submit(fmt::format("{} for {}", file.string(), target.Name()), request->SerializeAsString(),
           /*from_owner=*/true, window, stop);
  }
}

void Prefetcher::Submit(std::string name, const std::string& request, bool from_owner,
                        size_t window, const std::stop_token& stop) {
  {
    std::unique_lock lock(mutex_);
    call_ended_.wait(lock, stop, [&] { return under_way_ < window; });
    if (stop.stop_requested()) return;
    ++under_way_;
  }
  builder_.Start({request.size(), [request] { return request; }, from_owner}, "prefetch",
                 /*ahead_of_need=*/true,
                 [this, stop, name = std::move(name)](const absl::StatusOr<Blob>& response) {
                   if (!stop.stop_requested()) Record(At(name, StatusOf(response)));
                   const std::lock_guard lock(mutex_);
                   --under_way_;
                   call_ended_.notify_one();
                 });
}

void Prefetcher::Expect(size_t more) {
  const std::lock_guard lock(mutex_);
  status_.set_total(status_.total() + more);
}

void Prefetcher::Record(const absl::Status& status) {
  if (!status.ok()) LogWarning("cannot prefetch {}", Message(status));
  const std::lock_guard lock(mutex_);
  status_.set_done(status_.done() + 1);
  status_.set_failed(status_.failed() + (status.ok() ? 0 : 1));
}

}  // namespace kcd
