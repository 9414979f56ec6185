#ifndef ATTND_SERVER_RPC_METRICS_ENDPOINT_H_
#define ATTND_SERVER_RPC_METRICS_ENDPOINT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/contexts/contexts.h"
#include "server/rpc/guard/guard.h"
#include "server/rpc/shared/region_table.h"

namespace attnd::rpc {

// Serves the metrics of a Guard and its Engine at /metrics over HTTP, until it is destroyed.
class MetricsEndpoint {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const std::string& address,
                                                                Guard& guard,
                                                                const RegionTable& regions,
                                                                contexts::Contexts& saved);
  virtual ~MetricsEndpoint() = default;

  // HOST:PORT, with the real port.
  virtual std::string address() const = 0;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_METRICS_ENDPOINT_H_
