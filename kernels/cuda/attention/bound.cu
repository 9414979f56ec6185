// Finds the largest magnitudes in a sequence's q, k and v, if its mask has enough faint tiles to
// pay for reading them. TileWork then skips those tiles where that proves their weights to be 0.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/mask_grid.h"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct Arguments {
  AttentionBatch batch;
  TileShape tile;
  int32_t keys;
};

// Over this block's share of positions [begin, end) of all heads. A warp takes a page's worth of
// one head at a time, from `rows_of(head, position)`.
__device__ __forceinline__ void Bound(const AttentionTile& share, const KvView& view,
                                      KeyRange range, auto rows_of, uint32_t& bound) {
  const int row_pieces = HeadBytes(view.dtype, view.size) / 16;
  if (range.size() == 0) return;
  const int first_run = range.begin / kPageTokens;
  const int64_t runs = int64_t{CeilDiv(range.end, kPageTokens) - first_run} * view.heads;
  const bool halves = view.dtype != DType::kFloat32;
  uint32_t largest = 0;
  for (int64_t run = share.split * kWarps + FreshWarp(); run < runs;
       run += int64_t{share.first_query} * kWarps) {
    const int start = (first_run + static_cast<int>(run / view.heads)) * kPageTokens;
    const int first = max(start, range.begin);
    const int pieces = (min(start + kPageTokens, range.end) - first) * row_pieces;
    const HeadRows rows = rows_of(static_cast<int>(run % view.heads), first);
#pragma unroll 8
    for (int i = Lane(); i < pieces; i += kWarpSize) {
      const uint4 piece = __ldg(
          reinterpret_cast<const uint4*>(rows.From({0, i / row_pieces}).first) + i % row_pieces);
      const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
      for (const uint32_t word : words) {
        largest = halves ? __vmaxu2(largest, word & 0x7fff7fffU) : max(largest, word & 0x7fffffffU);
      }
    }
  }
  if (halves)
    largest = __float_as_uint(UnpackPair(view.dtype, max(largest >> 16, largest & 0xffffU)).x);
  largest = __reduce_max_sync(kAllLanes, largest);
  if (Lane() == 0) atomicMax(&bound, largest);
}

__global__ void __launch_bounds__(kThreads)
    BoundInputs(const __grid_constant__ Arguments arguments) {
  __shared__ uint32_t faint_tiles;
  __shared__ uint32_t highest_faint;
  const AttentionBatch& batch = arguments.batch;
  const AttentionShape& shape = batch.shape;
  if (threadIdx.x == 0) {
    faint_tiles = 0;
    highest_faint = UINT32_MAX;
  }
  AllowDependentLaunch();
  // The launch before this one writes only the classes and the bounds.
  const AttentionTile share = batch.tiles[blockIdx.x];
  const AttentionSequence sequence = batch.sequences[share.sequence];
  const MaskGrid grid = MaskGrid::Of(sequence, arguments.tile, arguments.keys);
  const int64_t tiles = grid.size() / grid.words * CeilDiv(sequence.kv_len, arguments.keys);
  const float min_faint_tiles = static_cast<float>(tiles) * BoundingCost(shape, sequence);
  __syncthreads();
  AwaitPreviousKernel();

  // Every block of the sequence comes to the same decision.
  for (int64_t word = threadIdx.x; word < grid.size(); word += kThreads) {
    const MaskClasses classes = sequence.mask_classes[word];
    if (classes.faint == 0) continue;
    atomicAdd(&faint_tiles, __popc(classes.faint));
    atomicMin(&highest_faint, classes.highest_faint);
  }
  __syncthreads();
  if (static_cast<float>(faint_tiles) <= min_faint_tiles) return;

  InputBounds& bounds = *sequence.input_bounds;
  if (share.split == 0 && threadIdx.x == 0) bounds.highest_faint = highest_faint;
  const KvView q = {.rows = static_cast<const std::byte*>(batch.q),
                    .heads = shape.q_heads,
                    .head_bytes = HeadBytes(shape.dtype, shape.key_size),
                    .size = shape.key_size,
                    .dtype = shape.dtype};
  const AttentionSequence queries = {.kv_row = sequence.q_row};
  Bound(
      share, q, {0, sequence.q_len},
      [&](int head, int query) { return queries.RowsOf(q, head, query); }, bounds.q);
  const auto bound_kept = [&](const KvView& view, uint32_t& bound) {
    Bound(
        share, view, {sequence.first_kept, sequence.kv_len},
        [&](int head, int key) { return sequence.RowsOf(view, head, key); }, bound);
  };
  bound_kept(batch.kv.keys, bounds.k);
  bound_kept(batch.kv.values, bounds.v);
}

}  // namespace

cudaError_t LaunchBoundInputs(const AttentionBatch& batch, TileShape tile, int32_t keys,
                              bool dependent, cudaStream_t stream) {
  return LaunchKernel(BoundInputs, {dim3(batch.tile_count), kThreads, 0, dependent}, stream,
                      Arguments{batch, tile, keys});
}

}  // namespace attnd::cuda
