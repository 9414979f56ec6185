// The calls on saved contexts and their results, as context.proto has them.
#ifndef ATTND_SERVER_CONTEXTS_REQUESTS_H_
#define ATTND_SERVER_CONTEXTS_REQUESTS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/base/caller.h"
#include "server/contexts/manifest.h"
#include "server/store/store.h"

namespace attnd::contexts {

struct User {
  // The owner's name, which is empty on a server without tokens.
  std::string_view owner;
  Caller caller;
};

struct SaveRequest {
  std::string_view cache;
  std::optional<uint64_t> change;
  std::string_view name;
  std::string_view model;
  std::span<const int32_t> tokens;
  std::string_view metadata;
  bool replace = false;
  std::string_view client_state;
  bool whole_only = false;
};

struct PrefixRequest {
  std::string_view model;
  std::span<const int32_t> tokens;
  uint32_t leave_tokens = 0;
  std::span<const int32_t> keep_layers;
  std::span<const int32_t> keep_tokens;
  uint32_t key_bits = 0;
  uint32_t value_bits = 0;
};

enum class Routing : bool { kHere, kPreferHolder };

struct Summary {
  std::string name;
  std::string model;
  int32_t length = 0;
  int64_t bytes = 0;
  std::string metadata;
  absl::Time saved_at;
  bool whole_only = false;
};

struct Opened {
  store::CacheInfo cache;
  int32_t length = 0;
  std::optional<Summary> context;
  std::string client_state;
  // If it is set, nothing was opened, and the caller should ask there.
  std::string holder;
};

struct Listing {
  std::vector<Summary> contexts;
  bool more = false;
  int64_t count = 0;
  int64_t saved_bytes = 0;
};

absl::Status CheckName(std::string_view name);
absl::Status CheckRequest(const SaveRequest& request);
absl::Status CheckRequest(const PrefixRequest& request);
// That the request describes this cache.
absl::Status CheckFits(const SaveRequest& request, const store::Snapshot& snapshot);

// What the request alone decides of its manifest, when the cache is at that change.
Manifest ManifestOf(const SaveRequest& request, uint64_t change);
Summary SummaryOf(const Manifest& manifest);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_REQUESTS_H_
