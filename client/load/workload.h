// Reads workloads, and checks them before any memory is spent on them.
#ifndef ATTND_CLIENT_LOAD_WORKLOAD_H_
#define ATTND_CLIENT_LOAD_WORKLOAD_H_

#include <cstdint>
#include <random>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/load/workload.pb.h"

namespace attnd::load {

// Half of the caches that a server lets one caller open by default.
inline constexpr int32_t kMaxUsers = 8192;

// These two give a workload as it was written.
absl::StatusOr<Workload> ParseWorkload(std::string_view json);
absl::StatusOr<Workload> FindPreset(std::string_view name);

// Checks `workload`, and sets every field that its operations use. `caches` is that field's
// default.
absl::StatusOr<Workload> Complete(const Workload& workload, int32_t caches);

std::string ToJson(const google::protobuf::Message& message);

// Of a complete kind.
int32_t LongestLength(const Kind& kind);
int32_t DrawLength(const Kind& kind, std::mt19937_64& random);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_WORKLOAD_H_
