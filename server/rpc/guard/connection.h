#ifndef ATTND_SERVER_RPC_GUARD_CONNECTION_H_
#define ATTND_SERVER_RPC_GUARD_CONNECTION_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/engine/admission.h"
#include "server/rpc/guard/metrics.h"
#include "server/rpc/guard/open_call.h"
#include "server/rpc/net/observer.h"

namespace attnd::rpc {

struct Timeouts {
  absl::Duration stall;
  absl::Duration idle_stream;
};

// One socket's calls, and the bytes that it has sent and gRPC holds. Thread-safe.
//
// gRPC delivers a message only once it is complete, so what it buffers is estimated: the bytes read
// from the socket, less the messages delivered. These pending bytes count as in flight. Bytes that
// gRPC has discarded, of a call that ended early, look the same, and stop counting once no open
// call can have sent them.
//
// Uploads of unknown size grow together, so if all went on when room ran out, none would finish.
// The connection is then crowded for a while: an upload goes on, or begins, only if it can be
// assured of room for the largest message.
class Connection {
 public:
  Connection(Socket socket, engine::Admission& admission, Metrics& metrics, Timeouts timeouts);

  const Socket& socket() const { return socket_; }
  engine::ConnectionQuota& quota() { return quota_; }

  void Add(OpenCall& call);
  void Remove(OpenCall& call);
  int64_t calls() const;

  // If the budget has no room for them, ends the calls that they may belong to.
  void CountRead(int64_t bytes);
  // How long the socket's next read should wait.
  absl::Duration TakeReadDelay();
  // Before the read of the message that begins a request. An error must end the call unread.
  absl::Status BeginRequest(OpenCall& call, Wait wait);
  // After every read, with 0 if it failed.
  void CountMessage(OpenCall& call, int64_t bytes);
  // A call has failed, so gRPC may discard some of what it sent.
  void NoteAbort();
  // Before a call's job is submitted. False if it has been ended, and so must change nothing.
  bool StopWaiting(OpenCall& call);

  // Between these two, a payload of `bytes` comes in chunks, and `ticket` has room for it and its
  // reply. If it pauses, it keeps only what has come, and must find room for the rest again.
  void BeginUpload(OpenCall& call, engine::Admission::Ticket& ticket, int64_t bytes);
  absl::Status CountChunk(OpenCall& call, int64_t bytes);
  // Does nothing if there is no upload.
  absl::Status EndUpload(OpenCall& call, bool complete);

  // To be called periodically, with the time since the last call. Ends the calls that have stalled.
  void Sweep(absl::Duration elapsed);
  // Each gives the peer this error soon, whatever the call is doing.
  void Interrupt(OpenCall& call, const absl::Status& status);
  void EndAll(const absl::Status& status);
  void EndIdleStreams(const absl::Status& status);
  // Releases its bytes and stops counting. The Admission may then be destroyed.
  void Detach();

 private:
  // These need mutex_.
  absl::Status Charge();
  void SetPending(int64_t bytes);
  static void End(OpenCall& call, const absl::Status& status);
  void Refuse(const absl::Status& status);
  void AssureOldest();
  void Assure(OpenCall& call, bool assured);
  void CheckWait(OpenCall& call, absl::Duration elapsed);
  void CheckPending(absl::Duration elapsed);
  void EndStalledMessages();
  void BeginPeriod();
  void Reserve(OpenCall& call, int64_t bytes);
  bool discarding() const;

  const Socket socket_;
  Metrics* metrics_;
  const Timeouts timeouts_;
  engine::ConnectionQuota quota_;
  // An upload has been refused, and there was no other call to delay.
  std::atomic<bool> backs_off_ = false;

  mutable std::mutex mutex_;
  engine::Admission* admission_;
  absl::flat_hash_set<OpenCall*> calls_;
  uint64_t last_number_ = 0;
  // Since the last call ended, if there has been one.
  std::optional<absl::Duration> quiet_;
  // For how long it has had bytes pending and no call.
  absl::Duration unclaimed_;
  int64_t pending_ = 0;
  engine::Arriving charged_;
  // The sum of the calls' reserved_bytes.
  int64_t reserved_ = 0;
  // How many calls are assured of room, which they are only while this time is positive.
  int64_t assured_ = 0;
  absl::Duration crowded_for_;
  // The least that has been pending in a period, at whose end those bytes stop counting.
  int64_t min_pending_ = 0;
  absl::Duration period_;
  bool aborted_ = false;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_CONNECTION_H_
