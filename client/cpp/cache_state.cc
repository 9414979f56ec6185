#include "client/cpp/cache_state.h"

#include <utility>

#include "absl/synchronization/notification.h"
#include "client/cpp/operations.h"
#include "net/run_next.h"

namespace attnd::client_internal {
namespace {

// How long the closing of an abandoned cache may take. Should it fail, the cache expires.
constexpr absl::Duration kCloseTimeout = absl::Seconds(1);
// Of a cache's id, those that name the server that opened it.
constexpr size_t kServerBytes = 8;

}  // namespace

CacheState::CacheState(std::shared_ptr<Transport> owner, const std::string& asked,
                       const v1::CacheInfo& info)
    : transport(std::move(owner)),
      draining(info.draining()),
      change(info.change()),
      place_{info.address().empty() ? asked : info.address(), info.id().substr(0, kServerBytes)} {
  name.set_id(info.id());
}

CacheState::CacheState(const CacheState& parent, const v1::CacheInfo& info)
    : CacheState(parent.transport, "", info) {
  place_ = parent.place();
}

CacheState::~CacheState() {
  if (closed) return;
  struct Closing {
    v1::CacheRequest request;
    v1::CloseCacheReply reply;
    absl::Notification ended;
  };
  const auto closing = std::make_shared<Closing>(name);
  transport->CallWithRetries(
      {.timeout = kCloseTimeout},
      [closing, &connection = transport->To(place_.address)](CallContext& context, Finish finish) {
        connection.Unary(kCloseCacheMethod, closing->request, closing->reply, context,
                         std::move(finish));
      },
      [closing](const absl::Status&) { closing->ended.Notify(); }, Transport::OnClose::kLetRun);
  // The Client's destructor waits for this call. Without that, the process might exit first.
  if (transport->closed()) net::RunBlocking([&] { closing->ended.WaitForNotification(); });
}

CachePlace CacheState::place() const {
  const std::scoped_lock lock(mutex_);
  return place_;
}

void CacheState::MoveTo(const CachePlace& place) {
  const std::scoped_lock lock(mutex_);
  if (place.server == place_.server) return;
  place_ = place;
  draining = false;
}

}  // namespace attnd::client_internal
