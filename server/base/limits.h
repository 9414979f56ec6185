// What one request, all requests together and one batch may take. Each field has a flag.
#ifndef ATTND_SERVER_BASE_LIMITS_H_
#define ATTND_SERVER_BASE_LIMITS_H_

#include <cstdint>
#include <string>
#include <vector>

namespace attnd {

struct Limits {
  // A request past one of these can never run, and gets INVALID_ARGUMENT.
  int64_t request_bytes = int64_t{2} << 30;  // --max-request-bytes
  int64_t reply_bytes = int64_t{2} << 30;    // --max-reply-bytes
  int64_t sequences = int64_t{1} << 20;      // --max-sequences
  double compute_seconds = 30;               // --max-compute-seconds

  // A request that would take the server past one of these gets RESOURCE_EXHAUSTED.
  int64_t queued_requests = 4096;               // --max-queued-requests
  int64_t in_flight_bytes = int64_t{8} << 30;   // --max-in-flight-bytes
  int64_t cache_host_bytes = int64_t{2} << 30;  // --cache-host-memory
  int64_t caches_per_caller = 16384;            // --max-caches-per-caller

  double cache_idle_seconds = 3600;  // --cache-idle-seconds
  // A larger reply to a change is not kept for a retry, but computed again.
  int64_t kept_reply_bytes = int64_t{64} << 10;  // --max-kept-reply-bytes

  // Past this much waiting arithmetic for each device, only connections that have little of it may
  // add more.
  double queue_seconds = 10;  // --max-queue-seconds
  // How long a batch may stand still on a device, on top of what its estimate explains.
  double hang_seconds = 60;  // --hang-seconds

  // Where pages go that do not fit on their device. Each device has an equal share.
  int64_t spill_memory_bytes = 0;         // --spill-memory
  int64_t spill_disk_bytes = 0;           // --spill-disk
  std::string spill_folder = "/var/tmp";  // --spill-folder
  // A CPU's pool is host memory already, so only a --spill-memory that was given is for it too.
  bool cpu_spills_to_memory = true;

  // Of pages that are not saved. With 0, it is three quarters of all tiers if there are several
  // `owners` of tokens, and otherwise there is none.
  int64_t cached_bytes_per_caller = 0;  // --max-cached-bytes-per-caller
  int64_t owners = 0;
};

// Jobs join a batch while it stays within both. A job past either runs alone.
struct BatchLimits {
  // Device memory. 32 MiB is 0.6 ms of copying, beside which a batch's fixed costs are small.
  int64_t bytes = int64_t{32} << 20;  // --max-batch-bytes
  // Estimated arithmetic.
  double seconds = 0.02;  // --max-batch-seconds
};

// How much of the shared limits is taken.
struct Load {
  int64_t queued_requests = 0;
  int64_t in_flight_bytes = 0;
  // For each device.
  std::vector<int> busy_slots;
};

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_LIMITS_H_
