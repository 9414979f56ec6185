#ifndef ATTND_TESTS_KERNELS_SOFTMAX_CASE_H_
#define ATTND_TESTS_KERNELS_SOFTMAX_CASE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/softmax.h"
#include "tests/kernels/backend.h"
#include "tests/support/dice.h"

namespace attnd::testing {

inline constexpr std::array kAxes = {SoftmaxAxis::kBatch, SoftmaxAxis::kHead, SoftmaxAxis::kRow,
                                     SoftmaxAxis::kColumn};

inline std::string_view StrategyOf(const SoftmaxBackend& backend, const SoftmaxProblem& problem) {
  return OnlyKernel(backend).Plan(problem).value().kernels.front();
}

// How a tensor lies in its buffer, in elements. The default is dense and aligned.
struct Layout {
  // Outermost first.
  std::array<SoftmaxAxis, 4> order = kAxes;
  // The innermost stride, of either sign.
  int32_t step = 1;
  // Unused elements after each innermost run, and before the first.
  int32_t padding = 0;
  int32_t offset = 0;
};

// What a mask does about the elements that it rules out.
enum class Hiding : uint8_t {
  // It is false or -inf there, and x is NaN or zero.
  kOverNaN,
  kOverZeros,
  // It is the lowest finite value of its dtype, which is float32 or bfloat16.
  kLowestFloat,
};

struct MaskSpec {
  DType dtype = DType::kBool;
  SoftmaxIndex shape;
  Layout layout;
  Hiding hiding = Hiding::kOverNaN;
};

struct SoftmaxSpec {
  DType dtype = DType::kFloat32;
  SoftmaxIndex shape;
  SoftmaxAxis axis = SoftmaxAxis::kColumn;
  float scale = 1;
  float max_bias = 0;
  bool sinks = false;
  std::optional<MaskSpec> mask;
  Layout x;
  // None to work in place.
  std::optional<Layout> out = Layout{};
};

// A softmax of random values in host memory. Every byte that must not matter is NaN. Some lines
// are empty, and in some the first and last elements carry much of the weight, so that a sum that
// misses either is far off.
class SoftmaxCase {
 public:
  using Bytes = std::vector<std::byte>;

  SoftmaxCase(const SoftmaxSpec& spec, uint32_t seed);
  SoftmaxCase(SoftmaxCase&&) = default;
  SoftmaxCase& operator=(SoftmaxCase&&) = default;

  // Runs `cases` in one call, and returns the whole buffer that holds each one's out.
  static std::vector<Bytes> Run(const SoftmaxBackend& backend, std::span<const SoftmaxCase> cases);
  Bytes Run(const SoftmaxBackend& backend) const { return Run(backend, {this, 1}).front(); }

  // How `out` departs from the reference or was written between its elements. Empty if neither.
  std::string Fault(Bytes out) const;

  std::string Describe(const SoftmaxBackend& backend) const;

 private:
  // A buffer that ends with the tensor's last element.
  struct Tensor {
    Tensor() = default;
    Tensor(DType dtype, const SoftmaxIndex& shape, const Layout& layout);

    SoftmaxStrides strides;
    // Where the element with index 0 is, in bytes.
    int64_t origin = 0;
    Bytes bytes;
  };

  void DrawMask(const MaskSpec& spec, Dice& dice);
  void DrawX(Hiding hiding, Dice& dice);

  bool in_place_;
  Tensor x_;
  Tensor out_;
  Tensor mask_;
  std::vector<float> sinks_;
  // Its pointers are into the members above.
  SoftmaxProblem problem_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_SOFTMAX_CASE_H_
