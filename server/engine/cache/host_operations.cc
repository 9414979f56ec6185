// Truncating and repeating, which need no device.
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/cache/operations.h"
#include "server/engine/errors.h"

namespace attnd::engine {
namespace {

class HostOperation final : public Operation {
 public:
  explicit HostOperation(std::shared_ptr<Transaction> transaction)
      : transaction_(std::move(transaction)), repeated_(transaction_->kept()) {}

  std::span<const PayloadPart> inputs() const override {
    return repeated_ != nullptr ? repeated_->inputs : std::span<const PayloadPart>();
  }
  std::span<const PayloadPart> outputs() const override {
    return repeated_ != nullptr ? repeated_->outputs : std::span<const PayloadPart>();
  }
  int64_t header_bytes() const override { return std::ssize(std::as_bytes(transaction_->uses())); }
  Transaction* transaction() const override { return transaction_.get(); }

  std::optional<Outcome> AnswerAtOnce() const override {
    return repeated_ != nullptr ? repeated_->outcome : Outcome();
  }

  const void* KernelOn(const Device& /*device*/) const override { return nullptr; }
  bool CanShareBatchWith(const Operation& /*other*/) const override { return false; }
  absl::Status Plan(std::span<const Operation* const> /*batch*/, const Device& /*device*/,
                    PlanBuilder& /*builder*/) const override {
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<Transaction> transaction_;
  const MadeChange* repeated_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Operation>> MakeTruncate(const CacheNames& caches,
                                                              std::vector<int32_t> lengths,
                                                              CacheStore& store) {
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0) continue;
    return Invalid("lengths[", i, "] is ", lengths[i], ", but cannot be negative");
  }
  ABSL_ASSIGN_OR_RETURN(auto transaction, store.BeginChange(caches));
  if (transaction->kept() == nullptr) {
    ABSL_RETURN_IF_ERROR(transaction->Truncate(std::move(lengths)));
  }
  return std::make_unique<HostOperation>(std::move(transaction));
}

std::unique_ptr<const Operation> MakeRepeat(std::shared_ptr<Transaction> transaction) {
  return std::make_unique<HostOperation>(std::move(transaction));
}

}  // namespace attnd::engine
