// The record is the one page of a manifest's last blob, which no layer names. It has a version; the
// last changes, each with its hashes, shapes and kept reply; and the caches, each with its id, last
// use, change number, options, layers, and the layer as its last change found it. Later releases
// must read it, so that an upgrade can be a rolling restart.
#include "server/contexts/family_record.h"

#include <deque>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "server/contexts/fields.h"

namespace attnd::contexts {
namespace {

constexpr int32_t kFamilyVersion = 1;
constexpr int32_t kAbsent = -1;

// How the last change found its layer. Only a layer with all its pages can be in a manifest.
enum class OriginKind : int32_t { kNone, kLayer, kStillHeld, kNoState };

// The names of a Change's parts are views.
struct StoredChange {
  store::Change change;
  std::deque<std::string> names;
};

void PutParts(PayloadParts parts, Encoder& out) {
  out.PutCount(parts.size());
  for (const PayloadPart& part : parts) {
    out.PutText(part.name);
    out.Put(part.bytes, part.spec ? static_cast<int32_t>(part.spec->dtype) : kAbsent);
    if (!part.spec) continue;
    out.PutCount(part.spec->shape.size());
    for (const int64_t size : part.spec->shape) out.Put(size);
  }
}

std::vector<PayloadPart> TakeParts(Decoder& in, std::deque<std::string>& names) {
  std::vector<PayloadPart> parts;
  for (int32_t left = in.TakeCount("count of tensors"); left > 0 && in.ok(); --left) {
    PayloadPart& part = parts.emplace_back();
    part.name = names.emplace_back(in.TakeText(0, INT32_MAX, "name of a tensor"));
    part.bytes = in.TakeIn<int64_t>(0, int64_t{1} << 48, "size of a tensor");
    const int32_t dtype = in.TakeIn(kAbsent, UINT8_MAX, "dtype");
    if (dtype == kAbsent) continue;
    part.spec = {static_cast<DType>(dtype), std::vector<int64_t>(in.TakeCount("rank"))};
    for (int64_t& size : part.spec->shape) size = in.Take<int64_t>();
  }
  return parts;
}

void PutChange(const store::Change& change, Encoder& out) {
  out.Put(change.header, change.payload.get());
  PutParts(change.inputs, out);
  PutParts(change.outputs, out);
  out.Put(int32_t{change.reply.has_value()});
  if (!change.reply) return;
  const auto& [payload, stats, verification] = *change.reply;
  out.PutText(std::string(payload));
  out.PutText(stats.device);
  out.PutText(stats.kernel);
  out.Put(stats.batch_size, stats.queue_seconds, stats.copy_seconds, stats.compute_seconds,
          stats.device_bytes, int32_t{verification.has_value()});
  if (!verification) return;
  out.Put(verification->relative_error, verification->max_absolute_error, verification->tolerance,
          int32_t{verification->passed}, verification->rows_checked, verification->rows_total);
}

Outcome TakeReply(Decoder& in) {
  const auto text = [&] { return in.TakeText(0, INT32_MAX, "reply"); };
  Outcome reply = {absl::Cord(text()),
                   {text(), text(), in.Take<int32_t>(), in.Take<double>(), in.Take<double>(),
                    in.Take<double>(), in.Take<int64_t>()}};
  if (in.TakeIn(0, 1, "flag") == 0) return reply;
  reply.verification = {in.Take<double>(),       in.Take<double>(),  in.Take<double>(),
                        in.Take<int32_t>() != 0, in.Take<int64_t>(), in.Take<int64_t>()};
  return reply;
}

absl::StatusOr<std::shared_ptr<const store::Change>> TakeChange(Decoder& in,
                                                                store::HostBudget& budget) {
  const auto stored = std::make_shared<StoredChange>();
  store::Change& change = stored->change;
  change.header = in.Take<store::Digest>();
  std::promise<store::Digest> payload;
  payload.set_value(in.Take<store::Digest>());
  change.payload = payload.get_future();
  change.inputs = TakeParts(in, stored->names);
  change.outputs = TakeParts(in, stored->names);
  if (in.TakeIn(0, 1, "flag") == 1) change.reply = TakeReply(in);
  const auto kept = static_cast<int64_t>(change.reply ? change.reply->payload.size() : 0);
  in.Require(!change.reply || kept == TotalBytes(change.outputs), "reply");
  ABSL_ASSIGN_OR_RETURN(change.lease, budget.Take(store::kCacheRecordBytes + kept));
  return std::shared_ptr<const store::Change>(stored, &change);
}

void PutOptions(const store::CacheOptions& options, Encoder& out) {
  out.Put(int32_t{options.coded_keys}, int32_t{options.coded_values});
  out.PutMap(options.keep);
}

store::CacheOptions TakeOptions(Decoder& in) {
  store::CacheOptions options = {.coded_keys = in.TakeIn(0, 1, "flag") == 1,
                                 .coded_values = in.TakeIn(0, 1, "flag") == 1};
  options.keep = in.TakeMap("keep entry");
  return options;
}

void PutLayer(const store::Layer& layer, store::Snapshot& layers, Encoder& out) {
  const auto number = static_cast<int32_t>(layers.layers.size());
  layers.layers.emplace(number, layer);
  out.Put(number);
}

store::Layer TakeLayer(Decoder& in, const store::Snapshot& layers) {
  const auto found = layers.layers.find(in.Take<int32_t>());
  return in.Require(found != layers.layers.end(), "layer") ? found->second : store::Layer();
}

void PutOrigin(const std::optional<store::Origin>& origin, store::Snapshot& layers, Encoder& out) {
  if (!origin) return out.Put(OriginKind::kNone);
  const auto* state = std::get_if<store::StateLayer>(&origin->layer);
  if (origin->still_held) {
    out.Put(OriginKind::kStillHeld, store::InfoOf(origin->layer).length);
  } else if (state != nullptr && !state->page) {
    out.Put(OriginKind::kNoState, state->format.heads, state->format.key_size,
            state->format.value_size);
  } else {
    out.Put(OriginKind::kLayer);
    PutLayer(origin->layer, layers, out);
  }
}

std::optional<store::Origin> TakeOrigin(Decoder& in, const store::Snapshot& layers) {
  const auto number = [&] { return in.TakeIn(0, store::kMaxLayerLength, "origin"); };
  switch (static_cast<OriginKind>(in.TakeIn(0, 3, "kind of origin"))) {
    case OriginKind::kNone:
      break;
    case OriginKind::kLayer:
      return store::Origin{TakeLayer(in, layers)};
    case OriginKind::kStillHeld:
      return store::Origin{store::KeyLayer{.length = number()}, /*still_held=*/true};
    case OriginKind::kNoState:
      return store::Origin{store::StateLayer{{number(), number(), number()}}};
  }
  return std::nullopt;
}

}  // namespace

FamilyRecord EncodeFamily(std::span<const store::WholeCache> caches) {
  // The caches of one call share its Change.
  std::vector<const store::Change*> changes;
  absl::flat_hash_map<const store::Change*, int32_t> places = {{nullptr, kAbsent}};
  for (const store::WholeCache& cache : caches) {
    const store::Change* last = cache.last_change.get();
    if (places.emplace(last, changes.size()).second) changes.push_back(last);
  }
  FamilyRecord record = {{caches.front().snapshot.pool}};
  Encoder out;
  out.Put(kFamilyVersion);
  out.PutCount(changes.size());
  for (const store::Change* change : changes) PutChange(*change, out);
  out.PutCount(caches.size());
  for (const auto& [id, snapshot, last_change, origin, last_used] : caches) {
    out.PutText(id);
    out.Put(absl::ToUnixMicros(last_used), snapshot.change, places[last_change.get()]);
    PutOptions(snapshot.options, out);
    out.PutCount(snapshot.layers.size());
    for (const auto& [number, layer] : snapshot.layers) {
      out.Put(number);
      PutLayer(layer, record.layers, out);
    }
    PutOrigin(origin, record.layers, out);
  }
  record.bytes = std::move(out.bytes());
  return record;
}

absl::StatusOr<std::vector<store::WholeCache>> DecodeFamily(const FamilyRecord& record,
                                                            store::HostBudget& budget) {
  Decoder in(record.bytes);
  if (in.TakeIn(1, INT32_MAX, "version") > kFamilyVersion) {
    return absl::FailedPreconditionError("a later release handed the cache over");
  }
  std::vector<std::shared_ptr<const store::Change>> changes;
  for (int32_t left = in.TakeCount("count of changes"); left > 0 && in.ok(); --left) {
    ABSL_ASSIGN_OR_RETURN(changes.emplace_back(), TakeChange(in, budget));
  }
  std::vector<store::WholeCache> caches;
  for (int32_t left = in.TakeCount("count of caches"); left > 0 && in.ok(); --left) {
    auto& [id, snapshot, last_change, origin, last_used] = caches.emplace_back();
    id = in.TakeText(store::kCacheIdBytes, store::kCacheIdBytes, "id");
    last_used = absl::FromUnixMicros(in.Take<int64_t>());
    snapshot.pool = record.layers.pool;
    snapshot.change = in.Take<uint64_t>();
    const int32_t change = in.TakeIn(kAbsent, std::ssize(changes) - 1, "last change");
    if (change != kAbsent) last_change = changes[change];
    in.Require((change == kAbsent) == (snapshot.change == 0), "last change");
    snapshot.options = TakeOptions(in);
    for (int32_t layers = in.TakeCount("count of layers"); layers > 0 && in.ok(); --layers) {
      const int32_t number = in.TakeKey(snapshot.layers, "layer number");
      snapshot.layers[number] = TakeLayer(in, record.layers);
    }
    origin = TakeOrigin(in, record.layers);
  }
  ABSL_RETURN_IF_ERROR(in.Finish());
  return caches;
}

}  // namespace attnd::contexts
