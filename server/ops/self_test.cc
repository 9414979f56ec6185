#include "server/ops/self_test.h"

#include <cmath>
#include <random>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "server/engine/run_batch.h"
#include "server/ops/attention/operation.h"
#include "server/ops/gated_delta/operation.h"
#include "server/ops/softmax/operation.h"

namespace attnd::ops {
namespace {

using enum DType;

AttentionHeader Causal(DType dtype, int64_t queries, int64_t keys) {
  const TensorSpec kv{dtype, {keys, 1, 64}};
  return {.q = {dtype, {queries, 2, 64}}, .k = kv, .v = kv, .options = {.causal = true}};
}

class Tester {
 public:
  explicit Tester(const std::unique_ptr<Device>& device)
      : device_(device.get()), store_(limits_, std::span(&device, 1), clock_) {}

  // The shapes are small ones for which a GPU chooses each of its kernels.
  absl::StatusOr<std::string> Run() {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
      ABSL_RETURN_IF_ERROR(Attend(Causal(dtype, 33, 1030)));
      ABSL_RETURN_IF_ERROR(Attend(Causal(dtype, 1, 1100)));
      ABSL_RETURN_IF_ERROR(Softmax({dtype, {4, 256}}));
      ABSL_RETURN_IF_ERROR(GatedDelta(dtype, 1));
      ABSL_RETURN_IF_ERROR(GatedDelta(dtype, 70));
    }
    ABSL_RETURN_IF_ERROR(AttendOnCache());
    ABSL_RETURN_IF_ERROR(Softmax({kFloat32, {40, 7}}));
    ABSL_RETURN_IF_ERROR(Softmax({kFloat32, {40, 8}}, /*axis=*/0));
    for (const int64_t columns : {10'000, 20'000, 480'000}) {
      ABSL_RETURN_IF_ERROR(Softmax({kFloat32, {columns}}));
    }
    ABSL_RETURN_IF_ERROR(GatedDelta(kBFloat16, 2048));
    return absl::StrJoin(passed_, ", ");
  }

 private:
  absl::Status Attend(AttentionHeader header) {
    const std::string_view name = header.caches ? "cached attention" : "attention";
    header.options.verify = true;
    return Check(name, MakeAttention(std::move(header), limits_, &store_));
  }

  absl::Status AttendOnCache() {
    ABSL_ASSIGN_OR_RETURN(const store::CacheInfo cache, store_.Open({}, {}));
    uint64_t change = 0;
    for (const int64_t tokens : {70, 1}) {
      AttentionHeader header = Causal(kBFloat16, tokens, tokens);
      header.caches = {.ids = cache.id, .changes = {++change}};
      ABSL_RETURN_IF_ERROR(Attend(std::move(header)));
    }
    return store_.Close(cache.id);
  }

  absl::Status Softmax(TensorSpec x, int32_t axis = -1) {
    return Check(
        "softmax",
        MakeSoftmax({.x = std::move(x), .options = {.axis = axis, .verify = true}}, limits_));
  }

  absl::Status GatedDelta(DType dtype, int64_t tokens) {
    const TensorSpec head{dtype, {tokens, 1, 32}};
    const TensorSpec gate{kFloat32, {tokens, 1}};
    return Check("gated delta", MakeGatedDelta({.q = head,
                                                .k = head,
                                                .v = head,
                                                .g = gate,
                                                .beta = gate,
                                                .options = {.l2norm = true, .verify = true}},
                                               limits_));
  }

  absl::Status Check(std::string_view name, absl::StatusOr<engine::Operation> operation) {
    const auto job = std::make_shared<engine::Job>();
    ABSL_ASSIGN_OR_RETURN(job->operation, std::move(operation));
    ABSL_ASSIGN_OR_RETURN(const engine::Cost cost, job->operation.work->CostOn(*device_));
    const int64_t bytes = cost.device_bytes;
    SideEffect* transaction = job->operation.side_effect.get();
    if (bytes > std::ssize(device_->memory()) ||
        (transaction != nullptr &&
         !transaction->Reserve(job->operation.inputs, job->operation.outputs).ok())) {
      return absl::OkStatus();
    }
    if (transaction != nullptr && !transaction->TryPin(*device_)) {
      return absl::InternalError("its pages found no place in an empty pool");
    }
    job->payload = RandomPayload(job->operation);
    const absl::StatusOr<Outcome> outcome =
        engine::RunBatch({&job, 1}, *device_, device_->slot(0), device_->memory().first(bytes),
                         engine::PinnedPool(), clock_)[0];
    ABSL_RETURN_IF_ERROR(outcome.status());
    ABSL_ASSIGN_OR_RETURN(const Verification verification,
                          job->operation.verifier->run(job->payload, outcome->payload,
                                                       [] { return absl::OkStatus(); }));
    if (transaction != nullptr) transaction->End(outcome);

    std::string kernel = absl::StrCat(name, " (", outcome->stats.kernel, ")");
    if (!verification.passed) {
      const auto& inputs = job->operation.inputs;
      const TensorSpec& spec = *inputs.front().spec;
      return absl::InternalError(absl::StrCat(
          kernel, " of ", DTypeName(spec.dtype), " ", ShapeText(spec.shape), " is off by ",
          verification.relative_error, ", past the tolerance of ", verification.tolerance));
    }
    passed_.insert(std::move(kernel));
    return absl::OkStatus();
  }

  // Gates are in their ranges, and the rest has a variance of 1.
  absl::Cord RandomPayload(const engine::Operation& operation) {
    absl::Cord payload;
    for (const PayloadPart& part : operation.inputs) {
      std::uniform_real_distribution<float> values(-std::sqrt(3.0F), std::sqrt(3.0F));
      if (part.name == "g") values = std::uniform_real_distribution<float>(-0.1F, 0);
      if (part.name == "beta") values = std::uniform_real_distribution<float>(0, 1);
      std::string bytes(part.bytes, 0);
      const int64_t count = part.bytes * 8 / BitsPerElement(part.spec->dtype);
      for (int64_t i = 0; i < count; ++i) {
        StoreFloat(part.spec->dtype, bytes.data(), i, values(random_));
      }
      payload.Append(std::move(bytes));
    }
    return payload;
  }

  Device* device_;
  // Not the server's, which may refuse these requests.
  const Limits limits_;
  const Clock clock_ = absl::Now;
  store::CacheStore store_;
  std::minstd_rand random_;
  std::set<std::string> passed_;
};

}  // namespace

absl::StatusOr<std::string> SelfTest(const std::unique_ptr<Device>& device) {
  absl::StatusOr<std::string> passed = Tester(device).Run();
  if (passed.ok()) return passed;
  return absl::InternalError(
      absl::StrCat("the self-test of ", device->name(), " failed: ", passed.status().message()));
}

}  // namespace attnd::ops
