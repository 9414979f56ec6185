// Draws random requests of a complete kind.
#ifndef ATTND_CLIENT_LOAD_REQUESTS_H_
#define ATTND_CLIENT_LOAD_REQUESTS_H_

#include <cstdint>

#include "attnd/v1/attnd.pb.h"
#include "client/load/noise.h"
#include "client/load/workload.pb.h"

namespace attnd::load {

template <typename Request>
struct Drawn {
  Request request;
  // For a softmax, its rows in one head.
  int64_t tokens = 0;
  // Of its tensors.
  int64_t bytes = 0;
};

// All are packed.
Drawn<v1::AttentionRequest> DrawAttention(const Kind& kind, Noise& noise);
Drawn<v1::SoftmaxRequest> DrawSoftmax(const Kind& kind, Noise& noise);
Drawn<v1::GatedDeltaRequest> DrawGatedDelta(const Kind& kind, Noise& noise);

// For decode: what a cache starts with, and a step of one token.
v1::WriteCacheRequest DrawContext(const Kind& kind, Noise& noise);
Drawn<v1::AttentionRequest> DrawStep(const Kind& kind, Noise& noise);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_REQUESTS_H_
