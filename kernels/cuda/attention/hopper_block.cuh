// What the warps of a block of the Hopper attention kernel share.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_BLOCK_CUH_

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/staged_bias.cuh"
#include "kernels/cuda/attention/staged_bits.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace attnd::cuda {

struct HopperArguments {
  CUtensorMap q;
  CUtensorMap out;
  TmaLoader k;
  TmaLoader v;
  AttentionBatch batch;
  TilePacking tile;
  // Of a tile, those that one block has.
  int32_t block_queries;
  int32_t q_bytes;
  // Whether keys and values are read with EvictFirst.
  bool reads_keys_once;
  // Whether two blocks share each tile's rows, and the loading of its keys and values.
  bool paired;
  // Whether q, and k and v too, are so small that fetching all of them can start before any tile
  // is planned.
  bool prefetches_queries;
  bool prefetches_keys;
  // The tiles of a last wave that would leave most blocks idle are cut into strips, one for each
  // warpgroup's rows. Blocks claim the whole tiles and then the strips.
  uint32_t whole_tiles;
  uint32_t claims;
  // The blocks, or pairs, that were launched.
  uint32_t workers;
  // Where blocks share multiprocessors, the number of those.
  uint32_t multiprocessors;
};

// TileWork::rows, when no tiles are left.
inline constexpr int32_t kNoWork = -1;

// Shared memory.
template <DType kDType, TileSizes kSizes>
struct HopperBlock {
  static constexpr int kKeys = kSizes.keys;
  static constexpr int kRowGroups = kSizes.rows / kWarpgroupRows;
  // One warpgroup then finds the weights, and two more have half of the output each. K and V go
  // through one ring, where a tile of K can serve as its own V.
  static constexpr bool kWide = kSizes.column_groups() == 2;
  static constexpr int kMathGroups = kWide ? 3 : kRowGroups;
  static constexpr int kMathWarps = kMathGroups * kWarpgroupSize / kWarpSize;
  static constexpr int kThreads = (1 + kMathGroups) * kWarpgroupSize;
  // What the block starts with, redistributed in multiples of 8.
  static constexpr int kRegisters = 65536 / kSizes.blocks / kThreads / 8 * 8 * (1 + kMathGroups);
  // More than the least where the math warps can spare them.
  static constexpr int kSpareRegisters = kSizes.blocks == 1 ? 16 : 32;
  static constexpr int kMinProducerRegisters =
      24 + (kKeys <= 64 && kRegisters >= 256 && !kWide ? kSpareRegisters : 0);
  static constexpr int kMathRegisters = (kRegisters - kMinProducerRegisters) / kMathGroups / 8 * 8;
  static constexpr int kProducerRegisters = kRegisters - kMathGroups * kMathRegisters;
  static constexpr bool kShort = kSizes.blocks > 1;
  // In registers, which saves a fifth of the tensor cores' reads of shared memory.
  static constexpr bool kHoldsQueries =
      kSizes.key_size + kSizes.value_size <= 320 && kMathGroups <= 2;
  // Larger heads leave no room for these, and their products hide the time that they would save.
  static constexpr bool kStagesOut = kSizes.key_size <= 128;
  static constexpr bool kStagesBias = kStagesOut && kKeys == 128;
  static constexpr bool kStagesBits = kKeys == StagedBits::kKeys;
  static constexpr int kWorkStages = 3;
  static constexpr int kQueryStages = kSizes.key_size == 64 ? 2 : 1;
  // Even, so that in a shared ring each stage has one writer, who cannot be a phase ahead.
  static constexpr int kKeyStages = kWide ? 4 : 2;
  using Bias = StagedBias<kDType, kKeys>;

  using Values = SharedTile<kKeys, kSizes.value_size>;

  // What a copy fills of each line, for heads of some size.
  ATTND_HOST_DEVICE static constexpr int BoxColumns(int size) {
    return kSizes.key_size == kPanelColumns ? RoundUp(size, 8) : kPanelColumns;
  }

  // Most kernels have code for only one of these, which saves them registers.
  __device__ static bool Paired(const HopperArguments& arguments) {
    return !kShort && arguments.paired;
  }

  __device__ static bool ReadsKeysOnce(const HopperArguments& arguments) {
    return (kShort || kWide) && arguments.reads_keys_once;
  }

  __device__ Values& ValuesAt(uint32_t item) {
    if constexpr (kWide) {
      return reinterpret_cast<Values&>(k[k_ring.Stage(item)]);
    } else {
      return v[v_ring.Stage(item)];
    }
  }
  __device__ auto& ValueRing() { return kWide ? k_ring : v_ring; }
  __device__ static bool KeysAreValues(const HopperArguments& arguments) {
    return kWide && arguments.batch.shape.format.values_alias_keys;
  }
  // From one tile of K, or of V, to the next in its ring. The first V is at this less 1.
  __device__ static uint32_t RingStep(const HopperArguments& arguments) {
    return kWide && !KeysAreValues(arguments) ? 2 : 1;
  }

  __device__ TileWork& Work(uint32_t item) { return work[item % kWorkStages]; }

  SharedTile<kSizes.rows, kSizes.key_size> q[kQueryStages];
  SharedTile<kKeys, kSizes.key_size> k[kKeyStages];
  union {
    std::conditional_t<kWide, std::byte, Values> v[kKeyStages];
    // The two slots of a HandOver, side by side. Each has a `shrink` for every four threads.
    std::conditional_t<kWide, SharedTile<kSizes.rows, 2 * kKeys>, std::byte> weights;
  };
  std::conditional_t<kStagesOut, SharedTile<kSizes.rows, kSizes.value_size>, std::byte> out;
  union {
    std::conditional_t<kStagesBias, Bias, std::byte> bias;
    std::conditional_t<kStagesBits, StagedBits, std::byte> bits[kKeyStages];
  } masks[kMathWarps];
  RowOptions row_options[4 * kRowGroups][16];
  std::conditional_t<kWide, float2[2][kWarpgroupSize / 4], std::byte> shrink;
  TileWork work[kWorkStages];
  // What the first block of a pair has sent the second.
  uint32_t claim;
  // The next to be planned.
  alignas(16) AttentionTile tile;
  // Each comes with its tile of K.
  KeyStep steps[kKeyStages];
  Ring<kWorkStages> work_ring;
  Ring<kQueryStages> q_ring;
  Ring<kKeyStages> k_ring;
  Ring<kKeyStages> v_ring;
  Ring<1> out_ring;
  Barrier next_wanted;
  // In a pair, the first block's says that the second is ready for a claim, and the second's that
  // the claim has come.
  Barrier claim_passed;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_BLOCK_CUH_
