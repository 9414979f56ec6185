#include "server/rpc/shared/mailbox.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "kernels/cpu/thread_pool.h"
#include "net/poller.h"
#include "proto/attnd/v1/mailbox.h"
#include "server/base/spin_then_lock.h"
#include "server/rpc/messages/operations.h"
#include "server/rpc/shared/shared_call.h"

namespace attnd::rpc {
namespace {

// Beside kernels on the host, polling must end soon. This spans a small step and its caller's turn.
constexpr std::chrono::microseconds kMinPollingTime(100);
// A longer call counts as in flight while it is parsed.
constexpr size_t kUncountedCallBytes = 32 << 10;

// In the whole process, since that is what shares the cores.
std::atomic<int> polling_mailboxes = 0;
std::atomic<int> busy_mailboxes = 0;

int MaxPolling() {
  static const int max = std::max(1, cpu::UsableProcessors() / 4);
  return max;
}

// Among many callers, polling would save few wake-ups and take cores from them all.
bool AreManyBusy() { return busy_mailboxes > 2 * MaxPolling(); }

bool MayPoll() { return polling_mailboxes < MaxPolling() && !AreManyBusy(); }

}  // namespace

struct Mailbox::Call {
  Call(const Mailbox& mailbox, uint32_t number)
      : context(mailbox.guard_, mailbox.guard_.metrics().mailbox, mailbox.connection_,
                mailbox.region_->token),
        number(number) {}

  CallContext context;
  const uint32_t number;
  v1::StepReply reply;
  std::shared_ptr<engine::Job> job;
};

absl::StatusOr<std::unique_ptr<Mailbox>> Mailbox::Start(
    Guard& guard, Region region, const std::shared_ptr<const Descriptor>& socket) {
  std::unique_ptr<Mailbox> mailbox(new Mailbox(guard, std::move(region), socket));
  ConnectionTable& table = *guard.connections();
  const uint64_t id = NewSocketId();
  // The caller is left to close its side, or the region might be freed while it reads a reply.
  mailbox->observer_ = table.Accept(
      {.id = id, .peer = "a mailbox", .close = [socket] { shutdown(socket->get(), SHUT_WR); }});
  if (mailbox->observer_ == nullptr || !table.CheckAdmitted(id).ok()) {
    return absl::ResourceExhaustedError(
        "the server is at its limit of connections, and a mailbox is one (--max-connections)");
  }
  if (!net::StartPolling(socket->get())) {
    return absl::ResourceExhaustedError("the kernel has no room to poll another mailbox");
  }
  mailbox->connection_ = table.Find(id);
  try {
    mailbox->thread_ = std::thread(&Mailbox::Serve, mailbox.get());
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start a thread for a mailbox: ", error.what()));
  }
  return mailbox;
}

Mailbox::Mailbox(Guard& guard, Region region, std::shared_ptr<const Descriptor> socket)
    : guard_(guard),
      region_(std::move(region)),
      words_(*reinterpret_cast<v1::Mailbox*>(region_->memory.data())),
      socket_(std::move(socket)) {}

Mailbox::~Mailbox() {
  if (thread_.joinable()) {
    shutdown(socket_->get(), SHUT_RDWR);
    thread_.join();
  } else if (observer_ != nullptr) {
    observer_->on_closed();
  }
}

void Mailbox::Serve() {
  while (Poll() && Sleep()) {
  }
  shutdown(socket_->get(), SHUT_RDWR);
  if (const std::shared_ptr<engine::Job> job = job_.lock()) guard_.engine().Cancel(*job);
  std::unique_lock lock(mutex_);
  answered_.wait(lock, [&] { return !busy_; });
  lock.unlock();
  observer_->on_closed();
  region_ = nullptr;
  ended_ = true;
}

bool Mailbox::Poll() {
  if (!MayPoll()) return true;
  ++polling_mailboxes;
  const absl::Cleanup leave = [] { --polling_mailboxes; };
  words_.polling.store(1, std::memory_order_relaxed);
  const auto polling_time = std::max(guard_.engine().spin_time(), kMinPollingTime);
  uint32_t woken_for = taken_;
  while (!AreManyBusy() && std::chrono::steady_clock::now() < active_.load() + polling_time) {
    if (!TakeIfPosted()) return false;
    if (const uint32_t next = taken_ + 1;
        words_.announced == next && std::exchange(woken_for, next) != next) {
      for (const auto& device : guard_.engine().devices()) device->Wake();
    }
    std::this_thread::yield();
  }
  return true;
}

bool Mailbox::Sleep() {
  words_.polling = 0;
  const uint32_t before = taken_;
  if (!TakeIfPosted()) return false;
  if (taken_ != before) return true;
  std::promise<bool> wake;
  std::future<bool> goes_on = wake.get_future();
  TakeWhenRung(std::move(wake));
  return goes_on.get();
}

void Mailbox::TakeWhenRung(std::promise<bool> wake) {
  net::When(socket_->get(), net::Ready::kToRead, [this, wake = std::move(wake)]() mutable {
    const uint32_t before = taken_;
    if (!TakeIfPosted()) return wake.set_value(false);
    if (taken_ != before && MayPoll()) return wake.set_value(true);
    TakeWhenRung(std::move(wake));
  });
}

bool Mailbox::TakeIfPosted() {
  // Even while it polls, or the bytes of a caller who sleeps would fill the socket.
  if (!ReadSocket()) return false;
  const uint32_t posted = words_.posted;
  return std::exchange(taken_, posted) == posted || Take(posted);
}

bool Mailbox::ReadSocket() {
  char byte = 0;
  const ssize_t bytes = recv(socket_->get(), &byte, 1, MSG_DONTWAIT);
  if (bytes > 0) words_.heard = ++heard_;
  return bytes > 0 || (bytes < 0 && (errno == EAGAIN || errno == EINTR));
}

bool Mailbox::Take(uint32_t number) {
  {
    const auto lock = SpinThenLock(mutex_);
    if (std::exchange(busy_, true)) return false;
  }
  ++busy_mailboxes;
  active_ = std::chrono::steady_clock::now();
  auto call = std::make_unique<Call>(*this, number);
  absl::StatusOr<WholeCall> whole = Admit(*call);
  if (!whole.ok()) {
    Answer(std::move(call), whole.status());
    return true;
  }
  whole->job->finish_with = net::BackToThisThread();
  job_ = call->job = whole->job;
  guard_.engine().Submit(std::move(whole->job), std::move(whole->payload), absl::InfiniteFuture(),
                         [this, call = std::move(call)](const auto& outcome) mutable {
                           Answer(std::move(call), outcome);
                         });
  return true;
}

absl::StatusOr<WholeCall> Mailbox::Admit(Call& call) const {
  const std::span<const std::byte> room = region_->memory.subspan(sizeof(words_));
  const size_t bytes = words_.call_bytes;
  if (const size_t max = std::min(room.size(), v1::Mailbox::kMaxCallBytes); bytes > max) {
    return Invalid("call_bytes is ", bytes, ", but this mailbox takes at most ", max);
  }
  std::unique_ptr<engine::Admission::Ticket> parsing;
  if (bytes > kUncountedCallBytes) {
    ABSL_ASSIGN_OR_RETURN(parsing, guard_.engine().admission().Admit(
                                       {.bytes = static_cast<int64_t>(bytes)}, nullptr));
  }
  v1::SharedCall request;
  if (!request.ParseFromString(std::string(reinterpret_cast<const char*>(room.data()), bytes))) {
    return Invalid("the message cannot be parsed as ", request.GetTypeName());
  }
  std::vector<absl::Cord> inputs;
  return AdmitWhole(guard_.engine(),
                    DecodeShared(request, region_, sizeof(words_) + bytes, guard_.backend(),
                                 *call.reply.mutable_result(), inputs),
                    call.context.quota());
}

void Mailbox::Answer(std::unique_ptr<Call> call, const absl::StatusOr<Outcome>& outcome) {
  v1::StepReply& reply = call->reply;
  if (outcome.ok()) {
    call->context.Observe(*call->job, *outcome);
    Encode(call->job->operation, *outcome, ReplyData::kOmitted, *reply.mutable_result());
  }
  if (const absl::Status status = call->context.Conclude(outcome.status()); !status.ok()) {
    reply.clear_result();
    reply.set_code(static_cast<uint32_t>(status.code()));
    reply.set_message(status.message().substr(0, words_.reply.size() - 8));
  }
  const std::string bytes = reply.SerializeAsString();
  const uint32_t number = call->number;
  // A job that never ran must let go of its caches before the caller hears of it.
  call = nullptr;
  words_.reply_bytes.store(bytes.copy(words_.reply.data(), words_.reply.size()),
                           std::memory_order_relaxed);
  active_ = std::chrono::steady_clock::now();
  --busy_mailboxes;
  const auto lock = SpinThenLock(mutex_);
  busy_ = false;
  words_.answered = number;
  // If the socket is full, the caller has enough to wake for.
  if (words_.asleep != 0) send(socket_->get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  answered_.notify_one();
}

}  // namespace attnd::rpc
