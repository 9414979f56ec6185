#ifndef ATTND_SERVER_RPC_GUARD_CONNECTION_TABLE_H_
#define ATTND_SERVER_RPC_GUARD_CONNECTION_TABLE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/rpc/guard/connection.h"

namespace attnd::rpc {

// The open connections of one port. Past its limit, the newest few are accepted briefly, so that
// a health check is still answered and a caller learns why it is not served. Thread-safe.
class ConnectionTable : public std::enable_shared_from_this<ConnectionTable> {
 public:
  // It never has more sockets open than this above its limit.
  static constexpr int kMaxExcessSockets = 32;

  ConnectionTable(int limit, engine::Admission& admission, Metrics& metrics, Timeouts timeouts)
      : limit_(limit), admission_(&admission), metrics_(&metrics), timeouts_(timeouts) {}

  std::shared_ptr<SocketObserver> Accept(Socket socket);

  // Null if it has closed.
  std::shared_ptr<Connection> Find(uint64_t id) const;
  // An error if it is past the limit.
  absl::Status CheckAdmitted(uint64_t id) const;
  std::vector<std::shared_ptr<Connection>> All() const;

  // As Connection's.
  void Sweep(absl::Duration elapsed);
  void Detach();

 private:
  void Remove(uint64_t id);
  // These need mutex_.
  int64_t admitted() const;
  void EvictOldest();

  const int limit_;
  engine::Admission* admission_;
  Metrics* metrics_;
  const Timeouts timeouts_;

  mutable std::mutex mutex_;
  bool detached_ = false;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Connection>> open_;
  // Those of them that are past the limit, oldest first, with their ages.
  std::map<uint64_t, absl::Duration> excess_;
  // Those that were past it, and are closing.
  absl::flat_hash_set<uint64_t> evicted_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GUARD_CONNECTION_TABLE_H_
