#include "server/engine/attention/plan.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/attention_schedule.h"
#include "server/engine/plan_builder.h"

namespace attnd::engine {
namespace {

// q, k, v, out and lse each start on kDeviceAlignment, and the small tables fit in one more.
constexpr int64_t kAlignmentBytes = 6 * kDeviceAlignment;

// The rows of k and v that go to the device: those that a query may read, and shared ones once.
void ForEachKeyRange(const AttentionProblem& problem,
                     absl::FunctionRef<void(const TokenRange&)> visit) {
  TokenRange shared;
  problem.ForEachSequence([&](const RequestSequence& sequence) {
    if (problem.shares_keys()) {
      shared.count = std::max(shared.count, sequence.keys.count);
    } else {
      visit(sequence.keys);
    }
  });
  if (shared.count > 0) visit(shared);
}

void ForEachQueryRange(const AttentionProblem& problem,
                       absl::FunctionRef<void(const TokenRange&)> visit) {
  problem.ForEachSequence([&](const RequestSequence& sequence) { visit(sequence.queries); });
}

struct Tables {
  std::vector<AttentionSequence> sequences;
  AttentionSchedule schedule;
  uint32_t tile_counter = 0;
};

class Planner {
 public:
  Planner(std::span<const AttentionProblem* const> problems,
          std::span<const absl::Cord* const> payloads, std::span<std::byte> memory)
      : problems_(problems), builder_(payloads, memory), batch_{.shape = problems.front()->shape} {}

  BatchPlan Build(const AttentionKernel& kernel) && {
    for (int32_t job = 0; job < std::ssize(problems_); ++job) AddSequences(job);
    batch_.q = AddInput(&AttentionProblem::q, ForEachQueryRange);
    batch_.k = AddInput(&AttentionProblem::k, ForEachKeyRange);
    batch_.v = AddInput(&AttentionProblem::v, ForEachKeyRange);

    tables_->schedule =
        ScheduleAttention(batch_.shape, kernel.Traits(batch_.shape), tables_->sequences);
    batch_.sequences = builder_.UploadTable<AttentionSequence>(tables_->sequences);
    batch_.tiles = builder_.UploadTable<AttentionTile>(tables_->schedule.tiles);
    batch_.tile_counter = builder_.UploadTable<uint32_t>({&tables_->tile_counter, 1});
    AddOutputs();

    BatchPlan plan = std::move(builder_).Finish();
    plan.kernels.assign(problems_.size(), kernel.name());
    plan.tables = tables_;
    for (const int32_t tile_count : tables_->schedule.launch_sizes) {
      batch_.tile_count = tile_count;
      plan.launches.emplace_back(
          [&kernel, batch = batch_](StreamHandle stream) { return kernel.Run(batch, stream); });
      batch_.tiles += tile_count;
    }
    return plan;
  }

 private:
  void AddSequences(int32_t job) {
    const AttentionProblem& problem = *problems_[job];
    const float* alibi_slopes = builder_.UploadTable<float>(problem.options.alibi_slopes);
    const float* sinks = builder_.UploadTable<float>(problem.options.sinks);
    std::vector<Mask> masks;
    for (const MaskTensor& mask : problem.masks) {
      masks.push_back(mask.OnDevice(builder_.Align(kRowAlignment), mask.aligned_pitch()));
      builder_.Upload(mask.Rows(job, mask.aligned_pitch()));
    }
    const int32_t first_kv_row = batch_.kv_rows;
    problem.ForEachSequence([&](const RequestSequence& request) {
      AttentionSequence sequence = problem.ForKernel(request);
      sequence.q_row = batch_.q_rows;
      sequence.kv_row = problem.shares_keys() ? first_kv_row : batch_.kv_rows;
      sequence.alibi_slopes = alibi_slopes;
      sequence.sinks = sinks;
      if (request.mask != kNoMask) sequence.mask = masks[request.mask];
      batch_.q_rows += sequence.q_len;
      batch_.kv_rows = std::max(batch_.kv_rows, sequence.kv_row + sequence.kv_len);
      tables_->sequences.push_back(sequence);
    });
  }

  const void* AddInput(TokenTensor AttentionProblem::* member, decltype(ForEachKeyRange) ranges) {
    const std::byte* data = builder_.Align(kDeviceAlignment);
    for (int32_t job = 0; job < std::ssize(problems_); ++job) {
      const TokenTensor& tensor = problems_[job]->*member;
      ranges(*problems_[job], [&](const TokenRange& range) {
        builder_.Upload(tensor.Rows(range, job, tensor.device_pitch()));
      });
    }
    return data;
  }

  void AddOutputs() {
    const auto add = [&](TokenTensor AttentionProblem::* tensor, int64_t pitch, auto wanted) {
      for (int32_t job = 0; job < std::ssize(problems_); ++job) {
        ForEachQueryRange(*problems_[job], [&](const TokenRange& range) {
          const Region region = (problems_[job]->*tensor).Rows(range, job, pitch);
          if (wanted(problems_[job])) {
            builder_.Download(region);
          } else {
            builder_.Reserve(region.runs * pitch);
          }
        });
      }
    };
    batch_.out = builder_.BeginOutputs();
    add(&AttentionProblem::out, problems_.front()->out.device_pitch(),
        [](const auto*) { return true; });
    const auto wants_lse = [](const auto* problem) { return problem->options.return_lse; };
    if (std::ranges::any_of(problems_, wants_lse)) {
      batch_.lse = reinterpret_cast<float*>(builder_.Align(kDeviceAlignment));
      add(&AttentionProblem::lse, sizeof(float), wants_lse);
    }
  }

  std::span<const AttentionProblem* const> problems_;
  PlanBuilder builder_;
  AttentionBatch batch_;
  std::shared_ptr<Tables> tables_ = std::make_shared<Tables>();
};

}  // namespace

Cost AttentionCost(const AttentionProblem& problem, const AttentionKernel& kernel) {
  const AttentionShape& shape = problem.shape;
  const AttentionTraits traits = kernel.Traits(shape);
  const int64_t head_bytes = problem.k.device_pitch() + problem.v.device_pitch();
  const int64_t float_per_head = ByteCount(DType::kFloat32, shape.q_heads);
  int64_t bytes = kAlignmentBytes;
  int64_t lse_bytes = 0;
  double seconds = 0;
  problem.ForEachSequence([&](const RequestSequence& sequence) {
    const int32_t queries = sequence.queries.count;
    bytes += int64_t{sizeof(AttentionSequence)} +
             int64_t{sizeof(AttentionTile)} * CountTiles(shape, traits.tile, queries) +
             head_bytes * shape.q_heads * queries;
    lse_bytes += float_per_head * queries;
    seconds += EstimateSeconds(shape, traits, problem.ForKernel(sequence));
  });
  ForEachKeyRange(
      problem, [&](const TokenRange& keys) { bytes += head_bytes * shape.kv_heads * keys.count; });
  for (const MaskTensor& mask : problem.masks) bytes += mask.row_count() * mask.aligned_pitch();
  if (!problem.options.alibi_slopes.empty()) bytes += float_per_head;
  if (!problem.options.sinks.empty()) bytes += float_per_head;
  if (problem.options.return_lse) bytes += std::exchange(lse_bytes, 0);
  return {.device_bytes = RoundUp(bytes, kDeviceAlignment),
          .batching_bytes = RoundUp(lse_bytes, kDeviceAlignment),
          .seconds = seconds};
}

BatchPlan PlanAttention(std::span<const AttentionProblem* const> problems,
                        std::span<const absl::Cord* const> payloads, const AttentionKernel& kernel,
                        std::span<std::byte> memory) {
  return Planner(problems, payloads, memory).Build(kernel);
}

}  // namespace attnd::engine
