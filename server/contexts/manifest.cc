#include "server/contexts/manifest.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/fields.h"
#include "server/contexts/token_chain.h"
#include "server/store/digest.h"

namespace attnd::contexts {
namespace {

// Numbers and pages are stored as they lie in memory. Another layout needs another version.
static_assert(std::endian::native == std::endian::little);
static_assert(kPageTokens == 64 && CodedHeadBytes(129) == 144 &&
              HeadBytes(DType::kFloat16, 1) == 16 && HeadBytes(DType::kFloat32, 1) == 16);

using Magic = std::array<char, 8>;
constexpr Magic kMagic = {'a', 't', 't', 'n', 'd', 'c', 't', 'x'};
constexpr int32_t kVersion = 1;
// The magic, the version and the head's size.
constexpr size_t kPreambleBytes = 16;

// Flags. The first three are a manifest's, and the last three are added to a layer's kind.
constexpr int32_t kWholeOnly = 1;
constexpr int32_t kCodedKeys = 4;
constexpr int32_t kCodedValues = 8;
constexpr int32_t kLatent = 16;

// A layer's kind is 0 for a state, or else 1 more than its dtype's place here.
constexpr std::array kKeyDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
// What the operations accept.
constexpr int32_t kMaxSavedHeads = 1 << 16;
constexpr int32_t kMaxSavedKeySize = 576;
constexpr int32_t kMaxSavedStateSize = 256;

int32_t CodingFlags(const auto& of) {
  return (of.coded_keys ? kCodedKeys : 0) | (of.coded_values ? kCodedValues : 0);
}

int32_t KindOf(const store::KeyFormat& keys) {
  const auto place =
      static_cast<int32_t>(std::ranges::find(kKeyDTypes, keys.dtype) - kKeyDTypes.begin());
  return (1 + place) | CodingFlags(keys) | (keys.latent ? kLatent : 0);
}

void EncodeLayer(const SavedLayer& layer, Encoder& out) {
  const auto* keys = std::get_if<store::KeyFormat>(&layer.info.format);
  out.Put(keys == nullptr ? 0 : KindOf(*keys));
  std::visit([&](const auto& of) { out.Put(of.heads, of.key_size, of.value_size); },
             layer.info.format);
  out.Put(layer.info.length, layer.info.first_kept);
  out.PutCount(layer.runs.size());
  for (const Run& run : layer.runs) out.Put(run.blob, run.first, run.count);
}

store::LayerInfo DecodeLayerInfo(Decoder& in) {
  const int32_t flagged_kind = in.TakeIn(0, 2 * kLatent - 1, "kind of layer");
  const int32_t kind = flagged_kind % kCodedKeys;
  in.Require(kind != 0 || flagged_kind == 0, "kind of layer");
  const int32_t max_size = kind == 0 ? kMaxSavedStateSize : kMaxSavedKeySize;
  const int32_t heads = in.TakeIn(1, kMaxSavedHeads, "count of heads");
  const int32_t key_size = in.TakeIn(1, max_size, "key size");
  const int32_t value_size = in.TakeIn(1, max_size, "value size");
  store::LayerInfo info = {.format = store::StateFormat{heads, key_size, value_size}};
  if (kind != 0) {
    const auto has = [&](int32_t flag) { return (flagged_kind & flag) != 0; };
    in.Require(!has(kLatent) || (value_size <= key_size && has(kCodedKeys) == has(kCodedValues)),
               "kind of layer");
    info.format =
        store::KeyFormat{kKeyDTypes[kind - 1], heads,           key_size,         value_size,
                         has(kLatent),         has(kCodedKeys), has(kCodedValues)};
  }
  info.length = in.TakeIn(0, store::kMaxLayerLength, "length");
  info.first_kept = in.TakeIn(0, kind == 0 ? 0 : info.length, "first kept key");
  return info;
}

SavedLayer DecodeLayer(Decoder& in, const Manifest& manifest) {
  SavedLayer layer = {DecodeLayerInfo(in)};
  in.Require(manifest.token_count == 0 || layer.info.length == manifest.token_count, "length");
  in.Require(manifest.whole_only || CanBeCut(layer.info), "flag");
  int64_t pages = 0;
  for (int32_t left = in.TakeCount("count of runs"); left > 0; --left) {
    Run& run = layer.runs.emplace_back();
    run.blob = in.TakeIn(0, std::ssize(manifest.blobs) - 1, "blob in a run");
    if (!in.ok()) break;
    const BlobInfo& blob = manifest.blobs[run.blob];
    in.Require(blob.page_bytes == store::BytesOf(layer.info.format), "page size");
    run.first = in.TakeIn(0, blob.pages - 1, "start of a run");
    run.count = in.TakeIn(1, blob.pages - run.first, "length of a run");
    pages += run.count;
  }
  in.Require(pages == PageCountOf(layer.info), "count of pages");
  return layer;
}

std::vector<BlobInfo> DecodeBlobs(Decoder& in) {
  std::vector<BlobInfo> blobs;
  absl::flat_hash_set<Id> seen;
  for (int32_t left = in.TakeCount("count of blobs"); left > 0 && in.ok(); --left) {
    BlobInfo& blob = blobs.emplace_back();
    blob.id = in.Take<Id>();
    in.Require(seen.insert(blob.id).second, "blob id");
    blob.page_bytes = in.TakeIn<int64_t>(1, int64_t{1} << 36, "page size");
    blob.pages = in.TakeIn(1, kMaxBlobPages, "size of a blob");
    in.Require(blob.data_bytes() <= int64_t{1} << 36, "size of a blob");
  }
  return blobs;
}

}  // namespace

int32_t PageCountOf(const store::LayerInfo& layer) {
  if (std::holds_alternative<store::StateFormat>(layer.format)) return 1;
  return KeyRange{layer.first_kept, layer.length}.pages();
}

bool CanBeCut(const store::LayerInfo& layer) {
  return std::holds_alternative<store::KeyFormat>(layer.format) && layer.first_kept == 0;
}

std::vector<std::byte> EncodeHead(const Manifest& manifest) {
  Encoder out;
  out.Put(kMagic, kVersion, int32_t{0}, manifest.request, manifest.saved_at_micros);
  out.PutText(manifest.name);
  out.PutText(manifest.model);
  out.PutText(manifest.metadata);
  out.Put((manifest.whole_only ? kWholeOnly : 0) | CodingFlags(manifest.options),
          manifest.token_count);
  for (const uint64_t checksum : manifest.token_chain) out.Put(checksum);
  out.Put(manifest.client_state_bytes, manifest.client_state_checksum);
  out.PutMap(manifest.options.keep);
  out.PutCount(manifest.blobs.size());
  for (const BlobInfo& blob : manifest.blobs) out.Put(blob.id, blob.page_bytes, blob.pages);
  out.PutCount(manifest.layers.size());
  for (const auto& [number, layer] : manifest.layers) {
    out.Put(number);
    EncodeLayer(layer, out);
  }
  const auto size = static_cast<int32_t>(out.bytes().size() + sizeof(uint64_t));
  std::memcpy(&out.bytes()[kPreambleBytes - sizeof(size)], &size, sizeof(size));
  out.Put(store::ChecksumOf(out.bytes()));
  return std::move(out.bytes());
}

absl::StatusOr<int64_t> HeadBytesOf(std::span<const std::byte> start) {
  Decoder in(start.first(std::min(start.size(), kPreambleBytes)));
  in.Require(in.Take<Magic>() == kMagic, "start");
  in.Take<int32_t>();
  const int32_t bytes = in.TakeIn(kPreambleBytes + sizeof(uint64_t), kMaxHeadBytes, "size");
  ABSL_RETURN_IF_ERROR(in.Finish());
  return bytes;
}

absl::StatusOr<Manifest> ParseHead(std::span<const std::byte> head) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, HeadBytesOf(head));
  const std::span<const std::byte> covered = head.first(head.size() - sizeof(uint64_t));
  // Before the version, or damage to that would pass for a later release.
  if (bytes != std::ssize(head) ||
      Decoder(head.subspan(covered.size())).Take<uint64_t>() != store::ChecksumOf(covered)) {
    return absl::DataLossError("its manifest fails its checksum");
  }
  Decoder in(covered.subspan(kMagic.size()));
  if (const int32_t version = in.TakeIn(1, INT32_MAX, "version"); version > kVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a later release saved it, in format ", version, ", and this one reads up to ", kVersion));
  }
  in.Take<int32_t>();
  Manifest manifest;
  manifest.request = in.Take<Id>();
  manifest.saved_at_micros = in.Take<int64_t>();
  manifest.name = in.TakeText(1, kMaxNameBytes, "name");
  manifest.model = in.TakeText(0, kMaxNameBytes, "model");
  manifest.metadata = in.TakeText(0, kMaxMetadataBytes, "size of metadata");
  const auto flags = in.Take<int32_t>();
  in.Require((flags & ~(kWholeOnly | kCodedKeys | kCodedValues)) == 0, "flag");
  manifest.whole_only = (flags & kWholeOnly) != 0;
  manifest.options.coded_keys = (flags & kCodedKeys) != 0;
  manifest.options.coded_values = (flags & kCodedValues) != 0;
  manifest.token_count = in.TakeIn(0, kMaxTokens, "count of tokens");
  for (int32_t at = 0; at < manifest.token_count && in.ok(); at += kBlockTokens) {
    manifest.token_chain.push_back(in.Take<uint64_t>());
  }
  manifest.client_state_bytes = in.TakeIn<int64_t>(0, kMaxClientStateBytes, "size of client state");
  manifest.client_state_checksum = in.Take<uint64_t>();
  manifest.options.keep = in.TakeMap("keep entry");
  manifest.blobs = DecodeBlobs(in);
  for (int32_t left = in.TakeCount("count of layers"); left > 0 && in.ok(); --left) {
    const int32_t number = in.TakeKey(manifest.layers, "layer number");
    manifest.layers[number] = DecodeLayer(in, manifest);
  }
  ABSL_RETURN_IF_ERROR(in.Finish());
  return manifest;
}

}  // namespace attnd::contexts
