#ifndef ATTND_SERVER_RPC_SHARED_MAILBOX_H_
#define ATTND_SERVER_RPC_SHARED_MAILBOX_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "net/descriptor.h"
#include "server/rpc/guard/guard.h"
#include "server/rpc/guard/guarded_call.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::v1 {
struct Mailbox;
}  // namespace attnd::v1

namespace attnd::rpc {

// Carries the calls that are posted in one region, as shared_memory.proto describes. To the Guard
// it is a connection. Its own thread polls for calls while they come quickly from few callers. At
// other times the poller takes them. Whoever ends a job answers it.
//
// The caller may write any of the region at any time. So each word is read once, a call is copied
// before it is parsed, and nothing that the server has written there is read back.
class Mailbox {
 public:
  using Region = std::shared_ptr<const RegionTable::Region>;

  // It alone reads `socket`, and shuts it down when it ends.
  static absl::StatusOr<std::unique_ptr<Mailbox>> Start(
      Guard& guard, Region region, const std::shared_ptr<const Descriptor>& socket);
  // Cancels the call under way, and waits for it.
  ~Mailbox();

  // Whether it has let go of the region, and can be destroyed with no wait.
  bool ended() const { return ended_; }

 private:
  using Time = std::chrono::steady_clock::time_point;
  struct Call;

  Mailbox(Guard& guard, Region region, std::shared_ptr<const Descriptor> socket);

  void Serve();
  // Each of these five is false if the mailbox is to end.
  bool Poll();
  bool Sleep();
  bool TakeIfPosted();
  bool ReadSocket();
  bool Take(uint32_t number);
  // On the poller, until the thread may poll again or is to end. `wake` then says whether to go on.
  void TakeWhenRung(std::promise<bool> wake);
  absl::StatusOr<WholeCall> Admit(Call& call) const;
  void Answer(std::unique_ptr<Call> call, const absl::StatusOr<Outcome>& outcome);

  Guard& guard_;
  Region region_;
  v1::Mailbox& words_;
  const std::shared_ptr<const Descriptor> socket_;
  std::shared_ptr<SocketObserver> observer_;
  std::shared_ptr<Connection> connection_;
  uint32_t heard_ = 0;
  // The number of the last call.
  uint32_t taken_ = 0;
  std::weak_ptr<engine::Job> job_;
  // When a call was last taken or answered.
  std::atomic<Time> active_;
  std::atomic<bool> ended_ = false;

  std::mutex mutex_;
  std::condition_variable answered_;
  bool busy_ = false;

  std::thread thread_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SHARED_MAILBOX_H_
