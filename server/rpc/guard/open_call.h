#ifndef ATTND_SERVER_RPC_GUARD_OPEN_CALL_H_
#define ATTND_SERVER_RPC_GUARD_OPEN_CALL_H_

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/engine/admission.h"

namespace attnd::rpc {

// What a call needs from its peer.
enum class Wait : uint8_t {
  kNothing,
  // A message of any size, which gRPC delivers only once it is complete.
  kRequest,
  // The same, but with no tensors in it.
  kSmallRequest,
  // More of a payload that has been admitted.
  kPayload,
  // A stream's next call, which need not come soon.
  kNextStep,
  // The peer must read what has been written.
  kReader,
};

// An RPC as its Connection sees it.
class OpenCall {
 public:
  virtual ~OpenCall() = default;

  // Restarts the time-out.
  void Await(Wait wait) {
    if (wait == Wait::kNextStep) is_stream_.store(true, std::memory_order_relaxed);
    wait_ = ((wait_ | 0xff) + 1) | static_cast<uint64_t>(wait);
  }

  // Not OK once the Connection has ended the call.
  absl::Status ending() const { return ended_ ? ending_ : absl::OkStatus(); }

 private:
  friend class Connection;

  // Gives the peer this error soon, whatever the call is doing. Runs under the Connection's lock.
  virtual void Interrupt(const absl::Status& status) = 0;

  Wait wait() const { return static_cast<Wait>(wait_ & 0xff); }
  uint64_t waits() const { return wait_ >> 8; }
  // Whether gRPC may be holding bytes for it.
  bool receives() const {
    return is_stream_ || waits() == 0 || (wait() != Wait::kNothing && wait() != Wait::kReader);
  }

  // A Wait in the low byte, under a count of the waits so far.
  std::atomic<uint64_t> wait_ = 0;
  std::atomic<bool> is_stream_ = false;
  // Set once, before the flag.
  absl::Status ending_;
  std::atomic<bool> ended_ = false;

  // The rest is guarded by the Connection's lock.
  uint64_t wait_at_last_sweep_ = 0;
  absl::Duration waited_;
  // Its place in the order of arrival.
  uint64_t number_ = 0;
  // Whether room is set aside for the message that it waits for.
  bool assured_ = false;
  // Whether it was not even read, for lack of that room.
  bool refused_ = false;
  // Which wait it was in when the Connection's period began, for as long as bytes from before may
  // be its own.
  std::optional<uint64_t> old_wait_;

  // A payload that is still coming, and what its job holds of the budget.
  struct Upload {
    engine::Admission::Ticket* ticket = nullptr;
    int64_t admitted_bytes = 0;
    int64_t received_bytes = 0;
    // For which the ticket has room. 0 once the upload has paused.
    int64_t reserved_bytes = 0;
    bool paused = false;
  } upload_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_OPEN_CALL_H_
