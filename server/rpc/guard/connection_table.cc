#include "server/rpc/guard/connection_table.h"

#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "net/run_next.h"
#include "server/base/spin_then_lock.h"

namespace attnd::rpc {
namespace {

// Time for a handshake and a health check.
constexpr absl::Duration kExcessLifetime = absl::Seconds(2);

}  // namespace

std::shared_ptr<SocketObserver> ConnectionTable::Accept(Socket socket) {
  const std::scoped_lock lock(mutex_);
  if (detached_ || std::ssize(open_) - limit_ >= kMaxExcessSockets) return nullptr;
  const uint64_t id = socket.id;
  if (admitted() >= limit_) excess_[id] = absl::ZeroDuration();
  auto connection =
      std::make_shared<Connection>(std::move(socket), *admission_, *metrics_, timeouts_);
  open_.emplace(id, connection);
  // The other half is for those that are closing.
  if (std::ssize(excess_) > kMaxExcessSockets / 2) EvictOldest();
  const auto read_delay = [connection] { return connection->TakeReadDelay(); };
  const auto on_read = [connection](int64_t bytes) { connection->CountRead(bytes); };
  const auto on_closed = [connection, self = shared_from_this(), id] {
    connection->Detach();
    self->Remove(id);
  };
  return std::make_shared<SocketObserver>(SocketObserver{read_delay, on_read, on_closed});
}

std::shared_ptr<Connection> ConnectionTable::Find(uint64_t id) const {
  const auto lock = SpinThenLock(mutex_);
  const auto found = open_.find(id);
  return found == open_.end() ? nullptr : found->second;
}

absl::Status ConnectionTable::CheckAdmitted(uint64_t id) const {
  const auto lock = SpinThenLock(mutex_);
  if (!excess_.contains(id) && !evicted_.contains(id)) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the server is at its limit of ", limit_,
                                             " connections (--max-connections, or ulimit -Hn)"));
}

std::vector<std::shared_ptr<Connection>> ConnectionTable::All() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Connection>> all;
  all.reserve(open_.size());
  for (const auto& [id, connection] : open_) all.push_back(connection);
  return all;
}

void ConnectionTable::Sweep(absl::Duration elapsed) {
  for (const auto& connection : All()) connection->Sweep(elapsed);
  const std::scoped_lock lock(mutex_);
  for (auto& [id, age] : excess_) age += elapsed;
  while (!excess_.empty() && excess_.begin()->second >= kExcessLifetime) EvictOldest();
}

void ConnectionTable::Detach() {
  {
    const std::scoped_lock lock(mutex_);
    detached_ = true;
  }
  for (const auto& connection : All()) connection->Detach();
}

void ConnectionTable::Remove(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  open_.erase(id);
  excess_.erase(id);
  evicted_.erase(id);
  if (!excess_.empty() && admitted() < limit_) excess_.erase(excess_.begin());
}

int64_t ConnectionTable::admitted() const {
  return std::ssize(open_) - std::ssize(excess_) - std::ssize(evicted_);
}

void ConnectionTable::EvictOldest() {
  const uint64_t id = excess_.extract(excess_.begin()).key();
  evicted_.insert(id);
  net::RunSoon(open_.at(id)->socket().close);
}

}  // namespace attnd::rpc
