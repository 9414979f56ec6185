#include "server/rpc/metrics_endpoint.h"

#include <cmath>
#include <exception>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"
#include "prometheus/metric_family.h"
#include "server/rpc/net/address.h"

namespace attnd::rpc {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// One scrape. A metric is named, and then given its series.
class Page {
 public:
  Page& Name(MetricType type, std::string_view name, std::string help) {
    families_.push_back({absl::StrCat("attnd_", name), std::move(help), type});
    return *this;
  }

  void AddNumber(auto value, Labels labels) {
    prometheus::ClientMetric& series = NewSeries(std::move(labels));
    series.counter.value = series.gauge.value = static_cast<double>(value);
  }

  void Add(int64_t value, Labels labels = {}) { AddNumber(value, std::move(labels)); }

  template <auto& kBounds>
  void Add(const Histogram<kBounds>& histogram, Labels labels = {}) {
    auto& stated = NewSeries(std::move(labels)).histogram;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      stated.sample_count += histogram.counts[i];
      stated.bucket.push_back({stated.sample_count, i < kBounds.size() ? kBounds[i] : INFINITY});
    }
    stated.sample_sum = histogram.sum;
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  prometheus::ClientMetric& NewSeries(Labels labels) {
    return families_.back().metric.emplace_back(prometheus::ClientMetric{std::move(labels)});
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddRequests(const Metrics& metrics, Page& page) {
  using enum MetricType;
  page.Name(Counter, "requests_total", "Requests that have ended. Each step of a stream is one.");
  for (const MethodMetrics& method : metrics.methods) {
    for (int code = 0; code < kStatusCodes; ++code) {
      const std::string status = absl::StatusCodeToString(static_cast<absl::StatusCode>(code));
      page.Add(method.by_status[code], {{"method", method.name}, {"status", status}});
    }
  }
  page.Name(Histogram, "request_seconds", "From a request's arrival until its result was ready.");
  for (const MethodMetrics& method : metrics.methods) {
    page.Add(method.seconds, {{"method", method.name}});
  }
  page.Name(Histogram, "queue_seconds", "A request's wait for a slot.").Add(metrics.queue_seconds);
  page.Name(Histogram, "copy_seconds", "Packing and copying, in a request's batch.")
      .Add(metrics.copy_seconds);
  page.Name(Histogram, "compute_seconds", "The kernels of a request's batch.")
      .Add(metrics.compute_seconds);
  page.Name(Histogram, "batch_size", "Requests in a request's batch.").Add(metrics.batch_size);
  page.Name(Counter, "device_bytes_total", "Device memory that requests have occupied.")
      .Add(metrics.device_bytes);
  page.Name(Counter, "padding_bytes_total", "The part of it that was not their tensors.")
      .Add(metrics.padding_bytes);
  page.Name(Counter, "verification_failures_total", "Results that failed their verification.")
      .Add(metrics.verification_failures);
  page.Name(Counter, "stalled_calls_total", "Calls that were ended for not sending or reading.")
      .Add(metrics.stalled_calls);
}

void AddState(Guard& guard, Page& page) {
  engine::Engine& engine = guard.engine();
  const Load load = engine.load();
  const Limits& limits = engine.limits();
  const Guard::Census census = guard.census();
  const auto gauge = [&](std::string_view name, std::string help) -> Page& {
    return page.Name(MetricType::Gauge, name, std::move(help));
  };
  gauge("build_info", "The release.").Add(1, {{"version", ATTND_VERSION}});
  gauge("ready", "1 while health is SERVING.").Add(engine.ready());
  gauge("draining", "1 once it has been told to stop.").Add(engine.draining());
  gauge("open_calls", "RPCs under way, idle streams included.").Add(census.calls);
  gauge("active_connections", "Connections with an RPC under way.").Add(census.connections);
  gauge("queued_requests", "Requests waiting for pages or a slot.").Add(load.queued_requests);
  gauge("queued_requests_limit", "--max-queued-requests.").Add(limits.queued_requests);
  gauge("in_flight_bytes", "Held for requests and replies.").Add(load.in_flight_bytes);
  gauge("in_flight_limit_bytes", "--max-in-flight-bytes.").Add(limits.in_flight_bytes);

  const std::vector<store::PoolUsage> pools = guard.backend().caches.Usage();
  const auto by_device = [&](std::string_view name, std::string help, auto value) {
    gauge(name, std::move(help));
    for (size_t i = 0; i < pools.size(); ++i) {
      page.Add(value(i), {{"device", engine.devices()[i]->name()}});
    }
  };
  by_device("slots", "--slots.", [&](size_t i) { return engine.devices()[i]->slot_count(); });
  by_device("busy_slots", "Slots with a batch.", [&](size_t i) { return load.busy_slots[i]; });
  by_device("caches", "Open caches.", [&](size_t i) { return pools[i].caches; });
  by_device("cache_used_bytes", "Pages and states.", [&](size_t i) { return pools[i].used_bytes; });
  by_device("cache_limit_bytes", "--cache-memory.", [&](size_t i) { return pools[i].bytes; });
  gauge("cache_host_used_bytes", "Caches' records and kept replies.")
      .Add(guard.backend().caches.budget().used());
  gauge("cache_host_limit_bytes", "--cache-host-memory.").Add(limits.cache_host_bytes);
}

void AddTiers(Guard& guard, Page& page) {
  using enum MetricType;
  using store::PoolUsage;
  const std::vector<PoolUsage> pools = guard.backend().caches.Usage();
  const auto add = [&](auto value, const Labels& more = {}) {
    for (size_t i = 0; i < pools.size(); ++i) {
      Labels labels = {{"device", guard.engine().devices()[i]->name()}};
      labels.insert(labels.end(), more.begin(), more.end());
      page.AddNumber(value(pools[i]), std::move(labels));
    }
  };
  page.Name(Gauge, "spill_used_bytes", "Pages that lie only in a spill tier.");
  add([](const PoolUsage& pool) { return pool.spill_memory.used_bytes; }, {{"tier", "memory"}});
  add([](const PoolUsage& pool) { return pool.spill_disk.used_bytes; }, {{"tier", "disk"}});
  page.Name(Gauge, "spill_limit_bytes", "The device's share of --spill-memory or --spill-disk.");
  add([](const PoolUsage& pool) { return pool.spill_memory.bytes; }, {{"tier", "memory"}});
  add([](const PoolUsage& pool) { return pool.spill_disk.bytes; }, {{"tier", "disk"}});
  page.Name(Gauge, "cache_unsaved_bytes", "Pages in any tier that no saved context has.");
  add([](const PoolUsage& pool) { return pool.unsaved.used_bytes; });
  page.Name(Gauge, "cache_unsaved_limit_bytes", "What all tiers together can hold of those.");
  add([](const PoolUsage& pool) { return pool.unsaved.bytes; });
  page.Name(Counter, "page_lookups_total",
            "Calls that found their pages on the device, or waited.");
  add([](const PoolUsage& pool) { return pool.paging.hits; }, {{"result", "hit"}});
  add([](const PoolUsage& pool) { return pool.paging.misses; }, {{"result", "miss"}});
  page.Name(Counter, "page_wait_seconds_total", "The time that calls have waited for pages.");
  add([](const PoolUsage& pool) { return pool.paging.wait_seconds; });
  page.Name(Counter, "page_moved_bytes_total",
            "Pages copied to the device, or out to a spill tier.");
  add([](const PoolUsage& pool) { return pool.paging.loaded_bytes; }, {{"direction", "in"}});
  add([](const PoolUsage& pool) { return pool.paging.spilled_bytes; }, {{"direction", "out"}});
}

void AddSharedMemory(const RegionTable& regions, Page& page) {
  page.Name(MetricType::Gauge, "shared_memory_used_bytes", "Open regions.")
      .Add(regions.taken_bytes());
  page.Name(MetricType::Gauge, "shared_memory_limit_bytes", "--shared-memory, or 0 if it is off.")
      .Add(regions.budget());
}

void AddContexts(contexts::Contexts& saved, Page& page) {
  using enum MetricType;
  const contexts::Usage usage = saved.usage();
  const contexts::Counters& counted = saved.counters();
  page.Name(Gauge, "contexts", "Saved contexts in --data, of all owners.").Add(usage.contexts);
  page.Name(Gauge, "saved_bytes", "What they take of it.").Add(usage.bytes);
  page.Name(Gauge, "damaged_contexts", "Those that are known to be damaged.").Add(usage.damaged);
  page.Name(Counter, "context_opens_total", "Calls that looked for a saved context.");
  page.Add(counted.name_hits, {{"by", "name"}, {"result", "hit"}});
  page.Add(counted.name_misses, {{"by", "name"}, {"result", "miss"}});
  page.Add(counted.prefix_hits, {{"by", "prefix"}, {"result", "hit"}});
  page.Add(counted.prefix_misses, {{"by", "prefix"}, {"result", "miss"}});
  page.Name(Counter, "prefix_tokens_total", "Tokens that OpenPrefix was asked for.");
  page.Add(counted.hit_tokens, {{"result", "hit"}});
  page.Add(counted.missed_tokens, {{"result", "miss"}});
  page.Name(Counter, "context_written_bytes_total", "What saves have written.")
      .Add(counted.written_bytes);
  page.Name(Counter, "context_read_bytes_total", "Pages that have been read from --data.")
      .Add(saved.read_bytes());
  const contexts::RequestCounts* requests = saved.request_counts();
  page.Name(Counter, "s3_requests_total", "Attempts to reach the bucket in --data.");
  page.Add(requests == nullptr ? 0 : requests->answered.load(), {{"result", "answered"}});
  page.Add(requests == nullptr ? 0 : requests->failed.load(), {{"result", "failed"}});
}

class Collector final : public prometheus::Collectable {
 public:
  Collector(Guard& guard, const RegionTable& regions, contexts::Contexts& saved)
      : guard_(&guard), regions_(&regions), saved_(&saved) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Page page;
    AddRequests(guard_->metrics(), page);
    AddState(*guard_, page);
    AddTiers(*guard_, page);
    AddSharedMemory(*regions_, page);
    AddContexts(*saved_, page);
    return page.Take();
  }

 private:
  Guard* guard_;
  const RegionTable* regions_;
  contexts::Contexts* saved_;
};

class Exposed final : public MetricsEndpoint {
 public:
  Exposed(std::string host, const std::string& address, std::shared_ptr<Collector> collector)
      : host_(std::move(host)),
        collector_(std::move(collector)),
        // The timeout keeps a silent peer from holding one of the threads for long.
        exposer_(std::vector<std::string>{"listening_ports", address, "num_threads", "4",
                                          "request_timeout_ms", "3000"}) {
    exposer_.RegisterCollectable(collector_);
  }

  std::string address() const override {
    return absl::StrCat(host_, ":", exposer_.GetListeningPorts().front());
  }

 private:
  std::string host_;
  std::shared_ptr<Collector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(const std::string& address,
                                                                        Guard& guard,
                                                                        const RegionTable& regions,
                                                                        contexts::Contexts& saved) {
  ABSL_ASSIGN_OR_RETURN(std::string host, HostOf(address, "--metrics-listen"));
  try {
    return std::make_unique<Exposed>(std::move(host), address,
                                     std::make_shared<Collector>(guard, regions, saved));
  } catch (const std::exception&) {
    return CannotListen(address, "--metrics-listen");
  }
}

}  // namespace attnd::rpc
