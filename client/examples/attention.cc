// Causal attention over two sequences, on the server at ATTND_ADDRESS or 127.0.0.1:50051.
#include <iostream>
#include <vector>

#include "attnd/client.h"

int main() {
  using attnd::v1::DTYPE_FLOAT32;

  // Five tokens with one head of size 1. A q of 0 weighs all visible keys alike.
  attnd::v1::AttentionRequest request;
  *request.mutable_q() = attnd::TensorFromFloats(DTYPE_FLOAT32, {5, 1, 1}, {0, 0, 0, 0, 0});
  *request.mutable_k() = attnd::TensorFromFloats(DTYPE_FLOAT32, {5, 1, 1}, {1, 1, 1, 1, 1});
  *request.mutable_v() = attnd::TensorFromFloats(DTYPE_FLOAT32, {5, 1, 1}, {1, 2, 3, 10, 20});
  request.add_q_lens(3);
  request.add_q_lens(2);
  request.set_causal(true);

  attnd::Client client;
  const auto reply = client.Attention(request, {.timeout = absl::Seconds(10)});
  if (!reply.ok()) {
    std::cerr << reply.status() << '\n';
    return 1;
  }
  const std::vector<float> out = attnd::TensorToFloats(reply->out()).value();
  // Each sequence's running mean: 1 1.5 2 10 15
  for (const float value : out) std::cout << value << ' ';
  std::cout << "from " << reply->stats().device() << '\n';
}
