// Decoding with a cache on the server at ATTND_ADDRESS or 127.0.0.1:50051.
#include <iostream>

#include "absl/status/status_macros.h"
#include "attnd/client.h"

namespace {

// One token with one head of size 1. A q of 0 weighs all keys alike, so out is the mean value.
absl::Status Decode(attnd::Cache& cache, float value) {
  using attnd::v1::DTYPE_FLOAT32;
  attnd::v1::AttentionRequest request;
  *request.mutable_q() = attnd::TensorFromFloats(DTYPE_FLOAT32, {1, 1, 1}, {0});
  *request.mutable_k() = attnd::TensorFromFloats(DTYPE_FLOAT32, {1, 1, 1}, {1});
  *request.mutable_v() = attnd::TensorFromFloats(DTYPE_FLOAT32, {1, 1, 1}, {value});
  ABSL_ASSIGN_OR_RETURN(const auto reply, cache.Attention(/*layer=*/0, request));
  std::cout << attnd::TensorToFloats(reply.out()).value()[0] << ' ';
  return absl::OkStatus();
}

absl::Status Run() {
  attnd::Client client;
  ABSL_ASSIGN_OR_RETURN(attnd::Cache cache, client.OpenCache());
  for (const float value : {1, 2, 3}) ABSL_RETURN_IF_ERROR(Decode(cache, value));  // 1 1.5 2

  ABSL_ASSIGN_OR_RETURN(attnd::Cache branch, cache.Fork());
  ABSL_RETURN_IF_ERROR(Decode(branch, 10));  // The mean of 1, 2, 3 and 10 is 4.

  ABSL_RETURN_IF_ERROR(cache.Truncate(1));
  ABSL_RETURN_IF_ERROR(Decode(cache, 9));  // The mean of 1 and 9 is 5.
  std::cout << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
