#ifndef ATTND_SERVER_RPC_SHARED_REGION_SOCKET_H_
#define ATTND_SERVER_RPC_SHARED_REGION_SOCKET_H_

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "net/descriptor.h"
#include "server/rpc/guard/guard.h"
#include "server/rpc/shared/mailbox.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::rpc {

// The Unix socket on which callers get regions, as shared_memory.proto describes. gRPC cannot pass
// a file descriptor, nor tell when a caller has gone.
class RegionSocket {
 public:
  // Half of them are for regions, and half for telling further callers why they get none.
  static constexpr int kMaxSockets = 2048;

  static absl::StatusOr<std::unique_ptr<RegionSocket>> Start(const std::string& path, int sockets,
                                                             Guard& guard, RegionTable& regions);
  // Removes the socket's file.
  ~RegionSocket();

 private:
  struct Caller {
    std::shared_ptr<const Descriptor> socket;
    absl::Time arrived;
    // Empty until it has asked.
    std::string region;
    std::unique_ptr<Mailbox> mailbox;
  };

  RegionSocket(std::string path, Descriptor listener, int sockets, Guard& guard,
               RegionTable& regions);

  void Serve();
  // False if the caller is to be dropped.
  bool Answer(Caller& caller);
  absl::StatusOr<RegionTable::Opened> Open(Caller& caller, std::string_view request);
  void Drop(Caller& caller);

  const std::string path_;
  const Descriptor listener_;
  const size_t max_regions_;
  Guard& guard_;
  RegionTable& regions_;
  std::vector<Caller> callers_;
  // Those whose callers have gone, while their last calls end.
  std::vector<std::unique_ptr<Mailbox>> ending_;
  std::thread thread_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SHARED_REGION_SOCKET_H_
