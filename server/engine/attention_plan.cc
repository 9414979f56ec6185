#include "server/engine/attention_plan.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "kernels/attention_schedule.h"

namespace attnd::engine {
namespace {

// q, k, v, out and lse each start on kDeviceAlignment, and the small tables fit in one more.
constexpr int64_t kAlignmentBytes = 6 * kDeviceAlignment;

int64_t KeyPitch(const AttentionShape& shape) { return ByteCount(shape.dtype, shape.key_pitch()); }
int64_t ValuePitch(const AttentionShape& shape) {
  return ByteCount(shape.dtype, shape.value_pitch());
}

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

// Fills `memory` from its start, describing each copy as it goes.
class Planner {
 public:
  Planner(std::span<const AttentionProblem* const> problems, std::span<std::byte> memory)
      : problems_(problems), memory_(memory), batch_{.shape = problems.front()->shape} {}

  BatchPlan Build(std::span<const absl::Cord* const> payloads, const AttentionKernel& kernel) && {
    plan_.kernel = kernel.name();
    plan_.tables = tables_;
    for (const absl::Cord* payload : payloads) plan_.sources.emplace_back(*payload);
    for (int32_t job = 0; job < std::ssize(problems_); ++job) AddSequences(job);
    batch_.q = AddInput(&AttentionProblem::q, ForEachQueryRange, KeyPitch(batch_.shape));
    batch_.k = AddInput(&AttentionProblem::k, ForEachKeyRange, KeyPitch(batch_.shape));
    batch_.v = AddInput(&AttentionProblem::v, ForEachKeyRange, ValuePitch(batch_.shape));

    tables_->schedule =
        ScheduleAttention(batch_.shape, kernel.Traits(batch_.shape), tables_->sequences);
    batch_.sequences = AddTable<AttentionSequence>(tables_->sequences);
    batch_.tiles = AddTable<AttentionTile>(tables_->schedule.tiles);
    batch_.tile_counter = AddTable<uint32_t>({&tables_->tile_counter, 1});
    plan_.input = memory_.first(used_);

    AddOutputs();
    for (const int32_t tile_count : tables_->schedule.launch_sizes) {
      batch_.tile_count = tile_count;
      plan_.launches.emplace_back(
          [&kernel, batch = batch_](StreamHandle stream) { return kernel.Run(batch, stream); });
      batch_.tiles += tile_count;
    }
    return std::move(plan_);
  }

 private:
  std::byte* Align(int64_t alignment) {
    Use(RoundUp(used_, alignment));
    return memory_.data() + used_;
  }

  void Use(int64_t end) {
    ABSL_CHECK_LE(end, std::ssize(memory_)) << "AttentionCost is too low";
    used_ = end;
  }

  void Upload(const Region& region) {
    plan_.uploads.Add(region);
    Use(region.end());
  }

  template <typename T>
  T* AddTable(std::span<const T> table) {
    if (table.empty()) return nullptr;
    auto* data = reinterpret_cast<T*>(Align(kRowAlignment));
    const auto bytes = static_cast<int64_t>(table.size_bytes());
    Upload({.offset = used_,
            .run_bytes = bytes,
            .pitch = bytes,
            .buffer = static_cast<int32_t>(plan_.sources.size())});
    plan_.sources.emplace_back(std::as_bytes(table));
    return data;
  }

  void AddSequences(int32_t job) {
    const AttentionProblem& problem = *problems_[job];
    const float* alibi_slopes = AddTable<float>(problem.options.alibi_slopes);
    const float* sinks = AddTable<float>(problem.options.sinks);
    std::vector<Mask> masks;
    for (const MaskTensor& mask : problem.masks) {
      masks.push_back(mask.OnDevice(Align(kRowAlignment)));
      Upload(mask.Rows(job, used_));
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

  const void* AddInput(TokenTensor AttentionProblem::* tensor, decltype(ForEachKeyRange) ranges,
                       int64_t pitch) {
    const std::byte* data = Align(kDeviceAlignment);
    for (int32_t job = 0; job < std::ssize(problems_); ++job) {
      ranges(*problems_[job], [&](const TokenRange& range) {
        Upload((problems_[job]->*tensor).Rows(range, job, used_, pitch));
      });
    }
    return data;
  }

  void AddOutputs() {
    batch_.out = Align(kDeviceAlignment);
    const int64_t start = used_;
    const auto add = [&](TokenTensor AttentionProblem::* tensor, int64_t pitch, auto wanted) {
      for (int32_t job = 0; job < std::ssize(problems_); ++job) {
        ForEachQueryRange(*problems_[job], [&](const TokenRange& range) {
          const Region region = (problems_[job]->*tensor).Rows(range, job, used_ - start, pitch);
          if (wanted(problems_[job])) plan_.downloads.Add(region);
          Use(start + region.end());
        });
      }
    };
    add(&AttentionProblem::out, ValuePitch(batch_.shape), [](const auto*) { return true; });
    const auto wants_lse = [](const auto* problem) { return problem->options.return_lse; };
    if (std::ranges::any_of(problems_, wants_lse)) {
      batch_.lse = reinterpret_cast<float*>(Align(kDeviceAlignment));
      add(&AttentionProblem::lse, sizeof(float), wants_lse);
    }
    plan_.output = memory_.subspan(start, used_ - start);
  }

  std::span<const AttentionProblem* const> problems_;
  std::span<std::byte> memory_;
  int64_t used_ = 0;
  AttentionBatch batch_;
  std::shared_ptr<Tables> tables_ = std::make_shared<Tables>();
  BatchPlan plan_;
};

}  // namespace

Cost AttentionCost(const AttentionProblem& problem, const AttentionKernel& kernel) {
  const AttentionShape& shape = problem.shape;
  const AttentionTraits traits = kernel.Traits(shape);
  const int64_t head_bytes = KeyPitch(shape) + ValuePitch(shape);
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
  for (const MaskTensor& mask : problem.masks) bytes += mask.device_bytes();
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
  return Planner(problems, memory).Build(payloads, kernel);
}

}  // namespace attnd::engine
