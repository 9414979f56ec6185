#ifndef ATTND_CLIENT_CPP_TRANSPORT_H_
#define ATTND_CLIENT_CPP_TRANSPORT_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "client/cpp/call_context.h"
#include "client/cpp/connection.h"
#include "client/cpp/mailbox.h"
#include "client/cpp/settings.h"

namespace attnd::client_internal {

// A client's connections and its calls in flight. Calls and caches share ownership of it, so that
// a callback may destroy the Client. Thread-safe.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  using Done = absl::AnyInvocable<void(absl::Status)>;
  using Attempt = std::function<void(CallContext&, Finish)>;

  // What Close does with a call before it waits for it.
  enum class OnClose : uint8_t { kCancel, kLetRun };

  struct Ticket {
    std::shared_ptr<CallContext> context;
    // Must be run once. It runs the call's `done`.
    Finish finish;
  };

  explicit Transport(const ClientOptions& options) : settings_(options) {}

  const absl::Status& status() const { return settings_.status; }
  // The client's own.
  const std::string& address() const { return settings_.address; }
  const std::string& authorization() const { return settings_.authorization; }
  // Lives as long as the transport.
  Connection& To(const std::string& address);
  Mailboxes& mailboxes() { return *mailboxes_; }

  Ticket Open(const CallOptions& options, Done done, OnClose on_close = OnClose::kCancel);
  // Opens a call that is safe to repeat, and runs `attempt` until one succeeds or may not be
  // retried. An attempt starts one RPC, which then runs the Finish.
  CallHandle CallWithRetries(const CallOptions& options, Attempt attempt, Done done,
                             OnClose on_close = OnClose::kCancel);

  // Cancels every call, later ones too, and waits for each `done` but the calling thread's own.
  void Close();
  bool closed();

 private:
  struct OpenCall {
    std::shared_ptr<CallContext> context;
    OnClose on_close = OnClose::kLetRun;
    Done done;
    // The thread that is running `done`, if any.
    std::thread::id finisher;
  };

  void End(int64_t id, absl::Status status);

  const Settings settings_;
  const std::shared_ptr<Mailboxes> mailboxes_ = std::make_shared<Mailboxes>(settings_);
  std::mutex mutex_;
  std::condition_variable finished_;
  std::map<std::string, Connection> connections_;
  std::unordered_map<int64_t, OpenCall> calls_;
  int64_t next_id_ = 0;
  bool closed_ = false;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_TRANSPORT_H_
