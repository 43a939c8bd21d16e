#include "daemon/monitor/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace kcd {
namespace {

using prometheus::MetricType;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// What the daemon counts anyway, read at each scrape.
class StatusCollector final : public prometheus::Collectable {
 public:
  explicit StatusCollector(Metrics::StatusSource status) : status_(std::move(status)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::optional<v1::GetStatusResponse> fetched = status_();
    if (!fetched) return {};
    const v1::GetStatusResponse& status = *fetched;
    std::vector<prometheus::MetricFamily> families;
    const auto family = [&](const char* name, MetricType type, const char* help) {
      families.push_back({name, help, type});
    };
    const auto sample = [&](auto value, std::vector<prometheus::ClientMetric::Label> labels = {}) {
      prometheus::ClientMetric& metric = families.back().metric.emplace_back();
      metric.label = std::move(labels);
      metric.counter.value = metric.gauge.value = static_cast<double>(value);
    };
    const auto each_tier = [&](auto read) {
      sample(std::invoke(read, status.memory_cache()), {{"tier", "memory"}});
      sample(std::invoke(read, status.disk_cache()), {{"tier", "disk"}});
    };

    family("kcd_info", MetricType::Gauge, "What this daemon is. Always 1.");
    sample(1, {{"version", status.kcd_version()},
               {"nvrtc", status.compiler().version()},
               {"sandbox", status.sandbox()}});
    family("kcd_uptime_seconds", MetricType::Gauge, "Time since the start.");
    sample(status.uptime_seconds());
    family("kcd_queued_jobs", MetricType::Gauge, "Modules that wait for a worker.");
    sample(status.queued());
    family("kcd_workers", MetricType::Gauge, "Workers, by state.");
    for (const std::string state : {"starting", "idle", "busy"}) {
      sample(std::ranges::count(status.workers(), state, &v1::WorkerStatus::state),
             {{"state", state}});
    }
    family("kcd_workers_lost_total", MetricType::Counter, "Workers that died or were killed.");
    sample(status.workers_lost());
    family("kcd_cache_entries", MetricType::Gauge, "Entries in a cache.");
    each_tier(&v1::CacheStatus::entries);
    family("kcd_cache_bytes", MetricType::Gauge, "Bytes in a cache.");
    each_tier(&v1::CacheStatus::bytes);
    family("kcd_cache_capacity_bytes", MetricType::Gauge, "The most that a cache keeps.");
    each_tier(&v1::CacheStatus::capacity_bytes);
    family("kcd_cache_failing", MetricType::Gauge, "1 while a cache cannot store.");
    each_tier([](const v1::CacheStatus& cache) { return !cache.problem().empty(); });
    if (status.has_remote_cache()) {
      const v1::RemoteCacheStatus& remote = status.remote_cache();
      sample(!remote.problem().empty(), {{"tier", "remote"}});
      family("kcd_remote_available", MetricType::Gauge, "0 while the circuit breaker is open.");
      sample(remote.available());
      family("kcd_remote_reads_total", MetricType::Counter, "Remote look-ups, by result.");
      sample(remote.hits(), {{"result", "hit"}});
      sample(remote.misses(), {{"result", "miss"}});
      sample(remote.rejected(), {{"result", "rejected"}});
      family("kcd_remote_writes_total", MetricType::Counter, "Remote writes, by result.");
      sample(remote.writes(), {{"result", "written"}});
      sample(remote.dropped_writes(), {{"result", "dropped"}});
      family("kcd_remote_pending_writes", MetricType::Gauge, "Entries yet to be written.");
      sample(remote.pending_writes());
      family("kcd_remote_waits_total", MetricType::Counter, "Waits for another host's compile.");
      sample(remote.waits());
      family("kcd_remote_errors_total", MetricType::Counter, "Exchanges that failed or were late.");
      sample(remote.errors());
    }
    family("kcd_prefetch_remaining", MetricType::Gauge, "Requests that are yet to be prefetched.");
    sample(status.prefetch().total() - status.prefetch().done());
    return families;
  }

 private:
  const Metrics::StatusSource status_;
};

}  // namespace

struct Metrics::Impl {
  prometheus::Family<prometheus::Counter>& NewCounters(const char* name, const char* help) const {
    return prometheus::BuildCounter().Name(name).Help(help).Register(*registry);
  }
  prometheus::Histogram& NewHistogram(const char* name, const char* help) const {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(*registry).Add(
        {}, std::vector<double>{0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120});
  }

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& calls =
      NewCounters("kcd_calls_total", "CompileKernel calls that have ended, by result.");
  prometheus::Family<prometheus::Counter>& compiles =
      NewCounters("kcd_compiles_total", "Compiler runs that have ended, by result.");
  prometheus::Histogram& queued = NewHistogram("kcd_queue_seconds", "A job's wait for a worker.");
  prometheus::Histogram& ran = NewHistogram("kcd_compile_seconds", "A compiler run's time.");
  std::shared_ptr<StatusCollector> collector;
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics() : impl_(std::make_unique<Impl>()) {
  // A series that is born at 1 shows no increase.
  for (const char* result :
       {"compiled", "joined", "remote", "disk", "memory", "failed", "refused", "cancelled"}) {
    impl_->calls.Add({{"result", result}});
  }
  for (const char* result : {"compiled", "rejected", "timed_out", "crashed", "out_of_memory"}) {
    impl_->compiles.Add({{"result", result}});
  }
}

Metrics::~Metrics() = default;

void Metrics::CountCall(const std::string& result) {
  impl_->calls.Add({{"result", result}}).Increment();
}

void Metrics::CountCompile(const std::string& result, Clock::duration queued, Clock::duration ran) {
  impl_->compiles.Add({{"result", result}}).Increment();
  impl_->queued.Observe(Seconds(queued));
  impl_->ran.Observe(Seconds(ran));
}

absl::StatusOr<int> Metrics::Expose(const ListenAddress& address, Metrics::StatusSource status) {
  const std::string place = address.host.find(':') == std::string::npos
                                ? fmt::format("{}:{}", address.host, address.port)
                                : fmt::format("[{}]:{}", address.host, address.port);
  try {
    impl_->exposer = std::make_unique<prometheus::Exposer>(place);
  } catch (const std::exception&) {
    return FailedPrecondition(
        "--metrics {}: cannot listen there; check that the address is this host's and that the "
        "port is not in use",
        place);
  }
  impl_->collector = std::make_shared<StatusCollector>(std::move(status));
  impl_->exposer->RegisterCollectable(impl_->registry);
  impl_->exposer->RegisterCollectable(impl_->collector);
  return impl_->exposer->GetListeningPorts().at(0);
}

void Metrics::Hide() { impl_->exposer.reset(); }

}  // namespace kcd
