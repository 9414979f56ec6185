#include "server/rpc/native/chunked_call.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "server/rpc/messages/operations.h"

namespace attnd::rpc {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;
// An upload has moved when this much more has come. A trickle could else hold its budget for ever.
constexpr int64_t kStrideBytes = int64_t{1} << 20;
constexpr uint32_t kMaxStreams = 16;

class ChunkedStream;

// The streams of one call. Stream 0 has its job, and a Chunked call has no other.
struct StreamGroup {
  struct Member {
    // Null before it has joined, and once it is ending.
    ChunkedStream* stream = nullptr;
    // Its share has come and it has no read pending, so whoever ends the upload must move it on.
    bool idle = false;
    // For the share of any but stream 0. It lasts as long as the job may hold that.
    std::unique_ptr<engine::Admission::Ticket> ticket;
  };

  // Where a stream's share of `bytes` begins.
  int64_t Start(int64_t bytes, size_t stream) const {
    return bytes * static_cast<int64_t>(stream) / std::ssize(members);
  }
  int64_t Share(int64_t bytes, size_t stream) const {
    return Start(bytes, stream + 1) - Start(bytes, stream);
  }

  uint64_t token = 0;
  int64_t payload_bytes = 0;
  std::mutex mutex;
  std::vector<Member> members;
  absl::Status failure;
};

// The Split calls that can be joined, by their go-ahead. Thread-safe.
class GroupTable {
 public:
  std::string Add(const std::shared_ptr<StreamGroup>& group) {
    std::string name(16, 0);
    ABSL_PCHECK(getentropy(name.data(), name.size()) == 0);
    const std::scoped_lock lock(mutex_);
    groups_.emplace(name, group);
    return name;
  }
  void Remove(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    groups_.erase(name);
  }
  // Null if there is none.
  std::shared_ptr<StreamGroup> Find(const std::string& name, uint64_t token) {
    const std::scoped_lock lock(mutex_);
    const auto found = groups_.find(name);
    return found != groups_.end() && found->second->token == token ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<StreamGroup>> groups_;
};

// Reads a header or a join, and then its share of the payload. The stream whose share comes last
// submits the job, and each writes its share of the reply.
class ChunkedStream final : public GuardedCall {
 public:
  // `table` is null for Chunked.
  ChunkedStream(const Arrival& arrival, GroupTable* table) : GuardedCall(arrival), table_(table) {}
  ~ChunkedStream() override {
    if (!name_.empty()) table_->Remove(name_);
  }

 private:
  void Begin() override { ReadFirst(Wait::kSmallRequest); }

  void OnRead(bool ok) override {
    if (const absl::Status status = ok ? Accept() : CheckComplete(); !status.ok()) {
      Fail(status);
    } else if (!ok) {
      Arrive();
    } else if (outgoing_.has_go_ahead()) {
      Write(outgoing_);
    } else {
      Read();
    }
  }

  absl::Status Accept() {
    v1::ChunkedRequest message;
    ABSL_RETURN_IF_ERROR(Parse(message));
    if (group_ == nullptr) {
      context().Await(Wait::kPayload);
      if (message.has_header()) return Admit(message);
      if (table_ == nullptr) return Invalid("the first message must be the header");
      if (message.has_join()) return Join(message.join());
      return Invalid("the first message must be the header or a join");
    }
    if (!message.has_chunk()) return Invalid("every message after the header must be a chunk");
    const int64_t strides = received() / kStrideBytes;
    payload_.Append(message.chunk());
    if (received() > expected()) return WrongLength("has at least ");
    if (received() / kStrideBytes > strides) {
      context().Await(Wait::kPayload);
      // Stream 0 holds the reply's room until all have come, and must not seem paused meanwhile.
      const std::scoped_lock lock(group_->mutex);
      if (ChunkedStream* first = group_->members[0].stream) first->context().Await(Wait::kPayload);
    }
    return context().connection().CountChunk(context(),
                                             static_cast<int64_t>(message.chunk().size()));
  }

  absl::Status Admit(const v1::ChunkedRequest& message) {
    const uint32_t streams = table_ != nullptr ? message.streams() : 1;
    if (streams < 1 || streams > kMaxStreams) {
      return Invalid("streams is ", streams, ", but must be from 1 to ", kMaxStreams);
    }
    ABSL_ASSIGN_OR_RETURN(DecodedCall call,
                          Decode(message.header(), backend(), result_, caller().token));
    for (size_t i = 0; i < call.data.size(); ++i) {
      if (call.data[i]->empty()) continue;
      return Invalid(call.operation.inputs[i].name,
                     " has data in the header, but a chunked call sends all data in chunks");
    }
    ABSL_ASSIGN_OR_RETURN(const auto job,
                          engine().Admit(std::move(call.operation), context().quota()));
    SetJob(job);
    group_ = std::make_shared<StreamGroup>();
    group_->token = caller().token;
    group_->payload_bytes = TotalBytes(job->operation.inputs);
    group_->members.resize(streams);
    group_->members[0].stream = this;
    // The others take room for their shares as they join, so one that never does holds none.
    job->ticket->Resize(job->ticket->bytes() - group_->payload_bytes + expected()).IgnoreError();
    context().connection().BeginUpload(context(), *job->ticket, expected());
    if (table_ != nullptr) outgoing_.set_go_ahead(name_ = table_->Add(group_));
    return absl::OkStatus();
  }

  absl::Status Join(const v1::Join& join) {
    const std::shared_ptr<StreamGroup> group = table_->Find(join.call(), caller().token);
    if (group == nullptr) {
      return absl::NotFoundError(
          "this server has no such call to join; has it ended, or has a balancer sent this stream "
          "to another server?");
    }
    const std::scoped_lock lock(group->mutex);
    ABSL_RETURN_IF_ERROR(group->failure);
    const size_t index = join.stream();
    if (index == 0 || index >= group->members.size() || group->members[index].ticket != nullptr) {
      return Invalid("join.stream is ", index, ", but must be from 1 to ",
                     group->members.size() - 1, ", and each may join once");
    }
    group_ = group;
    index_ = index;
    context().CountWithAnother();
    StreamGroup::Member& member = group->members[index];
    ABSL_ASSIGN_OR_RETURN(member.ticket,
                          engine().admission().Admit({.bytes = expected()}, context().quota()));
    member.stream = this;
    context().connection().BeginUpload(context(), *member.ticket, expected());
    return absl::OkStatus();
  }

  absl::Status CheckComplete() {
    // A cancellation also ends the reads.
    if (context().grpc_context().IsCancelled()) return absl::CancelledError();
    if (group_ == nullptr) return Invalid("the call ended before its header");
    if (received() != expected()) return WrongLength("ended after ");
    if (index_ == 0) return absl::OkStatus();
    context().Await(Wait::kNothing);
    return context().connection().EndUpload(context(), /*complete=*/true);
  }

  absl::Status WrongLength(std::string_view how) const {
    if (group_->members.size() > 1) {
      return Invalid("the payload of stream ", index_, " ", how, received(),
                     " bytes, but its share of ", group_->payload_bytes, " is ", expected());
    }
    const std::string parts = absl::StrJoin(job()->operation.inputs, ", ",
                                            [](std::string* text, const PayloadPart& part) {
                                              absl::StrAppend(text, part.name, " ", part.bytes);
                                            });
    return Invalid("the payload ", how, received(),
                   " bytes, but the header's shapes and dtypes need ", expected(), " (", parts,
                   ")");
  }

  void Arrive() {
    arrived_ = true;
    // Once it is idle, another thread may end this stream.
    const std::shared_ptr<StreamGroup> group = group_;
    std::unique_lock lock(group->mutex);
    if (!group->failure.ok() || context().grpc_context().IsCancelled()) {
      lock.unlock();
      return Fail(absl::CancelledError());
    }
    group->members[index_].idle = true;
    if (!std::ranges::all_of(group->members, &StreamGroup::Member::idle)) return;
    for (StreamGroup::Member& member : group->members) member.idle = false;
    lock.unlock();
    group->members[0].stream->Run();
  }

  // Of stream 0, which from here on has the others to itself.
  void Run() {
    const absl::Status room = context().connection().EndUpload(context(), /*complete=*/true);
    if (!room.ok()) return OnOutcome(room);
    for (const StreamGroup::Member& member : std::span(group_->members).subspan(1)) {
      payload_.Append(std::exchange(member.stream->payload_, {}));
      member.stream->SetJob(job());
    }
    Submit(std::move(payload_));
  }

  void OnAbandoned() override {
    if (!arrived_) return;
    std::unique_lock lock(group_->mutex);
    if (!std::exchange(group_->members[index_].idle, false)) return;
    lock.unlock();
    Fail(absl::CancelledError());
  }

  void OnPeerGone() override {
    replying_ ? End(absl::CancelledError()) : Fail(absl::CancelledError());
  }

  // Before the job is submitted. It ends the other streams too.
  void Fail(absl::Status status) {
    if (group_ == nullptr) return End(status);
    std::vector<ChunkedStream*> idle;
    std::unique_lock lock(group_->mutex);
    group_->members[index_].stream = nullptr;
    if (group_->failure.ok()) {
      group_->failure = context().ending();
      // The callers of the other streams have not cancelled them.
      group_->failure.Update(
          absl::IsCancelled(status)
              ? absl::UnavailableError(absl::StrCat("stream ", index_, " of the call was cut off"))
              : status);
    } else {
      status = group_->failure;
    }
    for (StreamGroup::Member& member : group_->members) {
      if (std::exchange(member.idle, false)) {
        idle.push_back(std::exchange(member.stream, nullptr));
      } else if (member.stream != nullptr) {
        CallContext& other = member.stream->context();
        other.connection().Interrupt(other, group_->failure);
      }
    }
    lock.unlock();
    for (ChunkedStream* other : idle) other->Discard(group_->failure);
    Discard(status);
  }

  void Discard(const absl::Status& status) {
    context().connection().EndUpload(context(), /*complete=*/false).IgnoreError();
    payload_.Clear();
    End(status);
  }

  void OnOutcome(const absl::StatusOr<Outcome>& outcome) override {
    if (outcome.ok()) Encode(job()->operation, *outcome, ReplyData::kOmitted, result_);
    // This one goes last, as it may then be gone.
    for (size_t i = group_->members.size(); i-- > 0;) {
      ChunkedStream& stream = *group_->members[i].stream;
      outcome.ok() ? stream.Reply(result_, outcome->payload) : stream.Discard(outcome.status());
    }
  }

  void Reply(const v1::Result& header, const absl::Cord& payload) {
    replying_ = true;
    const auto bytes = static_cast<int64_t>(payload.size());
    unsent_ = payload.Subcord(group_->Start(bytes, index_), group_->Share(bytes, index_));
    *outgoing_.mutable_header() = header;
    Write(outgoing_);
  }

  void OnWritten() override {
    outgoing_.Clear();
    if (!replying_) {
      context().Await(Wait::kPayload);
      return Read();
    }
    if (unsent_.empty()) return End(absl::OkStatus());
    const size_t bytes = std::min(kChunkBytes, unsent_.size());
    outgoing_.set_chunk(unsent_.Subcord(0, bytes));
    unsent_.RemovePrefix(bytes);
    Write(outgoing_);
  }

  int64_t received() const { return static_cast<int64_t>(payload_.size()); }
  int64_t expected() const { return group_->Share(group_->payload_bytes, index_); }

  GroupTable* table_;
  // Stream 0's.
  std::string name_;
  v1::Result result_;

  std::shared_ptr<StreamGroup> group_;
  size_t index_ = 0;
  // After it, OnAbandoned may read the two above.
  std::atomic<bool> arrived_ = false;
  absl::Cord payload_;
  bool replying_ = false;
  v1::ChunkedReply outgoing_;
  absl::Cord unsent_;
};

}  // namespace

void AddChunkedCalls(GuardedService& service) {
  service.AddStream("Chunked",
                    [](const Arrival& arrival) { return new ChunkedStream(arrival, nullptr); });
  service.AddStream("Split", [table = std::make_shared<GroupTable>()](const Arrival& arrival) {
    return new ChunkedStream(arrival, table.get());
  });
}

}  // namespace attnd::rpc
