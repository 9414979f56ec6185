#ifndef ATTND_SERVER_ENGINE_ADMISSION_H_
#define ATTND_SERVER_ENGINE_ADMISSION_H_

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/engine/limits.h"

namespace attnd::engine {

// Shares out the places in the queue and the bytes in flight. Thread-safe.
class Admission {
 public:
  // One request's share, which goes back when this is destroyed.
  class Ticket {
   public:
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Gives back the place in the queue, and keeps the bytes.
    void LeaveQueue();

   private:
    friend class Admission;
    Ticket(Admission& admission, int64_t bytes) : admission_(&admission), bytes_(bytes) {}

    Admission* admission_;
    int64_t bytes_;
    bool waiting_ = true;
  };

  explicit Admission(const Limits& limits) : limits_(limits) {}

  // Never waits. The ticket must not outlive this.
  absl::StatusOr<std::unique_ptr<Ticket>> Admit(int64_t bytes);

  // From now on, Admit answers UNAVAILABLE.
  void Close();
  // Whether every ticket came back in time.
  bool WaitUntilEmpty(absl::Duration timeout);

  int64_t in_flight_bytes() const;

 private:
  const Limits limits_;
  mutable std::mutex mutex_;
  std::condition_variable empty_;
  bool closed_ = false;
  int64_t tickets_ = 0;
  int64_t waiting_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ADMISSION_H_
