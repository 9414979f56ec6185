#ifndef ATTND_SERVER_RPC_OPEN_STORE_H_
#define ATTND_SERVER_RPC_OPEN_STORE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/contexts/object_store.h"
#include "server/contexts/s3/store.h"

namespace attnd {

// The store that --data names. "none" is an empty one that cannot be written.
absl::StatusOr<std::shared_ptr<contexts::ObjectStore>> OpenStore(
    const std::string& data, const contexts::s3::Timing& timing);

}  // namespace attnd

#endif  // ATTND_SERVER_RPC_OPEN_STORE_H_
