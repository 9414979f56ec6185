#include "attnd/cache.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/cache_call.h"
#include "client/cpp/resumer.h"

namespace attnd {
namespace {

using client_internal::CacheState;
using client_internal::TargetOf;

template <typename Reply>
absl::StatusOr<Reply> CallUnaryOn(const std::shared_ptr<CacheState>& cache, const char* method,
                                  const CallOptions& options) {
  if (cache == nullptr) return client_internal::MovedFromError();
  return client_internal::CallOnCache<Reply>(cache, method, cache->name, options);
}

}  // namespace

absl::StatusOr<v1::AttentionReply> Cache::Attention(int32_t layer, v1::AttentionRequest request,
                                                    const CallOptions& options) {
  return Step(client_internal::kAttention, TargetOf(state_, layer), std::move(request), options);
}

CallHandle Cache::AttentionAsync(int32_t layer, v1::AttentionRequest request,
                                 Callback<v1::AttentionReply> done, const CallOptions& options) {
  return StartStep(client_internal::kAttention, TargetOf(state_, layer), std::move(request),
                   std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Cache::GatedDelta(int32_t layer, v1::GatedDeltaRequest request,
                                                      const CallOptions& options) {
  return Step(client_internal::kGatedDelta, TargetOf(state_, layer), std::move(request), options);
}

CallHandle Cache::GatedDeltaAsync(int32_t layer, v1::GatedDeltaRequest request,
                                  Callback<v1::GatedDeltaReply> done, const CallOptions& options) {
  return StartStep(client_internal::kGatedDelta, TargetOf(state_, layer), std::move(request),
                   std::move(done), options);
}

absl::Status Cache::Append(int32_t layer, v1::WriteCacheRequest request,
                           const CallOptions& options) {
  return Step(client_internal::kWriteCache, TargetOf(state_, layer), std::move(request), options)
      .status();
}

absl::Status Cache::Truncate(int32_t length, std::optional<int32_t> layer,
                             const CallOptions& options) {
  v1::TruncateCacheRequest request;
  request.add_lengths(length);
  return Step(client_internal::kTruncateCache, TargetOf(state_, layer), std::move(request), options)
      .status();
}

absl::Status Cache::Select(int32_t start, absl::Span<const int32_t> positions,
                           std::optional<int32_t> layer, const CallOptions& options) {
  v1::SelectCacheRequest request;
  request.add_starts(start);
  request.mutable_positions()->Add(positions.begin(), positions.end());
  return Step(client_internal::kSelectCache, TargetOf(state_, layer), std::move(request), options)
      .status();
}

absl::StatusOr<Cache> Cache::Fork(const CallOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(
      const v1::CacheInfo info,
      CallUnaryOn<v1::CacheInfo>(state_, client_internal::kForkCacheMethod, options));
  return Cache(std::make_shared<CacheState>(*state_, info));
}

absl::StatusOr<v1::CacheInfo> Cache::Describe(const CallOptions& options) const {
  absl::StatusOr<v1::CacheInfo> info =
      CallUnaryOn<v1::CacheInfo>(state_, client_internal::kDescribeCacheMethod, options);
  if (info.ok() && info->draining()) state_->draining = true;
  return info;
}

bool Cache::draining() const { return state_ != nullptr && state_->draining; }

absl::StatusOr<int32_t> Cache::Length(int32_t layer, const CallOptions& options) const {
  if (layer < 0) {
    return absl::InvalidArgumentError(absl::StrCat("layer is ", layer, ", but must be at least 0"));
  }
  ABSL_ASSIGN_OR_RETURN(const v1::CacheInfo info, Describe(options));
  for (const v1::LayerInfo& held : info.layers()) {
    if (held.layer() == layer) return held.length();
  }
  return 0;
}

absl::Status Cache::Close(const CallOptions& options) {
  if (state_ == nullptr || state_->closed) return absl::OkStatus();
  absl::Status status =
      CallUnaryOn<v1::CloseCacheReply>(state_, client_internal::kCloseCacheMethod, options)
          .status();
  if (!status.ok() && !absl::IsNotFound(status)) return status;
  state_->closed = true;
  return absl::OkStatus();
}

}  // namespace attnd
