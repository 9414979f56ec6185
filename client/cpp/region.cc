#include "attnd/region.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/shared_memory.pb.h"
#include "client/cpp/blocking_call.h"
#include "client/cpp/operations.h"
#include "client/cpp/payload.h"
#include "client/cpp/region_state.h"

namespace attnd {
namespace {

using client_internal::AlignedInRegion;
using client_internal::Await;
using client_internal::EditData;
using client_internal::kAttention;
using client_internal::kGatedDelta;
using client_internal::kSoftmax;
using client_internal::Operation;
using client_internal::RegionState;
using State = std::shared_ptr<RegionState>;

absl::Cord View(const State& state, std::span<const std::byte> bytes) {
  return absl::MakeCordFromExternal({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                                    [state] {});
}

// Unset unless all of `bytes` lie in the region.
std::optional<size_t> OffsetOf(const RegionState& state, std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  const size_t offset =
      reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(state.memory.data());
  const size_t size = state.memory.size();
  return offset < size && bytes.size() <= size - offset ? std::optional(offset) : std::nullopt;
}

std::optional<size_t> OffsetOf(const RegionState& state, const absl::Cord& data) {
  const std::optional<std::string_view> flat = data.TryFlat();
  return flat ? OffsetOf(state, std::as_bytes(std::span(*flat))) : std::nullopt;
}

absl::StatusOr<std::span<std::byte>> PlaceIn(const State& state, google::protobuf::Message& request,
                                             std::span<std::byte> room) {
  if (!OffsetOf(*state, room))
    return absl::InvalidArgumentError("room is not a part of the region");
  ABSL_RETURN_IF_ERROR(state->CheckFree(room));
  ABSL_RETURN_IF_ERROR(EditData(request, [&](std::string_view name, absl::Cord& data) {
    if (const std::optional<size_t> offset = OffsetOf(*state, data)) {
      return state->CheckFree(state->memory.subspan(*offset, data.size()));
    }
    if (data.size() > room.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          name, " has ", data.size(), " bytes, but only ", room.size(), " are left of the room"));
    }
    client_internal::CopyToRegion(data, room.data());
    data = View(state, room.first(data.size()));
    room = room.subspan(std::min(AlignedInRegion(data.size()), room.size()));
    return absl::OkStatus();
  }));
  return room;
}

// Leaves `shared.call` with offsets in place of its data.
absl::Status Describe(const State& state, std::span<std::byte> room, v1::SharedCall& shared) {
  ABSL_ASSIGN_OR_RETURN(room, PlaceIn(state, *shared.mutable_call(), room));
  shared.set_region(state->id);
  shared.set_reply_offset(OffsetOf(*state, room).value_or(0));
  shared.set_reply_bytes(room.size());
  return EditData(*shared.mutable_call(), [&](std::string_view /*name*/, absl::Cord& data) {
    shared.add_input_offsets(OffsetOf(*state, data).value_or(0));
    shared.add_input_bytes(data.size());
    data.Clear();
    return absl::OkStatus();
  });
}

template <typename Request, typename Reply>
size_t BytesNeeded(const Operation<Request, Reply>& operation, Request request) {
  // Past any region, which the server then refuses by its size.
  constexpr double kOversized = 0x1p60;
  v1::Call call;
  *(call.*operation.request_in)() = std::move(request);
  auto bytes = static_cast<size_t>(std::clamp(client_internal::ReplyBytes(call), 1.0, kOversized));
  EditData(call, [&](std::string_view /*name*/, const absl::Cord& data) {
    bytes += AlignedInRegion(data.size());
    return absl::OkStatus();
  }).IgnoreError();
  return bytes;
}

template <typename Request, typename Reply>
CallHandle Start(const State& state, const Operation<Request, Reply>& operation, Request request,
                 std::span<std::byte> room, Callback<Reply> done, const CallOptions& options) {
  const auto messages = std::make_shared<std::pair<v1::SharedCall, v1::Result>>();
  *(messages->first.mutable_call()->*operation.request_in)() = std::move(request);
  absl::Status ready = Describe(state, room, messages->first);
  client_internal::Transport& transport = *state->transport;
  room = state->memory.subspan(messages->first.reply_offset(), messages->first.reply_bytes());
  auto ticket = transport.Open(options, [state, &operation, messages, room,
                                         done = std::move(done)](absl::Status status) mutable {
    if (status.ok()) {
      absl::Cord payload = View(state, room);
      status = client_internal::ScatterPayload(payload, messages->second);
    }
    if (!status.ok()) return done(status);
    done(std::move(*(messages->second.*operation.reply_in)()));
  });
  ready.Update(ticket.context->Check());
  if (ready.ok()) ready = state->Reserve(room);
  CallHandle handle = ticket.context->handle();
  if (ready.ok()) {
    transport.To(transport.address())
        .Unary("/attnd.v1.SharedMemory/Shared", messages->first, messages->second, *ticket.context,
               [state, room, ticket](absl::Status status) {
                 if (status.ok() || ticket.context->outcome_is_servers()) state->Release(room);
                 ticket.finish(std::move(status));
               });
  } else {
    client_internal::RunAfter(absl::ZeroDuration(),
                              [finish = ticket.finish, ready] { finish(ready); });
  }
  return handle;
}

}  // namespace

std::span<std::byte> Region::bytes() const { return state_->memory; }

size_t Region::BytesFor(v1::AttentionRequest request) {
  return BytesNeeded(kAttention, std::move(request));
}
size_t Region::BytesFor(v1::SoftmaxRequest request) {
  return BytesNeeded(kSoftmax, std::move(request));
}
size_t Region::BytesFor(v1::GatedDeltaRequest request) {
  return BytesNeeded(kGatedDelta, std::move(request));
}

absl::StatusOr<std::span<std::byte>> Region::Place(google::protobuf::Message& request,
                                                   std::span<std::byte> room) const {
  return PlaceIn(state_, request, room);
}

absl::StatusOr<v1::AttentionReply> Region::Attention(v1::AttentionRequest request,
                                                     std::span<std::byte> room,
                                                     const CallOptions& options) const {
  return Await<v1::AttentionReply>([&](Callback<v1::AttentionReply> done) {
    AttentionAsync(std::move(request), room, std::move(done), options);
  });
}

CallHandle Region::AttentionAsync(v1::AttentionRequest request, std::span<std::byte> room,
                                  Callback<v1::AttentionReply> done,
                                  const CallOptions& options) const {
  return Start(state_, kAttention, std::move(request), room, std::move(done), options);
}

absl::StatusOr<v1::SoftmaxReply> Region::Softmax(v1::SoftmaxRequest request,
                                                 std::span<std::byte> room,
                                                 const CallOptions& options) const {
  return Await<v1::SoftmaxReply>([&](Callback<v1::SoftmaxReply> done) {
    SoftmaxAsync(std::move(request), room, std::move(done), options);
  });
}

CallHandle Region::SoftmaxAsync(v1::SoftmaxRequest request, std::span<std::byte> room,
                                Callback<v1::SoftmaxReply> done, const CallOptions& options) const {
  return Start(state_, kSoftmax, std::move(request), room, std::move(done), options);
}

absl::StatusOr<v1::GatedDeltaReply> Region::GatedDelta(v1::GatedDeltaRequest request,
                                                       std::span<std::byte> room,
                                                       const CallOptions& options) const {
  return Await<v1::GatedDeltaReply>([&](Callback<v1::GatedDeltaReply> done) {
    GatedDeltaAsync(std::move(request), room, std::move(done), options);
  });
}

CallHandle Region::GatedDeltaAsync(v1::GatedDeltaRequest request, std::span<std::byte> room,
                                   Callback<v1::GatedDeltaReply> done,
                                   const CallOptions& options) const {
  return Start(state_, kGatedDelta, std::move(request), room, std::move(done), options);
}

}  // namespace attnd
