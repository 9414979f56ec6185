#include "server/contexts/requests.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/contexts/token_chain.h"
#include "server/store/digest.h"

namespace attnd::contexts {
namespace {

absl::Status CheckSize(std::string_view field, const auto& value, int64_t limit,
                       std::string_view unit = "bytes") {
  if (std::ssize(value) <= limit) return absl::OkStatus();
  return Invalid(field, " has ", value.size(), " ", unit, ", past the limit of ", limit);
}

absl::Status CheckTokens(std::string_view model, std::span<const int32_t> tokens,
                         bool needs_model) {
  if (needs_model && model.empty()) {
    return Invalid("model is empty, but tokens need one: a name for the weights, since the same ",
                   "tokens give other keys under other weights");
  }
  ABSL_RETURN_IF_ERROR(CheckSize("model", model, kMaxNameBytes));
  return CheckSize("tokens", tokens, kMaxTokens, "ids");
}

}  // namespace

absl::Status CheckName(std::string_view name) {
  if (name.empty()) return Invalid("name is empty, but needs 1 to ", kMaxNameBytes, " bytes");
  return CheckSize("name", name, kMaxNameBytes);
}

absl::Status CheckRequest(const SaveRequest& request) {
  ABSL_RETURN_IF_ERROR(CheckName(request.name));
  ABSL_RETURN_IF_ERROR(CheckTokens(request.model, request.tokens, !request.tokens.empty()));
  ABSL_RETURN_IF_ERROR(CheckSize("metadata", request.metadata, kMaxMetadataBytes));
  return CheckSize("client_state", request.client_state, kMaxClientStateBytes);
}

absl::Status CheckRequest(const PrefixRequest& request) {
  return CheckTokens(request.model, request.tokens, /*needs_model=*/true);
}

absl::Status CheckFits(const SaveRequest& request, const store::Snapshot& snapshot) {
  if (snapshot.busy) {
    return absl::AbortedError("a change of the cache is under way; save it when that has ended");
  }
  if (request.change.value_or(snapshot.change) != snapshot.change) {
    return absl::AbortedError(
        absl::StrCat("change is ", *request.change, ", but the cache's last is ", snapshot.change));
  }
  if (request.tokens.empty()) return absl::OkStatus();
  if (snapshot.layers.empty() && request.client_state.empty()) {
    return Invalid("tokens has ", request.tokens.size(), " ids, but the cache is empty");
  }
  for (const auto& [number, layer] : snapshot.layers) {
    const int32_t length = store::InfoOf(layer).length;
    if (length == std::ssize(request.tokens)) continue;
    return Invalid("tokens has ", request.tokens.size(), " ids, but layer ", number,
                   " of the cache has taken in ", length,
                   length + 1 == std::ssize(request.tokens)
                       ? "; the last token that was generated is not in the cache yet"
                       : "");
  }
  return absl::OkStatus();
}

Manifest ManifestOf(const SaveRequest& request, uint64_t change) {
  Manifest manifest = {
      .name = std::string(request.name),
      .model = std::string(request.model),
      .metadata = std::string(request.metadata),
      .whole_only = request.whole_only,
      .token_count = static_cast<int32_t>(request.tokens.size()),
      .token_chain = ChainOf(request.tokens),
      .client_state_bytes = std::ssize(request.client_state),
      .client_state_checksum = store::ChecksumOf(std::as_bytes(std::span(request.client_state)))};
  const std::vector<std::byte> fields = EncodeHead(manifest);
  manifest.request = IdOf(
      absl::StrCat(std::string_view(reinterpret_cast<const char*>(fields.data()), fields.size()),
                   request.replace ? "replace " : "add ", change, " ", request.cache));
  return manifest;
}

Summary SummaryOf(const Manifest& manifest) {
  Summary summary = {.name = manifest.name,
                     .model = manifest.model,
                     .length = manifest.token_count,
                     .bytes = manifest.client_state_bytes,
                     .metadata = manifest.metadata,
                     .saved_at = absl::FromUnixMicros(manifest.saved_at_micros),
                     .whole_only = manifest.whole_only};
  for (const auto& [number, layer] : manifest.layers) {
    summary.length = std::max(summary.length, layer.info.length);
    summary.bytes += PageCountOf(layer.info) * store::BytesOf(layer.info.format);
  }
  return summary;
}

}  // namespace attnd::contexts
