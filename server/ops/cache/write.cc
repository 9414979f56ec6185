#include <iterator>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/gated_delta.h"
#include "server/base/errors.h"
#include "server/ops/cache/operations.h"
#include "server/ops/common/copy_list.h"
#include "server/ops/common/work.h"

namespace attnd::ops {
namespace {

struct ValidWrite {
  std::shared_ptr<store::Transaction> caches;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;
  // Unused for a state.
  LayerTensors tensors;

  // `tokens` are the sequence's rows of k and v. Its batch entry is also its place among states.
  void ForEachUseOn(
      const Device& device,
      absl::FunctionRef<void(const store::CacheUse&, const TokenRange& tokens)> visit) const {
    const TokenTensor& k = tensors.k;
    TokenRange tokens;
    for (const store::CacheUse& use : caches->uses()) {
      tokens.count = InfoOf(use.after).length - InfoOf(use.before).length;
      if (&use.device() == &device) visit(use, tokens);
      if (std::holds_alternative<store::StateLayer>(use.after) || k.batches > 1) {
        ++tokens.batch;
      } else if (k.layout == Layout::kPacked) {
        tokens.first += tokens.count;
      }
    }
  }
};

absl::Status PlanWrites(std::span<const ValidWrite* const> problems, const Device& device,
                        engine::PlanBuilder& builder) {
  CopyList copies(builder);
  builder.BeginInputs();
  for (int32_t job = 0; job < std::ssize(problems); ++job) {
    problems[job]->ForEachUseOn(device, [&](const store::CacheUse& use, const TokenRange& tokens) {
      builder.Align(kRowAlignment);
      const auto upload = [&](const TokenTensor& tensor) {
        return builder.Upload(tensor.Rows(tokens, job, tensor.device_pitch()));
      };
      if (const auto* state = std::get_if<store::StateLayer>(&use.after)) {
        const int64_t bytes = state->format.bytes();
        copies.Contiguous(builder.Upload(StridedCopy::Contiguous(job, tokens.batch * bytes, bytes)),
                          copies.Address(state->page), bytes);
      } else {
        copies.Append(use, copies.Place(problems[job]->tensors, upload));
      }
    });
  }
  ABSL_RETURN_IF_ERROR(copies.Upload(device));
  copies.AddLaunch();
  builder.NameKernels(problems.size(), "copy");
  return absl::OkStatus();
}

// Checks k or v, which may be codes, and returns the heads that it stands for.
absl::StatusOr<CodedHeads> AddWritten(std::string_view name, const TensorSpec& spec,
                                      const std::optional<CodedHeads>& coded, Layout layout,
                                      const Limits& limits, ValidWrite& problem,
                                      TokenTensor& tensor) {
  if (!coded && spec.dtype == DType::kCodes) {
    return Invalid(name, " has dtype codes, so ", name, "_coded must say what they stand for");
  }
  ABSL_RETURN_IF_ERROR(coded ? absl::OkStatus() : CheckFloat(name, spec));
  ABSL_ASSIGN_OR_RETURN(
      tensor, CheckHeads(name, spec, layout, coded ? CodedHeadBytes(kMaxHeadSize) : kMaxHeadSize,
                         limits, TotalBytes(problem.inputs)));
  problem.inputs.push_back({name, spec, tensor.bytes()});
  if (!coded) return CodedHeads{tensor.dtype, tensor.size};
  if (!IsFloat(coded->dtype) || coded->size < 1 || coded->size > kMaxHeadSize) {
    return Invalid(name, "_coded has dtype ", DTypeName(coded->dtype), " and size ", coded->size,
                   ", but needs a float dtype and a size of 1 to ", kMaxHeadSize);
  }
  if (spec.dtype == DType::kCodes && tensor.size == CodedHeadBytes(coded->size)) return *coded;
  return Invalid(Shaped(name, tensor), " in ", DTypeName(spec.dtype), ", but the size in ", name,
                 "_coded, ", coded->size, ", needs dtype codes and a last axis of ",
                 CodedHeadBytes(coded->size));
}

// Returns their format, but for its coding.
absl::StatusOr<store::KeyFormat> AddKeysAndValues(const WriteHeader& header, const Limits& limits,
                                                  ValidWrite& problem) {
  auto& [k, v] = problem.tensors;
  ABSL_ASSIGN_OR_RETURN(const CodedHeads keys, AddWritten("k", *header.k, header.k_coded,
                                                          header.layout, limits, problem, k));
  if (header.value_size) {
    ABSL_RETURN_IF_ERROR(CheckValueSize(*header.value_size, keys.size, header.v || header.v_coded));
    return store::KeyFormat{keys.dtype, k.heads, keys.size, *header.value_size, /*latent=*/true};
  }
  ABSL_ASSIGN_OR_RETURN(const CodedHeads values, AddWritten("v", *header.v, header.v_coded,
                                                            header.layout, limits, problem, v));
  if (values.dtype != keys.dtype) {
    return Invalid("v has dtype ", DTypeName(values.dtype), ", but must have k's, ",
                   DTypeName(keys.dtype));
  }
  ABSL_RETURN_IF_ERROR(CheckValuesMatchKeys(k, v));
  return store::KeyFormat{keys.dtype, k.heads, keys.size, values.size};
}

absl::Status RefuseCodes(std::string_view name, std::string_view option) {
  return Invalid(name, " has dtype codes, but the cache was not opened with ", option, " of 8");
}

absl::Status AddWrittenKeys(const WriteHeader& header, const Limits& limits, ValidWrite& problem) {
  ABSL_ASSIGN_OR_RETURN(const store::KeyFormat sent, AddKeysAndValues(header, limits, problem));
  const TokenTensor& k = problem.tensors.k;
  const int64_t caches = std::ssize(problem.caches->uses());
  if (header.layout == Layout::kPacked) {
    ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(std::max<int64_t>(1, std::ssize(header.lens))));
  } else if (k.batches != 1) {
    ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(k.batches));
  }
  if (!header.lens.empty()) {
    ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(std::ssize(header.lens)));
  }
  ABSL_RETURN_IF_ERROR(CheckLengths("lens", header.lens, caches, "k", k));
  if (header.first_position.value_or(0) < 0) {
    return Invalid("first_position is ", *header.first_position, ", but cannot be negative");
  }
  ABSL_ASSIGN_OR_RETURN(const store::KeyFormat format, problem.caches->StoredFormat(sent));
  if (header.k_coded && !format.coded_keys) return RefuseCodes("k", "key_bits");
  if (header.v_coded && !format.coded_values) return RefuseCodes("v", "value_bits");
  return problem.caches->Grow(
      format, [&](int32_t i) { return header.lens.empty() ? k.tokens : header.lens[i]; },
      header.first_position);
}

absl::Status AddState(const WriteHeader& header, const TensorSpec& spec, const Limits& limits,
                      ValidWrite& problem) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes("state", spec, limits));
  const auto within = [&](size_t axis, int64_t max) {
    return spec.shape[axis] >= 1 && spec.shape[axis] <= max;
  };
  if (spec.dtype != DType::kFloat32 || spec.shape.size() != 4 || !within(1, kMaxHeads) ||
      !within(2, kMaxGatedDeltaSize) || !within(3, kMaxGatedDeltaSize)) {
    return Invalid("state is ", DTypeName(spec.dtype), " with shape ", ShapeText(spec.shape),
                   ", but must be float32 [sequences, heads, Dk, Dv], with 1 to ", kMaxHeads,
                   " heads and sizes of 1 to ", kMaxGatedDeltaSize);
  }
  if (header.first_position) return Invalid("first_position is for k and v; a state takes lens");
  problem.inputs.push_back({"state", spec, bytes});
  ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(spec.shape[0]));
  if (!header.lens.empty()) {
    ABSL_RETURN_IF_ERROR(problem.caches->CheckCount(std::ssize(header.lens)));
  }
  for (size_t i = 0; i < header.lens.size(); ++i) {
    if (header.lens[i] >= 0) continue;
    return Invalid("lens[", i, "] is ", header.lens[i], ", but a length cannot be negative");
  }
  const auto axis = [&](size_t index) { return static_cast<int32_t>(spec.shape[index]); };
  return problem.caches->Grow(
      store::StateFormat{.heads = axis(1), .key_size = axis(2), .value_size = axis(3)},
      [&](int32_t i) { return header.lens.empty() ? 0 : header.lens[i]; }, 0);
}

}  // namespace

absl::StatusOr<engine::Operation> MakeWrite(const WriteHeader& header, const Limits& limits,
                                            store::CacheStore& store) {
  ValidWrite problem;
  ABSL_ASSIGN_OR_RETURN(problem.caches,
                        store::Transaction::Begin(store, header.caches, store::Access::kChange));
  if (problem.caches->answered() != nullptr) return KeptReply(std::move(problem.caches));
  if (header.k && (header.v || header.value_size) && !header.state) {
    ABSL_RETURN_IF_ERROR(AddWrittenKeys(header, limits, problem));
  } else if (!header.k && !header.v && !header.value_size && header.state) {
    ABSL_RETURN_IF_ERROR(AddState(header, *header.state, limits, problem));
  } else {
    return Invalid(
        "a write needs either both k and v, or state; or for a latent layer, k and value_size");
  }
  problem.caches->LimitReading({});
  engine::Operation operation = {.batch_key = {"write"}};
  RequestWork<ValidWrite>::AddTo(operation, std::move(problem), PlanWrites);
  return operation;
}

}  // namespace attnd::ops
