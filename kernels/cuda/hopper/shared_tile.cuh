#ifndef ATTND_KERNELS_CUDA_HOPPER_SHARED_TILE_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_SHARED_TILE_CUH_

#include <cstdint>

#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/hopper/tensor_map.h"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/integer_math.h"

namespace attnd::cuda {

// The most that a block can have.
inline constexpr int kMaxSharedBytes = 227 << 10;

inline constexpr int kLineBytes = 128;
// The swizzle permutes the 16-byte pieces of each line, in a pattern that repeats every 8 lines.
inline constexpr int kSwizzleBytes = 8 * kLineBytes;

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Where a box of a clipped map (tensor_map.h) starts.
struct ClippedBox {
  // For a box from `row`, of whose rows only the first `count` exist.
  __device__ ClippedBox(int head, int row, int count)
      : head(head), start(kClipRows - count), end(row + count) {}

  int head;
  int start;
  int end;
};

// A matrix of 16-bit elements in shared memory, as TMA writes it and the tensor cores
// read it: in panels of 64 columns, with one swizzled line for each row.
template <int kRows, int kColumns>
struct alignas(kSwizzleBytes) SharedTile {
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0);
  static constexpr int kPanels = CeilDiv(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kLineBytes;
  static constexpr int kPiecesPerLine = kLineBytes / sizeof(uint4);

  uint4 pieces[kPanels][kRows][kPiecesPerLine];

  // One thread starts copying a box that has some of the rows, from `first_row`, a multiple of 8.
  // `arrival` must already expect its bytes. A `multicast` goes to both blocks of a pair, and both
  // their barriers.
  __device__ void LoadRows(int first_row, const CUtensorMap& map, ClippedBox box, Barrier& arrival,
                           bool read_once = false, bool multicast = false) {
#define ATTND_LOAD(form, more, ...)                                                                \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" form  \
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]" more                                      \
               ";" ::"r"(SharedAddress(pieces[panel][first_row])),                                 \
               "l"(&map), "r"(panel * kPanelColumns), "r"(box.head), "r"(box.start), "r"(box.end), \
               "n"(kClipRows), "r"(arrival.address())__VA_OPT__(, ) __VA_ARGS__                    \
               : "memory")
    if (multicast) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) ATTND_LOAD(".multicast::cluster", ", 3");
    } else if (read_once) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        ATTND_LOAD(".L2::cache_hint", ", %8", "l"(EvictFirst()));
    } else {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) ATTND_LOAD("", "");
    }
#undef ATTND_LOAD
  }

  // Starts bringing such a box to L2.
  __device__ static void Prefetch(const CUtensorMap& map, ClippedBox box) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
          "r"(panel * kPanelColumns), "r"(box.head), "r"(box.start), "r"(box.end), "n"(kClipRows)
          : "memory");
    }
  }

  // Starts copying the tile out to such a box. Its thread must call AwaitStores.
  __device__ void Store(const CUtensorMap& map, ClippedBox box) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], "
          "[%6];" ::"l"(&map),
          "r"(panel * kPanelColumns), "r"(box.head), "r"(box.start), "r"(box.end), "n"(kClipRows),
          "r"(SharedAddress(pieces[panel]))
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  // The byte at which a column starts, before the swizzle.
  __device__ static constexpr int OffsetOf(int column) {
    return column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2;
  }

  // The 8 elements from `column`, which is a multiple of 8.
  __device__ uint4& Piece(unsigned row, unsigned column) {
    return pieces[column / kPanelColumns][row][(column / 8 ^ row) % kPiecesPerLine];
  }

  // Of the lane's piece of a 16 x 16 square, for ldmatrix and stmatrix. All squares of a row share
  // the arithmetic on `lane`.
  __device__ uint32_t SquareAddress(unsigned first_row, unsigned first_column,
                                    unsigned lane) const {
    const uint32_t own = SharedAddress(pieces) + (first_row + lane % 16) * kLineBytes +
                         (lane / 16 ^ lane % kPiecesPerLine) * uint32_t{sizeof(uint4)};
    return (own ^ first_column % kPanelColumns * 2) + first_column / kPanelColumns * kPanelBytes;
  }

  // By kThreads threads, from a multiple of 8 columns.
  template <int kThreads>
  __device__ void ZeroLinesFrom(int column, int thread) {
    const int piece = thread % kPiecesPerLine;
    if (8 * piece < column) return;
#pragma unroll 1
    for (int line = thread / kPiecesPerLine; line < kPanels * kRows;
         line += kThreads / kPiecesPerLine) {
      pieces[line / kRows][line % kRows][piece ^ line % kPiecesPerLine] = uint4{};
    }
  }

  __device__ void ZeroRow(int row) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int piece = 0; piece < kPiecesPerLine; ++piece) {
        // Neighbouring rows start at different pieces, and so in different banks.
        pieces[panel][row][piece ^ row % kPiecesPerLine] = uint4{};
      }
    }
  }
};

// Waits until this thread's stores have read their shared memory.
__device__ __forceinline__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_SHARED_TILE_CUH_
