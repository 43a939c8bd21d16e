#include "daemon/daemon.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/locations.h"
#include "base/process_limits.h"
#include "base/text.h"
#include "base/units.h"
#include "base/version.h"
#include "cache/memory_store.h"
#include "daemon/listen/listener.h"
#include "daemon/monitor/finding.h"
#include "daemon/on_demand.h"
#include "daemon/request/prefetcher.h"
#include "daemon/rpc/server.h"
#include "daemon/runtime/log.h"
#include "daemon/systemd.h"
#include "proto/support/values.h"

namespace kcd {
namespace {

namespace fs = std::filesystem;
using std::chrono_literals::operator""ms;

constexpr std::chrono::minutes kSavePeriod{1};
constexpr std::chrono::seconds kScrapeLimit{10};
constexpr int kThreads = 4;
constexpr int kThreadsForLarge = 2;
// Those, and the threads of the services, the caches, the metrics and the drain.
constexpr int kOwnThreads = kThreads + kThreadsForLarge + DiskThreads::kThreads + 18;

void DescribeStore(const Store& store, v1::CacheStatus& status) {
  const StoreStats stats = store.Stats();
  status.set_entries(stats.entries);
  status.set_bytes(stats.bytes);
  status.set_capacity_bytes(stats.capacity_bytes);
  status.set_hits(stats.hits);
  status.set_problem(Printable(stats.problem));
}

// Puts the parts together, and takes them through start, service and drain.
class Daemon {
 public:
  Daemon(const Settings& settings, UniqueFd signals)
      : settings_(settings),
        signals_(loop_, std::move(signals)),
        memory_(settings.memory_cache_size),
        disk_(settings.cache_dir, settings.cache_size),
        headers_(settings.cuda_headers, disk_.state) {}

  absl::Status Run(std::vector<UniqueFd> activated) {
    KCD_RETURN_IF_ERROR(Listen(std::move(activated)));
    WatchSignals();
    dispatcher_.emplace(
        loop_, settings_, Dispatcher::Caches{modules_, remote_, threads_}, timeline_, metrics_,
        WorkerPool::Events{.on_hello = [this](const worker::Hello& hello) { return Admit(hello); },
                           .on_broken = [this](const absl::Status& why) { Fail(why); }});
    // Connections queue meanwhile, since no key can be made before the compiler is known.
    loop_.RunUntil([this] { return toolchain_ || stopping_; });
    if (stopping_) return result_;

    KCD_RETURN_IF_ERROR(Serve());
    loop_.RunUntil([this] { return stopping_; });
    Drain();
    return result_;
  }

 private:
  absl::Status Listen(std::vector<UniqueFd> activated) {
    listeners_.emplace(
        loop_, Listeners::Rules{.beyond_loopback = settings_.tls || settings_.allow_insecure_tcp,
                                .shared = settings_.shared});
    std::vector<std::string> addresses = settings_.listen;
    if (addresses.empty() && activated.empty()) {
      KCD_ASSIGN_OR_RETURN(const fs::path own, UserSocketPath("/proc/self/exe", settings_.nvrtc));
      addresses.push_back("unix:" + own.string());
    }
    for (UniqueFd& socket : activated) KCD_RETURN_IF_ERROR(listeners_->Adopt(std::move(socket)));
    for (const std::string& address : addresses) KCD_RETURN_IF_ERROR(listeners_->Listen(address));
    return absl::OkStatus();
  }

  absl::Status Serve() {
    const v1::Compiler& compiler = toolchain_->compiler();
    popular_.emplace(disk_.state,
                     compiler.fingerprint() + " " + worker::FileStamp("/proc/self/exe"));
    builder_.emplace(Builder::Parts{loop_,
                                    planning_,
                                    ResponseMemo(memory_),
                                    {settings_, *toolchain_, host_toolchain_, headers_},
                                    modules_,
                                    catalog_,
                                    queued_bytes_,
                                    *dispatcher_,
                                    *popular_,
                                    timeline_,
                                    metrics_});
    const auto describe = [this](v1::GetStatusResponse& status, Task done) {
      loop_.Post([this, &status, done = std::move(done)] {
        Describe(status);
        done();
      });
    };
    KCD_RETURN_IF_ERROR(ExposeMetrics());
    KCD_ASSIGN_OR_RETURN(
        server_, Server::Start(*builder_, {describe, [this] { return StopForClient(); }, timeline_,
                                           upkeep_, catalog_, settings_.tls, records_}));
    prefetcher_.emplace(settings_, *builder_, *popular_);
    listeners_->StartAccepting([this](UniqueFd fd) { server_->AddConnection(std::move(fd)); });

    const std::string summary =
        fmt::format("kcd {} with NVRTC {} and {} worker{} listens on {}", kVersion,
                    compiler.version(), settings_.workers, settings_.workers == 1 ? "" : "s",
                    absl::StrJoin(listeners_->Addresses(), ", "));
    LogInfo("{}", summary);
    if (!toolchain_->hides_files() && (settings_.shared || settings_.tls)) {
      LogWarning("this kernel offers no Landlock, so other users' CUDA source {}",
                 settings_.allow_unconfined_source ? "can read this daemon's files" : "is refused");
    }
    systemd::Notify("READY=1\nSTATUS=" + Printable(summary));
    last_busy_ = Clock::now();
    Tick();
    SaveRegularly();
    return absl::OkStatus();
  }

  absl::Status ExposeMetrics() {
    if (settings_.metrics.empty()) return absl::OkStatus();
    KCD_ASSIGN_OR_RETURN(const ListenAddress address, ParseListenAddress(settings_.metrics));
    KCD_ASSIGN_OR_RETURN(const int port,
                         metrics_.Expose(address, [this] { return FetchStatus(); }));
    LogInfo("metrics are on port {} of {}", port, address.host);
    return absl::OkStatus();
  }

  // From another thread. It gives up on a loop that has stopped.
  std::optional<v1::GetStatusResponse> FetchStatus() {
    const auto promise = std::make_shared<std::promise<v1::GetStatusResponse>>();
    std::future<v1::GetStatusResponse> answer = promise->get_future();
    loop_.Post([this, promise] {
      v1::GetStatusResponse status;
      Describe(status);
      promise->set_value(std::move(status));
    });
    if (answer.wait_for(kScrapeLimit) == std::future_status::ready) return answer.get();
    return std::nullopt;
  }

  void Drain() {
    systemd::Notify("STOPPING=1");
    // Whoever sees the socket close may remove the cache, and only calls in flight write after
    // that.
    popular_->Save();
    // The next daemon can start while this one finishes.
    listeners_.reset();
    std::atomic<bool> hidden = false;
    const std::jthread hider([&] {
      metrics_.Hide();
      hidden = true;
    });
    server_->BeginDrain();
    prefetcher_->Stop();
    dispatcher_->RefuseBackground();

    Timer patience(loop_);
    patience.StartLimit(settings_.compile_timeout, [this] { hurry_ = true; });
    Await([this] { return hurry_ || server_->calls_in_flight() == 0; });
    dispatcher_->RefuseAll();

    // Calls need the loop in order to end, so the wait for them is on another thread.
    bool closed = false;
    const std::jthread closer([&] {
      server_->Shutdown();
      loop_.Post([&] { closed = true; });
    });
    Await([&] { return closed && hidden && prefetcher_->Status().finished(); });
    threads_.Join();
    threads_for_large_.Join();
    popular_->Save();
  }

  // For a condition that other threads bring about.
  void Await(const std::function<bool()>& condition) {
    Timer poll(loop_);
    while (!condition()) {
      poll.Start(5ms, [] {});
      loop_.RunUntil([&] { return !poll.pending(); });
    }
  }

  void Stop(std::string_view reason) {
    if (!std::exchange(stopping_, true)) LogInfo("stopping: {}", reason);
  }

  void Fail(const absl::Status& why) {
    if (!std::exchange(stopping_, true)) result_ = why;
    hurry_ = true;
  }

  absl::Status StopForClient() {
    if (settings_.shared) {
      return absl::PermissionDeniedError(
          "this daemon is shared; whoever runs it can stop it with systemctl or SIGTERM");
    }
    loop_.Post([this] { Stop("a client asked"); });
    return absl::OkStatus();
  }

  void WatchSignals() {
    signals_.WhenReadable([this] {
      if (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0) {
        hurry_ |= std::exchange(signalled_, true);
        Stop(fmt::format("got SIG{}", sigabbrev_np(static_cast<int>(info.ssi_signo))));
      }
      WatchSignals();
    });
  }

  // The first worker tells which compiler the daemon serves. Under its keys, no other may work.
  bool Admit(const worker::Hello& hello) {
    if (toolchain_) return CheckToolchain() && toolchain_->IsLoadedBy(hello);
    absl::StatusOr<Toolchain> toolchain = Toolchain::Identify(hello, disk_.state);
    if (!toolchain.ok()) {
      Fail(toolchain.status());
      return false;
    }
    toolchain_ = *std::move(toolchain);
    return true;
  }

  bool CheckToolchain() {
    if (toolchain_->IsStillInstalled()) return true;
    Fail(absl::AbortedError(fmt::format(
        "NVRTC at {}, or the nvJitLink beside it, was replaced or removed; start kcd again",
        settings_.nvrtc.string())));
    return false;
  }

  // On the loop, so that the watchdog notices if the scheduler hangs.
  void Tick() {
    const Clock::time_point now = Clock::now();
    if (watchdog_) systemd::Notify("WATCHDOG=1");
    if (!stopping_ && CheckToolchain()) server_->KeepAwake();
    if (!stopping_) RepairSockets();

    const uint64_t calls = server_->calls();
    if (std::exchange(calls_seen_, calls) != calls || server_->calls_in_flight() > 0 ||
        !prefetcher_->Status().finished()) {
      last_busy_ = now;
    } else if (settings_.idle_exit > 0ms && now - last_busy_ >= settings_.idle_exit) {
      Stop(fmt::format("idle for {}", FormatDuration(settings_.idle_exit)));
    }
    std::chrono::nanoseconds period = 500ms;
    if (watchdog_) period = std::min<std::chrono::nanoseconds>(period, *watchdog_ / 3);
    tick_.Start(period, [this] { Tick(); });
  }

  void RepairSockets() {
    for (const fs::path& socket : listeners_->Repair()) {
      if (settings_.on_demand) MoveLogTo(socket);
      LogInfo("its socket had gone, and it now listens at {}", socket.native());
    }
    if (listeners_->AreReplaced()) Stop("another daemon has taken its place");
  }

  void SaveRegularly() {
    save_.Start(kSavePeriod, [this] {
      threads_.Post([this] { popular_->Save(); });
      SaveRegularly();
    });
  }

  void Describe(v1::GetStatusResponse& status) const {
    status.set_kcd_version(std::string(kVersion));
    status.set_plan_version(kPlanVersion);
    status.set_pid(getpid());
    status.set_uptime_seconds(std::chrono::duration<double>(Clock::now() - started_).count());
    *status.mutable_compiler() = toolchain_->compiler();
    if (!toolchain_->assembler().name().empty())
      *status.mutable_assembler() = toolchain_->assembler();
    for (const std::string& target : toolchain_->targets()) status.add_targets(target);
    status.set_requests(server_->calls());
    dispatcher_->Describe(status);
    DescribeStore(memory_, *status.mutable_memory_cache());
    DescribeStore(disk_.modules, *status.mutable_disk_cache());
    status.mutable_disk_cache()->set_folder(Printable(disk_.modules.folder().native()));
    remote_.Describe(status);
    for (const fs::path& folder : settings_.cuda_headers)
      status.add_header_folders(Printable(folder.native()));
    *status.mutable_prefetch() = prefetcher_->Status();
    status.set_sandbox(toolchain_->Sandbox());
    for (const auto& [name, value] : settings_.shown) {
      v1::Setting& setting = *status.add_settings();
      setting.set_name(name);
      setting.set_value(Printable(value));
    }
    if (const auto host = host_toolchain_.Known()) *status.mutable_host_compiler() = *host;
    DescribeSurroundings(status);
  }

  void DescribeSurroundings(v1::GetStatusResponse& status) const {
    for (const ProcessLimit& limit : kJobLimits) {
      if (!limit.IsLow()) continue;
      AddFinding(status, "limits",
                 fmt::format("{} for the daemon and its compiles; to lift that, stop it and start "
                             "it from a shell with no such limit",
                             limit.Describe()));
    }
    if (!listeners_) return;
    for (const absl::Status& loss : listeners_->Losses()) {
      AddFinding(status, "socket", Message(loss), /*failing=*/true);
    }
  }

  const Settings& settings_;
  const Clock::time_point started_ = Clock::now();
  const std::optional<std::chrono::microseconds> watchdog_ = systemd::WatchdogLimit();

  // Each part uses only those above it.
  EventLoop loop_;
  WatchedFd signals_;
  Timer tick_{loop_};
  Timer save_{loop_};
  ThreadPool threads_{kThreads};
  ThreadPool threads_for_large_{kThreadsForLarge};
  PlanningThreads planning_{threads_, threads_for_large_};
  QueuedBytes queued_bytes_{settings_.max_queue};
  MemoryStore memory_;
  CacheFolder disk_;
  ModuleCache modules_{memory_, disk_.modules, settings_.ready_dir, settings_.remote.Trust()};
  Catalog catalog_{disk_};
  RemoteCache remote_{loop_, settings_};
  const tuning::RecordStore records_{disk_.tuning, remote_.store(), settings_.remote.Trust()};
  ToolkitHeaders headers_;
  CacheUpkeep upkeep_{memory_, disk_};
  Timeline timeline_;
  Metrics metrics_;
  std::optional<Toolchain> toolchain_;
  HostToolchain host_toolchain_{settings_.cxx, disk_.state};
  std::optional<PopularRequests> popular_;
  std::optional<Dispatcher> dispatcher_;
  std::optional<Builder> builder_;
  std::optional<Prefetcher> prefetcher_;
  std::unique_ptr<Server> server_;
  std::optional<Listeners> listeners_;

  uint64_t calls_seen_ = 0;
  Clock::time_point last_busy_;
  bool signalled_ = false;
  bool stopping_ = false;
  // Stop without waiting for compiles.
  bool hurry_ = false;
  absl::Status result_;
};

}  // namespace

absl::Status RunDaemon(const Settings& settings, UniqueFd signals) {
  KCD_RETURN_IF_ERROR(CheckRoomForThreads(kOwnThreads + GrpcThreads()));
  KCD_ASSIGN_OR_RETURN(std::vector<UniqueFd> activated, systemd::TakeSockets());
  return Daemon(settings, std::move(signals)).Run(std::move(activated));
}

}  // namespace kcd
