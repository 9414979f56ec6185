#ifndef ATTND_SERVER_ENGINE_ADMISSION_H_
#define ATTND_SERVER_ENGINE_ADMISSION_H_

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/base/limits.h"

namespace attnd::engine {

// Amounts of what all requests share.
struct Claim {
  int64_t bytes = 0;
  // These two are held only until the request has a slot.
  int64_t places = 0;
  int64_t microseconds = 0;
};

// What a connection has sent of messages that are not whole yet.
struct Arriving {
  int64_t bytes = 0;
  // Those of them that may belong to calls which have failed, and so have been thrown away. They
  // hold back further uploads, but not a request that is ready: under overload, refusals would else
  // cause more refusals until nothing was served.
  int64_t doubtful = 0;

  bool operator==(const Arriving&) const = default;
};

// What the requests of one connection have taken, so that it cannot starve the others.
struct ConnectionQuota {
  // These two belong to the Admission's lock.
  Claim held;
  Arriving arriving;
  // The Batcher's: the earliest turn that its next job can have.
  double next_turn = 0;
};

// Shares out the places in the queue and the bytes in flight. The last quarter of each is kept for
// connections that hold little. Thread-safe.
class Admission {
 public:
  // One request's claim, which goes back when this is destroyed.
  class Ticket {
   public:
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Gives back the place in the queue, and keeps the bytes.
    void LeaveQueue();

    // Less always succeeds. More is judged as a new request would be.
    absl::Status Resize(int64_t bytes);

    int64_t bytes() const { return claim_.bytes; }
    // May be null.
    ConnectionQuota* quota() const { return quota_.get(); }

   private:
    friend class Admission;
    Ticket(Admission& admission, const Claim& claim, std::shared_ptr<ConnectionQuota> quota)
        : admission_(&admission), claim_(claim), quota_(std::move(quota)) {}

    Admission* admission_;
    Claim claim_;
    std::shared_ptr<ConnectionQuota> quota_;
  };

  explicit Admission(Limits limits) : limits_(std::move(limits)) {}

  // Never waits. The ticket must not outlive this. With no `quota`, the request is taken for its
  // connection's only one.
  absl::StatusOr<std::unique_ptr<Ticket>> Admit(const Claim& claim,
                                                std::shared_ptr<ConnectionQuota> quota);

  // Less always succeeds.
  // A budget too small for two messages of `max_message_bytes` can be passed by one, whose sender
  // is then told whether it could ever fit.
  absl::Status SetArriving(ConnectionQuota& quota, Arriving arriving, int64_t max_message_bytes);

  // From now on, Admit answers `refusal`. The first one stays.
  void Close(const absl::Status& refusal);
  // Whether every ticket came back in time.
  bool WaitUntilEmpty(absl::Duration timeout);

  Claim taken() const;

 private:
  // These need mutex_.
  absl::Status CheckRoom(const Claim& claim) const;
  absl::Status CheckQuota(const Claim& claim, const Claim& held) const;
  void Count(const Claim& claim, int sign, ConnectionQuota* quota);

  const Limits limits_;
  mutable std::mutex mutex_;
  std::condition_variable empty_;
  absl::Status refusal_;
  int64_t tickets_ = 0;
  // With the arriving bytes that are not doubtful.
  Claim taken_;
  Arriving arriving_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ADMISSION_H_
