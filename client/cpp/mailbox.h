#ifndef ATTND_CLIENT_CPP_MAILBOX_H_
#define ATTND_CLIENT_CPP_MAILBOX_H_

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/call_context.h"
#include "client/cpp/settings.h"

namespace attnd::client_internal {

struct RegionState;

// A client's regions with mailboxes, as shared_memory.proto describes them. Each carries one call
// at a time. Thread-safe.
class Mailboxes : public std::enable_shared_from_this<Mailboxes> {
 public:
  // `settings` must outlive its calls.
  explicit Mailboxes(const Settings& settings) : settings_(settings) {}

  // Sends `call` and waits. OK if `reply` came, whatever that says. Unset if the call has had no
  // effect and must go over gRPC: there is no region for it, or `server` is neither empty nor the
  // one that gives them.
  std::optional<absl::Status> TryCall(const v1::Call& call, std::string_view server,
                                      v1::StepReply& reply, CallContext& context);
  // Gives the idle regions back, and keeps no more.
  void Close();

 private:
  using Region = std::shared_ptr<RegionState>;
  struct Idle {
    Region region;
    absl::Time expires;
  };

  // Null if none can be had.
  Region Take(size_t bytes, absl::Time deadline);
  void Keep(Region region);
  // Needs mutex_.
  void ExpireLater();

  const Settings& settings_;
  std::mutex mutex_;
  std::vector<Idle> idle_;
  std::weak_ptr<grpc::Alarm> expiry_;
  // Before these, no small region is asked for, and no large one.
  std::array<absl::Time, 2> next_opening_;
  bool closed_ = false;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_MAILBOX_H_
