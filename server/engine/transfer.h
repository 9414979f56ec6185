// A plan's copies in and out. What lies whole in pinned memory, a caller's or the PinnedPool's,
// goes straight between that and the device, and the rest through the slot's staging buffers.
#ifndef ATTND_SERVER_ENGINE_TRANSFER_H_
#define ATTND_SERVER_ENGINE_TRANSFER_H_

#include <span>

#include "absl/status/status.h"
#include "server/device/device.h"
#include "server/engine/job.h"
#include "server/engine/pinned_pool.h"

namespace attnd::engine {

// Sets job.pinned if its payload lies in the pool, or is worth moving there.
void PinPayload(Job& job, const PinnedPool& pool);

// `jobs` are the plan's, in order.
absl::Status UploadInputs(const BatchPlan& plan, std::span<Job* const> jobs, Slot& slot,
                          Reader reader);
// Into their reply_bytes, which are whole after Slot::Finish.
absl::Status DownloadOutputs(const BatchPlan& plan, std::span<Job* const> jobs, Slot& slot);

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_TRANSFER_H_
