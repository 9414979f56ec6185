#include "client/cpp/transport.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "net/run_next.h"

namespace attnd::client_internal {
namespace {

struct RetryingCall : std::enable_shared_from_this<RetryingCall> {
  void Resume(absl::Status ready) {
    if (!ready.ok()) {
      ticket.finish(std::move(ready));
      return;
    }
    attempt(*ticket.context, [self = shared_from_this()](absl::Status status) {
      const auto resume = [self](absl::Status again) { self->Resume(std::move(again)); };
      if (!self->ticket.context->RetryLater(status, resume)) self->ticket.finish(std::move(status));
    });
  }

  Transport::Ticket ticket;
  Transport::Attempt attempt;
};

}  // namespace

Connection& Transport::To(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = connections_.find(address); known != connections_.end()) {
    return known->second;
  }
  const Destination destination =
      address == settings_.address ? settings_.destination : Destination{.target = address};
  return connections_.try_emplace(address, destination, settings_).first->second;
}

Transport::Ticket Transport::Open(const CallOptions& options, Done done, OnClose on_close) {
  auto context = std::make_shared<CallContext>(options, settings_.attempts);
  if (!settings_.status.ok()) context->Interrupt(settings_.status);
  const std::scoped_lock lock(mutex_);
  if (closed_ && on_close == OnClose::kCancel) context->Cancel();
  const int64_t id = next_id_++;
  calls_[id] = {.context = context, .on_close = on_close, .done = std::move(done)};
  return {std::move(context), [self = shared_from_this(), id](absl::Status status) {
            self->End(id, std::move(status));
          }};
}

CallHandle Transport::CallWithRetries(const CallOptions& options, Attempt attempt, Done done,
                                      OnClose on_close) {
  const auto call = std::make_shared<RetryingCall>();
  call->ticket = Open(options, std::move(done), on_close);
  call->attempt = std::move(attempt);
  if (const absl::Status ready = call->ticket.context->Check(); ready.ok()) {
    call->Resume(ready);
  } else {
    RunAfter(absl::ZeroDuration(), [call, ready] { call->Resume(ready); });
  }
  return call->ticket.context->handle();
}

void Transport::End(int64_t id, absl::Status status) {
  net::RunBlocking([&] {
    OpenCall call;
    {
      const std::scoped_lock lock(mutex_);
      call = std::exchange(calls_.at(id), {.finisher = std::this_thread::get_id()});
    }
    call.done(std::move(status));
    // What the callback captured is destroyed here, while Close still waits.
  });
  const std::scoped_lock lock(mutex_);
  calls_.erase(id);
  finished_.notify_all();
}

void Transport::Close() {
  std::vector<std::shared_ptr<CallContext>> contexts;
  std::vector<Connection*> connections;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    for (const auto& [id, call] : calls_) {
      if (call.on_close == OnClose::kCancel) contexts.push_back(call.context);
    }
    for (auto& [address, connection] : connections_) connections.push_back(&connection);
  }
  for (const std::shared_ptr<CallContext>& context : contexts) context->Cancel();
  for (Connection* connection : connections) connection->Close();
  mailboxes_->Close();
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [this] {
    return std::ranges::all_of(calls_, [](const auto& entry) {
      return entry.second.finisher == std::this_thread::get_id();
    });
  });
}

bool Transport::closed() {
  const std::scoped_lock lock(mutex_);
  return closed_;
}

}  // namespace attnd::client_internal
