// The kernels behind a C interface, so that library.py can run them beside PyTorch's.
#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention_schedule.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/gated_delta.h"
#include "kernels/cpu/softmax.h"
#include "kernels/gated_delta_schedule.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/softmax.h"

#ifdef ATTND_CUDA
#include "kernels/cuda/attention.h"
#include "kernels/cuda/gated_delta.h"
#include "kernels/cuda/softmax.h"
#endif

namespace attnd {
namespace {

// The kernels that a server would use on one device.
struct Kernels {
  explicit Kernels(int threads)
      : pool(threads), cpu_attention(pool), cpu_softmax(pool), cpu_gated_delta(pool) {}

  const AttentionKernel& For([[maybe_unused]] const AttentionShape& shape,
                             [[maybe_unused]] const AttentionExtent& extent) const {
#ifdef ATTND_CUDA
    if (cuda_attention) return cuda_attention->For(shape, extent);
#endif
    return cpu_attention;
  }

  const SoftmaxKernel& Softmax() const {
#ifdef ATTND_CUDA
    if (cuda_softmax) return *cuda_softmax;
#endif
    return cpu_softmax;
  }

  const GatedDeltaKernel& For([[maybe_unused]] const GatedDeltaShape& shape,
                              [[maybe_unused]] std::span<const int32_t> lengths) const {
#ifdef ATTND_CUDA
    if (cuda_gated_delta) return cuda_gated_delta->For(shape, lengths);
#endif
    return cpu_gated_delta;
  }

  cpu::ThreadPool pool;
  cpu::Attention cpu_attention;
  cpu::Softmax cpu_softmax;
  cpu::GatedDelta cpu_gated_delta;
#ifdef ATTND_CUDA
  std::optional<cuda::AttentionKernels> cuda_attention;
  std::optional<cuda::Softmax> cuda_softmax;
  std::optional<cuda::GatedDeltaKernels> cuda_gated_delta;
#endif
  // What the latest call returned pointers into.
  std::string text;
  AttentionSchedule schedule;
  GatedDeltaSchedule delta_schedule;
};

const char* ErrorText(Kernels& kernels, const absl::Status& status) {
  kernels.text = status.message();
  return status.ok() ? nullptr : kernels.text.c_str();
}

// Of attention or the gated delta rule.
struct PlanView {
  const void* kernel;
  const char* name;
  const void* tiles;
  int64_t tile_count;
  int64_t tile_bytes;
  const void* launches;
  int64_t launch_count;

  static PlanView Of(const void* kernel, const std::string& name, const auto& schedule) {
    return {kernel,
            name.c_str(),
            schedule.tiles.data(),
            std::ssize(schedule.tiles),
            sizeof(schedule.tiles[0]),
            schedule.launches.data(),
            std::ssize(schedule.launches)};
  }
};

}  // namespace

// Unless it says otherwise, a function that returns text returns null, or why it failed.
extern "C" {

// Lets the caller check its copies of these structures.
void AttndSizes(int64_t* sizes) {
  std::ranges::copy(
      std::array{sizeof(AttentionSequence), sizeof(AttentionBatch), sizeof(SoftmaxProblem),
                 sizeof(GatedDeltaSequence), sizeof(GatedDeltaBatch)},
      sizes);
}

void* AttndOpen(int threads) { return new Kernels(threads); }

void AttndClose(void* kernels) { delete static_cast<Kernels*>(kernels); }

// The kernels take the GPU to have no more shared memory or capability than is given here, and no
// clusters if `cluster_blocks` is 1.
const char* AttndUseGpu([[maybe_unused]] void* handle, [[maybe_unused]] int ordinal,
                        [[maybe_unused]] int shared_bytes, [[maybe_unused]] int cluster_blocks,
                        [[maybe_unused]] int capability) {
#ifdef ATTND_CUDA
  Kernels& kernels = *static_cast<Kernels*>(handle);
  absl::StatusOr<cuda::Gpu> gpu = cuda::SelectGpu(ordinal);
  if (!gpu.ok()) return ErrorText(kernels, gpu.status());
  gpu->shared_bytes = std::min(gpu->shared_bytes, shared_bytes);
  gpu->cluster_blocks = std::min(gpu->cluster_blocks, cluster_blocks);
  gpu->capability = std::min(gpu->capability, capability);
  kernels.cuda_attention.emplace(*gpu);
  kernels.cuda_softmax.emplace(*gpu);
  kernels.cuda_gated_delta.emplace(*gpu);
  return nullptr;
#else
  return "this library was built without CUDA";
#endif
}

// Takes the sequences as one request, sets their split_keys, and gives each one's bytes of parts
// and then each one's bytes of mask classes.
void AttndPlanAttention(void* handle, const AttentionShape* shape, AttentionSequence* sequences,
                        int count, int64_t* scratch_bytes, PlanView* view) {
  Kernels& kernels = *static_cast<Kernels*>(handle);
  AttentionExtent extent;
  for (const AttentionSequence& sequence : std::span(sequences, count)) extent.Add(sequence);
  const AttentionKernel& kernel = kernels.For(*shape, extent);
  const AttentionTraits traits = kernel.Traits(*shape);
  for (int i = 0; i < count; ++i) {
    sequences[i].split_keys = SplitKeysFor(*shape, traits, sequences[i]);
    scratch_bytes[i] = PartBytes(*shape, sequences[i]);
    scratch_bytes[count + i] = MaskClassBytes(traits, sequences[i]);
  }
  kernels.text = kernel.name();
  kernels.schedule = ScheduleAttention(*shape, traits, std::span(sequences, count));
  *view = PlanView::Of(&kernel, kernels.text, kernels.schedule);
}

const char* AttndRunAttention(void* handle, const AttentionKernel* kernel,
                              const AttentionBatch* batch, void* stream) {
  return ErrorText(*static_cast<Kernels*>(handle), kernel->Run(*batch, stream));
}

double AttndReferenceRow(const AttentionBatch* batch, int sequence, int query, int head,
                         double* out) {
  return reference::AttendRow(*batch, batch->sequences[sequence], query, head,
                              std::span(out, batch->shape.value_size));
}

// Returns the strategy.
const char* AttndPlanSoftmax(void* handle, const SoftmaxProblem* problem, int64_t* scratch_bytes) {
  Kernels& kernels = *static_cast<Kernels*>(handle);
  const SoftmaxTraits traits = kernels.Softmax().Traits(*problem);
  *scratch_bytes = traits.scratch_bytes;
  kernels.text = traits.strategy;
  return kernels.text.c_str();
}

const char* AttndRunSoftmax(void* handle, const SoftmaxProblem* problem, void* scratch,
                            void* stream) {
  Kernels& kernels = *static_cast<Kernels*>(handle);
  return ErrorText(kernels, kernels.Softmax().Run({problem, 1}, scratch, stream));
}

// `out` is [line_count, line_length].
void AttndReferenceSoftmax(const SoftmaxProblem* problem, double* out) {
  const size_t length = problem->line_length();
  for (uint32_t line = 0; line < problem->line_count(); ++line) {
    reference::SoftmaxLine(*problem, line, {out + line * length, length});
  }
}

// Takes the sequences as one request, sets their segment_length and gives each one's scratch bytes.
void AttndPlanGatedDelta(void* handle, const GatedDeltaShape* shape, GatedDeltaSequence* sequences,
                         int count, int64_t* scratch_bytes, PlanView* view) {
  Kernels& kernels = *static_cast<Kernels*>(handle);
  std::vector<int32_t> lengths(count);
  for (int i = 0; i < count; ++i) lengths[i] = sequences[i].length;
  const GatedDeltaKernel& kernel = kernels.For(*shape, lengths);
  const GatedDeltaTraits traits = kernel.Traits(*shape, lengths);
  for (int i = 0; i < count; ++i) {
    sequences[i].segment_length = traits.segment_length;
    scratch_bytes[i] = ScratchBytes(*shape, sequences[i]);
  }
  kernels.text = traits.path;
  kernels.delta_schedule = ScheduleGatedDelta(*shape, traits, std::span(sequences, count));
  *view = PlanView::Of(&kernel, kernels.text, kernels.delta_schedule);
}

const char* AttndRunGatedDelta(void* handle, const GatedDeltaKernel* kernel,
                               const GatedDeltaBatch* batch, void* stream) {
  return ErrorText(*static_cast<Kernels*>(handle), kernel->Run(*batch, stream));
}

void AttndReferenceGatedDelta(const GatedDeltaBatch* batch, int index, int head, int first_column,
                              int columns, double* out, double* state) {
  const GatedDeltaSequence& sequence = batch->sequences[index];
  reference::GatedDeltaHead(*batch, sequence, head, {first_column, columns},
                            std::span(out, int64_t{sequence.length} * columns),
                            std::span(state, int64_t{batch->shape.key_size} * columns));
}

}  // extern "C"
}  // namespace attnd
