#ifndef ATTND_CLIENT_LOAD_NOISE_H_
#define ATTND_CLIENT_LOAD_NOISE_H_

#include <cstdint>
#include <map>
#include <random>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "attnd/v1/tensor.pb.h"
#include "kernels/dtype.h"

namespace attnd::load {

DType KernelDType(v1::DType dtype);

// Makes random tensors as views of a few long buffers, each from another place. So many different
// requests take the memory of one, and sending them copies nothing.
class Noise {
 public:
  enum class Values : uint8_t {
    // For a bool tensor, fair bits.
    kNormal,
    // Uniform in [-0.2, 0], and in [0, 1].
    kLogDecay,
    kFraction,
  };

  explicit Noise(uint64_t seed) : random_(seed) {}

  v1::Tensor Tensor(v1::DType dtype, absl::Span<const int64_t> shape,
                    Values values = Values::kNormal);
  // One flat piece.
  absl::Cord Bytes(v1::DType dtype, int64_t size, Values values = Values::kNormal);

  std::mt19937_64& random() { return random_; }

 private:
  absl::Cord Fill(v1::DType dtype, int64_t size, Values values);

  std::mt19937_64 random_;
  std::map<std::pair<v1::DType, Values>, absl::Cord> buffers_;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_NOISE_H_
