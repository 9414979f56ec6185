#ifndef ATTND_SERVER_OPS_BACKEND_H_
#define ATTND_SERVER_OPS_BACKEND_H_

#include <memory>
#include <utility>
#include <vector>

#include "server/engine/engine.h"
#include "server/store/store.h"

namespace attnd::ops {

// All of a server but its network.
struct Backend {
  Backend(const Limits& limits, const BatchLimits& batch_limits,
          std::vector<std::unique_ptr<Device>> owned, const Clock& clock)
      : devices(std::move(owned)),
        caches(limits, devices, clock),
        engine(limits, batch_limits, devices, clock) {}

  // Each outlives what uses it.
  const std::vector<std::unique_ptr<Device>> devices;
  store::CacheStore caches;
  engine::Engine engine;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_BACKEND_H_
