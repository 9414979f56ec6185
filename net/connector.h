#ifndef ATTND_NET_CONNECTOR_H_
#define ATTND_NET_CONNECTOR_H_

#include <memory>

#include "grpc/event_engine/event_engine.h"

namespace attnd::net {

// For a channel's GRPC_ARG_EVENT_ENGINE. Its connections are SocketEndpoints.
const std::shared_ptr<grpc_event_engine::experimental::EventEngine>& ConnectingEngine();

}  // namespace attnd::net

#endif  // ATTND_NET_CONNECTOR_H_
