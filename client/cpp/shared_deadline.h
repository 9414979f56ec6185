#ifndef ATTND_CLIENT_CPP_SHARED_DEADLINE_H_
#define ATTND_CLIENT_CPP_SHARED_DEADLINE_H_

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "attnd/call.h"

namespace attnd::client_internal {

// Shares one timeout among several calls.
class SharedDeadline {
 public:
  explicit SharedDeadline(const CallOptions& options)
      : deadline_(absl::Now() + options.timeout), record_(options.record) {}
  CallOptions left() const { return {.timeout = deadline_ - absl::Now(), .record = record_}; }

 private:
  absl::Time deadline_;
  CallRecord* record_;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_SHARED_DEADLINE_H_
