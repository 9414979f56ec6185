#ifndef ATTND_SERVER_OPS_COMMON_LAYER_TENSORS_H_
#define ATTND_SERVER_OPS_COMMON_LAYER_TENSORS_H_

#include <cstdint>

#include "server/ops/common/token_tensor.h"
#include "server/store/page_format.h"

namespace attnd::ops {

// Some tokens of a layer, in a payload.
struct LayerTensors {
  // From `start`. With `codes`, what is stored in 8 bits stays so.
  static LayerTensors Of(const store::KeyFormat& format, int32_t tokens, bool codes,
                         int64_t start = 0) {
    const auto next = [&](int32_t rows, int32_t size, bool coded) {
      const TokenTensor tensor = {.dtype = coded ? DType::kCodes : format.dtype,
                                  .tokens = rows,
                                  .heads = format.heads,
                                  .size = coded ? CodedHeadBytes(size) : size,
                                  .start = start};
      start = tensor.end();
      return tensor;
    };
    return {next(tokens, format.key_size, codes && format.coded_keys),
            next(format.latent ? 0 : tokens, format.value_size, codes && format.coded_values)};
  }

  TokenTensor k;
  // It has no tokens in a latent layer.
  TokenTensor v;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_LAYER_TENSORS_H_
