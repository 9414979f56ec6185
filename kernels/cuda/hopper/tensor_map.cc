#include "kernels/cuda/hopper/tensor_map.h"

#include <array>

namespace attnd::cuda {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Looked up at run time, so that the same binary starts on a machine without the driver.
Encode FindEncode() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                   cudaEnableDefault);
  return reinterpret_cast<Encode>(function);
}

cudaError_t MakeMap(const HeadTensor& tensor, cuuint64_t head_bytes, cuuint64_t row_bytes,
                    Box extent, CUtensorMap& map) {
  static const Encode encode = FindEncode();
  if (encode == nullptr) return cudaErrorSymbolNotFound;

  const auto rows = static_cast<cuuint64_t>(tensor.rows);
  const std::array<cuuint64_t, 5> sizes = {static_cast<cuuint64_t>(tensor.size),
                                           static_cast<cuuint64_t>(tensor.heads), kClipRows,
                                           rows + 1, kClipRows + 1};
  constexpr cuuint64_t kWrap = UINT64_MAX / kClipRows + 1;
  const std::array strides = {head_bytes, row_bytes, row_bytes, kWrap - row_bytes};
  const std::array<cuuint32_t, 5> box = {static_cast<cuuint32_t>(extent.columns),
                                         static_cast<cuuint32_t>(extent.heads),
                                         static_cast<cuuint32_t>(extent.rows), 1, 1};
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(tensor.data),
             sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t MakeClippedMap(const HeadTensor& tensor, Box box, CUtensorMap& map) {
  const cuuint64_t head_bytes = tensor.pitch * sizeof(uint16_t);
  return MakeMap(tensor, head_bytes, head_bytes * tensor.heads, box, map);
}

cudaError_t MakePageMap(const KvView& view, int64_t pool_bytes, Box box, CUtensorMap& map) {
  const auto units = static_cast<int32_t>(pool_bytes / kPoolUnit);
  return MakeMap({view.pages, kPageTokens, units, view.size, view.head_bytes / 2}, kPoolUnit,
                 view.head_bytes, box, map);
}

}  // namespace attnd::cuda
