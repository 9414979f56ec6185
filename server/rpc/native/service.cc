#include "server/rpc/native/service.h"

#include <string_view>
#include <vector>

#include "server/rpc/messages/operations.h"
#include "server/rpc/native/chunked_call.h"
#include "server/rpc/native/step_stream.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {
namespace {

template <typename Request, typename Reply>
void AddOperation(GuardedService& service, std::string_view method) {
  service.AddUnary<Request, Reply>(
      method,
      [](UnaryCall& call, const Request& request, Reply& reply) {
        call.Run(Decode(request, call.backend(), call.caller().token),
                 [&reply](const engine::Operation& operation, const Outcome& outcome) {
                   Encode(operation, outcome, ReplyData::kInline, reply);
                 });
      },
      Wait::kRequest);
}

void AddCacheLife(GuardedService& service, store::CacheStore& store,
                  const std::string& advertised) {
  const auto answer = [advertised](UnaryCall& call, const absl::StatusOr<store::CacheInfo>& info,
                                   v1::CacheInfo& reply) {
    if (info.ok()) EncodeInfo(*info, reply);
    reply.set_address(advertised);
    reply.set_draining(call.engine().draining());
    call.Answer(info.status());
  };
  service.AddUnary<v1::OpenCacheRequest, v1::CacheInfo>(
      "OpenCache", [&store, answer](UnaryCall& call, const auto& request, auto& reply) {
        if (!call.engine().ready()) return call.Answer(Stopping());
        answer(call,
               store.Open(request.keep_layers(), request.keep_tokens(), call.caller(),
                          request.key_bits(), request.value_bits()),
               reply);
      });
  service.AddUnary<v1::CacheRequest, v1::CacheInfo>(
      "ForkCache", [&store, answer](UnaryCall& call, const auto& request, auto& reply) {
        answer(call, store.Fork(request.id(), call.caller()), reply);
      });
  service.AddUnary<v1::CacheRequest, v1::CacheInfo>(
      "DescribeCache", [&store, answer](UnaryCall& call, const auto& request, auto& reply) {
        answer(call, store.Describe(request.id(), call.caller()), reply);
      });
  service.AddUnary<v1::CacheRequest, v1::CloseCacheReply>(
      "CloseCache", [&store](UnaryCall& call, const auto& request, auto& /*reply*/) {
        call.Answer(store.Close(request.id(), call.caller()));
      });
}

void Info(UnaryCall& call, const contexts::Quota& quota, v1::InfoReply& reply) {
  engine::Engine& engine = call.engine();
  reply.set_version(ATTND_VERSION);
  const std::vector<store::PoolUsage> pools = call.backend().caches.Usage();
  for (const auto& device : engine.devices()) {
    const store::PoolUsage& pool = pools[reply.devices_size()];
    v1::DeviceInfo& info = *reply.add_devices();
    info.set_name(device->name());
    info.set_description(device->description());
    info.set_memory_bytes(device->memory().size());
    info.set_slots(device->slot_count());
    info.set_cache_bytes(pool.bytes);
    info.set_cache_bytes_used(pool.used_bytes);
    info.set_caches(pool.caches);
    v1::Tiers& tiers = *reply.mutable_tiers();
    tiers.set_spill_memory_bytes(tiers.spill_memory_bytes() + pool.spill_memory.bytes);
    tiers.set_spill_memory_bytes_used(tiers.spill_memory_bytes_used() +
                                      pool.spill_memory.used_bytes);
    tiers.set_spill_disk_bytes(tiers.spill_disk_bytes() + pool.spill_disk.bytes);
    tiers.set_spill_disk_bytes_used(tiers.spill_disk_bytes_used() + pool.spill_disk.used_bytes);
  }
  const Limits& limits = engine.limits();
  v1::Limits& stated = *reply.mutable_limits();
  stated.set_message_bytes(kMessageBytes);
  stated.set_request_bytes(limits.request_bytes);
  stated.set_reply_bytes(limits.reply_bytes);
  stated.set_sequences(limits.sequences);
  stated.set_compute_seconds(limits.compute_seconds);
  stated.set_queued_requests(limits.queued_requests);
  stated.set_in_flight_bytes(limits.in_flight_bytes);
  stated.set_cache_idle_seconds(limits.cache_idle_seconds);
  stated.set_kept_reply_bytes(limits.kept_reply_bytes);
  stated.set_cache_host_bytes(limits.cache_host_bytes);
  stated.set_queue_seconds(limits.queue_seconds);
  stated.set_caches_per_caller(limits.caches_per_caller);
  stated.set_cache_bytes_per_caller(call.backend().caches.cached_bytes_per_caller());
  stated.set_contexts_per_caller(quota.contexts);
  stated.set_saved_bytes_per_caller(quota.bytes);
  call.Answer(absl::OkStatus());
}

}  // namespace

std::unique_ptr<GuardedService> MakeAttndService(Guard& guard, const std::string& advertised,
                                                 ContextCalls& contexts,
                                                 const contexts::Quota& quota) {
  auto service = std::make_unique<GuardedService>(guard, "attnd.v1.Attnd");
  AddOperation<v1::AttentionRequest, v1::AttentionReply>(*service, "Attention");
  AddOperation<v1::SoftmaxRequest, v1::SoftmaxReply>(*service, "Softmax");
  AddOperation<v1::GatedDeltaRequest, v1::GatedDeltaReply>(*service, "GatedDelta");
  AddOperation<v1::WriteCacheRequest, v1::WriteCacheReply>(*service, "WriteCache");
  AddOperation<v1::ReadCacheRequest, v1::ReadCacheReply>(*service, "ReadCache");
  AddOperation<v1::TruncateCacheRequest, v1::TruncateCacheReply>(*service, "TruncateCache");
  AddOperation<v1::SelectCacheRequest, v1::SelectCacheReply>(*service, "SelectCache");
  AddChunkedCalls(*service);
  service->AddStream("Steps", NewStepStream);
  AddCacheLife(*service, guard.backend().caches, advertised);
  contexts.AddTo(*service);
  service->AddUnary<v1::InfoRequest, v1::InfoReply>(
      "Info",
      [quota](UnaryCall& call, const auto& /*request*/, auto& reply) { Info(call, quota, reply); });
  return service;
}

}  // namespace attnd::rpc
