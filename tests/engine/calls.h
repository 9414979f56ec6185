#ifndef ATTND_TESTS_ENGINE_CALLS_H_
#define ATTND_TESTS_ENGINE_CALLS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "server/ops/attention/operation.h"
#include "server/ops/gated_delta/operation.h"
#include "server/ops/softmax/operation.h"

namespace attnd::ops {

using engine::Operation;

// One packed float32 sequence that attends to itself.
inline AttentionHeader SelfAttention(int64_t tokens, int64_t heads = 2, int64_t size = 8) {
  const TensorSpec spec{DType::kFloat32, {tokens, heads, size}};
  return {.q = spec, .k = spec, .v = spec};
}

inline Operation OperationOf(AttentionHeader header) {
  return MakeAttention(std::move(header), Limits()).value();
}

// Packed float32 sequences. With random payloads, only l2norm keeps the state bounded.
inline Operation GatedDeltaOf(std::vector<int32_t> lens, bool verify = false) {
  const TensorSpec spec{DType::kFloat32, {std::reduce(lens.begin(), lens.end()), 2, 8}};
  return MakeGatedDelta({.q = spec,
                         .k = spec,
                         .v = spec,
                         .options = {.lens = std::move(lens), .l2norm = true, .verify = verify}},
                        Limits())
      .value();
}

inline Operation SoftmaxOf(std::vector<int64_t> shape, int32_t axis = -1, bool verify = false) {
  return MakeSoftmax({.x = {DType::kFloat32, std::move(shape)},
                      .options = {.axis = axis, .verify = verify}},
                     Limits())
      .value();
}

// The same bytes in chunks of `size`, as they come from gRPC.
inline absl::Cord Fragmented(const std::string& bytes, size_t size) {
  absl::Cord cord;
  for (size_t at = 0; at < bytes.size(); at += size) {
    auto chunk = std::make_shared<std::string>(bytes.substr(at, size));
    cord.Append(absl::MakeCordFromExternal(*chunk, [chunk] {}));
  }
  return cord;
}

// Unit-normal floats and random bits. A list of masks must be of bools.
inline absl::Cord RandomPayload(const Operation& operation, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::string payload;
  for (const PayloadPart& part : operation.inputs) {
    const DType dtype = part.spec ? part.spec->dtype : DType::kBool;
    std::string bytes(part.bytes, 0);
    if (dtype == DType::kBool) {
      for (char& byte : bytes) byte = static_cast<char>(random());
    } else {
      for (int64_t i = 0; i < part.bytes * 8 / BitsPerElement(dtype); ++i) {
        StoreFloat(dtype, bytes.data(), i, normal(random));
      }
    }
    payload += bytes;
  }
  // Cord merges chunks of under 512 bytes.
  return Fragmented(payload, 523);
}

}  // namespace attnd::ops

#endif  // ATTND_TESTS_ENGINE_CALLS_H_
