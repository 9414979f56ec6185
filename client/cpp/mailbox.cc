#include "client/cpp/mailbox.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "attnd/v1/shared_memory.pb.h"
#include "client/cpp/operations.h"
#include "client/cpp/payload.h"
#include "client/cpp/polling.h"
#include "client/cpp/region_state.h"
#include "grpcpp/alarm.h"
#include "proto/attnd/v1/mailbox.h"

namespace attnd::client_internal {
namespace {

// Enough for most steps. Larger ones are given back when idle, as all callers share their budget.
constexpr size_t kSmallRegionBytes = 1 << 20;
constexpr absl::Duration kIdleTime = absl::Seconds(2);
constexpr size_t kMaxIdleRegions = 64;
// After a server has given no region.
constexpr absl::Duration kOpeningPause = absl::Seconds(1);
// A sleeping call notices its cancellation this soon.
constexpr absl::Duration kSleepTime = absl::Milliseconds(20);

v1::Mailbox& WordsOf(const RegionState& region) {
  return *reinterpret_cast<v1::Mailbox*>(region.memory.data());
}

absl::Status Gone() { return absl::UnavailableError("the server has closed the mailbox"); }

// A socket that is full or closed needs no byte, and the second shows when it is read.
void WakeServer(const RegionState& region) {
  send(region.socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

absl::Status SleepUntilAnswered(const RegionState& region, absl::Duration ping,
                                CallContext& context) {
  v1::Mailbox& words = WordsOf(region);
  words.asleep = 1;
  const absl::Cleanup wake = [&] { words.asleep = 0; };
  uint32_t heard = words.heard;
  // Counted in sleeps, so that a caller who was paused does not blame the server.
  absl::Duration since_ping;
  // These accesses are sequentially consistent, so a byte is needed only as a ping.
  bool has_pinged = false;
  while (words.answered != words.posted) {
    ABSL_RETURN_IF_ERROR(context.Check());
    const timespec sleep_time = absl::ToTimespec(
        std::clamp(context.deadline() - absl::Now(), absl::ZeroDuration(), kSleepTime));
    pollfd watched = {region.socket, POLLIN};
    if (ppoll(&watched, 1, &sleep_time, nullptr) > 0) {
      char byte = 0;
      const ssize_t bytes = recv(region.socket, &byte, 1, MSG_DONTWAIT);
      const bool closed = bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR);
      if (closed && words.answered != words.posted) return Gone();
    } else if (since_ping += kSleepTime;
               !std::exchange(has_pinged, true) || (since_ping >= ping && words.heard != heard)) {
      heard = words.heard;
      since_ping = absl::ZeroDuration();
      WakeServer(region);
    } else if (since_ping >= 2 * ping) {
      return absl::UnavailableError("the server does not answer on its mailbox; is it frozen?");
    }
  }
  return absl::OkStatus();
}

absl::Status PostAndWait(RegionState& region, absl::Duration ping, CallContext& context) {
  v1::Mailbox& words = WordsOf(region);
  const Polling polling(region.last_was_quick);
  const uint32_t number = ++words.posted;
  if (words.polling == 0) WakeServer(region);
  while (words.answered != number && polling.goes_on()) std::this_thread::yield();
  return words.answered == number ? absl::OkStatus() : SleepUntilAnswered(region, ping, context);
}

absl::Status ReadReply(const RegionState& region, size_t offset, v1::StepReply& reply) {
  const v1::Mailbox& words = WordsOf(region);
  const size_t bytes = std::min<size_t>(words.reply_bytes, words.reply.size());
  if (!reply.ParseFromString({words.reply.data(), bytes})) {
    return absl::InternalError("reply: it cannot be parsed");
  }
  if (reply.code() != 0) return absl::OkStatus();
  const std::span<const std::byte> room = region.memory.subspan(offset);
  absl::Cord payload =
      absl::MakeCordFromExternal({reinterpret_cast<const char*>(room.data()), room.size()}, [] {});
  ABSL_RETURN_IF_ERROR(ScatterPayload(payload, *reply.mutable_result()));
  // The next call reuses the region.
  return EditData(*reply.mutable_result(), [](std::string_view /*name*/, absl::Cord& data) {
    data = std::string(data);
    return absl::OkStatus();
  });
}

}  // namespace

std::optional<absl::Status> Mailboxes::TryCall(const v1::Call& call, std::string_view server,
                                               v1::StepReply& reply, CallContext& context) {
  if (settings_.shared_memory.empty()) return std::nullopt;
  v1::SharedCall shared;
  *shared.mutable_call() = call;
  std::vector<absl::Cord> inputs;
  EditData(*shared.mutable_call(), [&](std::string_view /*name*/, absl::Cord& data) {
    shared.add_input_offsets(0);
    shared.add_input_bytes(data.size());
    inputs.push_back(std::exchange(data, {}));
    return absl::OkStatus();
  }).IgnoreError();
  // Its numbers have fixed widths, so with none of them 0 it has its final size.
  shared.set_reply_offset(1);
  shared.set_reply_bytes(1);
  const size_t call_bytes = shared.ByteSizeLong();
  const double reply_bytes = LikelyReplyBytes(call);
  const bool plausible = reply_bytes >= 0 && reply_bytes < 0x1p40;
  if (call_bytes > v1::Mailbox::kMaxCallBytes || !plausible) {
    return std::nullopt;
  }
  size_t end = AlignedInRegion(sizeof(v1::Mailbox) + call_bytes);
  for (int i = 0; i < shared.input_offsets_size(); ++i) {
    shared.set_input_offsets(i, end);
    end += AlignedInRegion(shared.input_bytes(i));
  }

  Region region = Take(end + static_cast<size_t>(reply_bytes) + 1, context.deadline());
  if (region == nullptr) return std::nullopt;
  if (!server.empty() && server != region->server) {
    Keep(std::move(region));
    return std::nullopt;
  }
  shared.set_reply_offset(end);
  shared.set_reply_bytes(region->memory.size() - end);
  for (int i = 0; i < shared.input_offsets_size(); ++i) {
    CopyToRegion(inputs[i], region->memory.data() + shared.input_offsets(i));
  }
  std::ignore = shared.SerializeWithCachedSizesToArray(
      reinterpret_cast<uint8_t*>(&region->memory[sizeof(v1::Mailbox)]));
  WordsOf(*region).call_bytes = static_cast<uint32_t>(call_bytes);

  // After a failure the region is dropped, which cancels the call.
  absl::Status status =
      PostAndWait(*region, absl::Milliseconds(settings_.ping_milliseconds), context);
  if (status.ok()) status = ReadReply(*region, end, reply);
  if (status.ok()) Keep(std::move(region));
  // Only the server knows how large a read's reply is, and this one may not have had room.
  const bool is_invalid = reply.code() == static_cast<int>(absl::StatusCode::kInvalidArgument);
  if (status.ok() && is_invalid && call.has_read_cache()) return std::nullopt;
  context.NoteSharedMemory();
  return status;
}

void Mailboxes::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::vector<Idle> ending = std::exchange(idle_, {});
  const std::shared_ptr<grpc::Alarm> expiry = expiry_.lock();
  lock.unlock();
  if (expiry != nullptr) expiry->Cancel();
}

Mailboxes::Region Mailboxes::Take(size_t bytes, absl::Time deadline) {
  std::unique_lock lock(mutex_);
  // The last used first, so that those which only a burst needed expire. A step takes no large
  // one, which it would keep from expiring.
  for (size_t i = idle_.size(); i-- > 0;) {
    const size_t size = idle_[i].region->memory.size();
    if (size < bytes || (size > kSmallRegionBytes && bytes <= kSmallRegionBytes)) continue;
    Region region = std::move(idle_[i].region);
    idle_.erase(idle_.begin() + static_cast<ptrdiff_t>(i));
    return region;
  }
  absl::Time& next_opening = next_opening_[bytes > kSmallRegionBytes];
  if (absl::Now() < next_opening) return nullptr;
  // Large ones that are too small count against the server's budget.
  std::erase_if(idle_, [&](const Idle& idle) {
    const size_t size = idle.region->memory.size();
    return size > kSmallRegionBytes && size < bytes;
  });
  lock.unlock();
  // Up to an eighth more, so that calls which grow slowly seldom need a new one.
  const size_t step = std::max(std::bit_floor(bytes) / 8, kSmallRegionBytes);
  const absl::StatusOr<Region> region = RegionState::Open(
      settings_.shared_memory, settings_.authorization, (bytes + step - 1) / step * step,
      /*mailbox=*/true,
      std::min(deadline - absl::Now(), absl::Milliseconds(settings_.ping_milliseconds)));
  // Release 0.1.0 gives a region with no mailbox, and does not name itself.
  if (region.ok() && !(*region)->server.empty()) return *region;
  lock.lock();
  next_opening = absl::Now() + kOpeningPause;
  return nullptr;
}

void Mailboxes::Keep(Region region) {
  const std::scoped_lock lock(mutex_);
  if (closed_ || idle_.size() >= kMaxIdleRegions) return;
  const bool expires = region->memory.size() > kSmallRegionBytes;
  idle_.push_back({std::move(region), expires ? absl::Now() + kIdleTime : absl::InfiniteFuture()});
  if (expires && expiry_.expired()) ExpireLater();
}

void Mailboxes::ExpireLater() {
  expiry_.reset();
  if (idle_.empty()) return;
  const absl::Time next = std::ranges::min_element(idle_, {}, &Idle::expires)->expires;
  if (next == absl::InfiniteFuture()) return;
  expiry_ = RunAfter(next - absl::Now(), [self = shared_from_this()] {
    const std::scoped_lock lock(self->mutex_);
    std::erase_if(self->idle_,
                  [now = absl::Now()](const Idle& idle) { return idle.expires <= now; });
    self->ExpireLater();
  });
}

}  // namespace attnd::client_internal
