#ifndef ATTND_SERVER_ENGINE_RUN_BATCH_H_
#define ATTND_SERVER_ENGINE_RUN_BATCH_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/device/device.h"
#include "server/engine/job.h"
#include "server/engine/pinned_pool.h"

namespace attnd::engine {

// Carries jobs through one slot, and returns what became of each. Jobs that nobody waits for are
// left out, and launching stops once that is all of them. The device is done with `memory` when
// this returns. Each launch sets `moved`.
std::vector<absl::StatusOr<Outcome>> RunBatch(std::span<const std::shared_ptr<Job>> jobs,
                                              const Device& device, Slot& slot,
                                              std::span<std::byte> memory, const PinnedPool& pool,
                                              const Clock& clock,
                                              std::atomic<bool>* moved = nullptr);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_RUN_BATCH_H_
