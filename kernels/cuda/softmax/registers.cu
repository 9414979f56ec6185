// Softmax of rows that fit in registers: one read and one write.
//
// A row belongs to a few lanes, a warp or a whole block. Every thread asks for kVectorsInFlight
// vectors before it uses one: kSlots of a row, from as many rows as that takes.
#include <cstdint>
#include <utility>

#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/softmax/row.cuh"
#include "kernels/cuda/softmax/summary.cuh"

namespace attnd::cuda {
namespace {

// One thread's part of one row.
template <typename Place, int kSlots>
class Share {
 public:
  __device__ __forceinline__ Share(const SoftmaxPlan& plan, uint32_t line, uint32_t lines, int lane)
      : row_(plan.problem, min(line, lines - 1), line < lines ? plan.problem.shape.column : 0),
        run_{lane, plan.lanes, row_.vector_count()} {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      x_[slot] = run_.Has(slot) ? row_.vectors()[run_.At(slot)] : uint4{};
    }
    edge_ = row_.LoadEdge(row_.EdgeColumn(lane));
  }

  __device__ __forceinline__ void Finish() {
    const auto mask = row_.mask();
    const int edge_column = row_.EdgeColumn(run_.first);
    float scores[kSlots * Row<Place>::kSize];
    row_.Score(mask, run_, x_, scores);
    float edge = row_.EdgeScore(mask, edge_column, edge_);

    const Summary own = WeighOverLanes(scores, edge, run_.step);
    float factor = 0;
    if (kSlots == kVectorsInFlight && run_.step > kWarpSize) {
      const Summary whole = MergeWarps(own);
      factor = Weight(own.max, BaseOf(whole.max)) * OutScale(whole, row_.sink());
    } else {
      factor = OutScale(own, row_.sink());
    }
    row_.Store(run_, scores, factor);
    row_.StoreEdge(edge_column, edge * factor);
  }

 private:
  Row<Place> row_;
  Runs run_;
  uint4 x_[kSlots];
  float edge_;
};

template <typename Place, int kSlots, int... kRow>
__device__ __forceinline__ void RunRows(const SoftmaxLaunch::Entry& entry,
                                        std::integer_sequence<int, kRow...> /*rows*/) {
  const SoftmaxPlan& plan = entry.plan;
  const int lane_bits = plan.lanes > kWarpSize ? 30 : __ffs(plan.lanes) - 1;
  const int lane = static_cast<int>(threadIdx.x & ((1U << lane_bits) - 1));
  const uint32_t first =
      (blockIdx.x - entry.first_block) * plan.lines_per_block + (threadIdx.x >> lane_bits);
  const uint32_t step = plan.lines_per_block / sizeof...(kRow);
  Share<Place, kSlots> shares[] = {{plan, first + kRow * step, plan.lines, lane}...};
  (shares[kRow].Finish(), ...);
}

template <typename Place, int kSlots>
__global__ void __launch_bounds__(kMaxRegisterThreads, Place::kPlain ? 2 : 1)
    RegisterSoftmax(const __grid_constant__ SoftmaxLaunch launch) {
  RunRows<Place, kSlots>(launch.Find(blockIdx.x),
                         std::make_integer_sequence<int, kVectorsInFlight / kSlots>());
}

}  // namespace

cudaError_t LaunchRegisters(const SoftmaxLaunch& launch, cudaStream_t stream) {
  const SoftmaxVariant& variant = launch.variant();
  const auto kernel = WithPlace(variant, [&]<typename Place>(Place* /*kind*/) {
    if (variant.width == 1) return RegisterSoftmax<Place, 1>;
    return variant.width == 2 ? RegisterSoftmax<Place, 2> : RegisterSoftmax<Place, 4>;
  });
  kernel<<<launch.blocks, variant.threads, 0, stream>>>(launch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
