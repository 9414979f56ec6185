#ifndef ATTND_KERNELS_CUDA_HOPPER_TENSOR_MAP_H_
#define ATTND_KERNELS_CUDA_HOPPER_TENSOR_MAP_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/pages.h"

namespace attnd::cuda {

// TMA moves 16-bit elements this many at a time, which is one swizzled 128-byte line.
inline constexpr int kPanelColumns = 64;

// A [rows, heads, size] tensor of 16-bit elements in device memory, `pitch` elements a head.
struct HeadTensor {
  const void* data;
  int32_t rows;
  int32_t heads;
  int32_t size;
  int32_t pitch;
};

struct Box {
  int32_t rows = 1;
  int32_t heads = 1;
  // A multiple of 8. With fewer, a copy leaves the rest of each line as it is, which takes half the
  // time that filling it with zeros does.
  int32_t columns = kPanelColumns;
};

// Describes `tensor` for copies of `box`. What lies outside it reads as zero, which pads a head up
// to a kernel's size at no cost. Each copy also says how many of its rows exist. The others read as
// zero and are not written, so a sequence can end anywhere.
//
// TMA clips only at the end of an axis. So a row is the sum of three axes. A copy starts kClipRows
// less its rows along the first, which has that length. The second adds the row at which it ends.
// The third takes kClipRows off again, with a stride that wraps around 2^64. Moving the tensor's
// start back instead would fault: TMA touches the start for a box that is wholly clipped.
inline constexpr int32_t kClipRows = 1 << 30;
cudaError_t MakeClippedMap(const HeadTensor& tensor, Box box, CUtensorMap& map);

// A clipped map of every page that `view` could have. A "head" is then the unit of the pool at
// which one starts, and a row is a token of its page.
cudaError_t MakePageMap(const KvView& view, int64_t pool_bytes, Box box, CUtensorMap& map);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_TENSOR_MAP_H_
