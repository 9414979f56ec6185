// Who a request comes from, as far as limits and ownership need to know.
#ifndef ATTND_SERVER_BASE_CALLER_H_
#define ATTND_SERVER_BASE_CALLER_H_

#include <cstdint>

namespace attnd {

struct Caller {
  // The owner of the bearer token that it showed, or 0 on a server that has none. Only that owner
  // can use the caches that it opens.
  uint64_t token = 0;
  // What those caches count against: the owner, or else the connection.
  uint64_t account = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_CALLER_H_
