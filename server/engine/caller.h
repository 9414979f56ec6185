// Who a request comes from, as far as limits and ownership need to know.
#ifndef ATTND_SERVER_ENGINE_CALLER_H_
#define ATTND_SERVER_ENGINE_CALLER_H_

#include <cstdint>

namespace attnd::engine {

struct Caller {
  // Which bearer token it showed, or 0 on a server that has none. Only that token can use the
  // caches that it opens.
  uint64_t token = 0;
  // What those caches count against: the token, or else the connection.
  uint64_t account = 0;
};

// Amounts of what all requests share.
struct Claim {
  int64_t bytes = 0;
  // These two are held only until the request has a slot.
  int64_t places = 0;
  int64_t microseconds = 0;
};

// What the requests of one connection have taken, so that it cannot starve the others.
struct Share {
  // These two belong to the Admission's lock.
  Claim held;
  int64_t arriving_bytes = 0;
  // The Batcher's: the earliest turn that its next job can have.
  double next_turn = 0;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CALLER_H_
