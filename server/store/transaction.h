#ifndef ATTND_SERVER_STORE_TRANSACTION_H_
#define ATTND_SERVER_STORE_TRANSACTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/base/side_effect.h"
#include "server/store/cut.h"
#include "server/store/store.h"

namespace attnd::store {

// One call's hold on its caches. Kernels write only to memory that no cache shows yet, so a call
// takes effect when it ends well, in all of its caches at once, or else leaves no trace.
// One of Read, Grow and Cut comes first. Used by one thread at a time.
//
// A repeat of a change whose reply was not kept is a replay: it runs on the layers as the change
// found them, and commits nothing.
class Transaction final : public SideEffect {
 public:
  static absl::StatusOr<std::shared_ptr<Transaction>> Begin(CacheStore& store,
                                                            const CacheNames& names, Access access);

  Transaction(CacheStore& store, const CacheNames& names, CacheStore::Hold hold);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction() override { Release(nullptr); }

  // Set if the call repeats a change whose reply was kept. It then has no uses.
  const Change* answered() const {
    return repeated_ && repeated_->reply ? repeated_.get() : nullptr;
  }

  // One for each sequence, until End.
  std::span<const CacheUse> uses() const { return uses_; }
  absl::Status CheckCount(int64_t sequences) const;

  // The layer's format. It must exist, and be the same in all caches.
  absl::StatusOr<PageFormat> Read() const;
  // How the caches store keys and values that are sent so. They must agree.
  absl::StatusOr<KeyFormat> StoredFormat(KeyFormat sent) const;
  // Says that each cache's layer takes in `added(index)` tokens of `format`. A `start` is the
  // position of the first. Keys can start only a new layer anywhere but at its end.
  absl::Status Grow(const PageFormat& format, absl::FunctionRef<int32_t(int32_t)> added,
                    std::optional<int32_t> start = std::nullopt);
  absl::Status Cut(CutRequest request);
  // After that, until End.
  std::span<const LayerCut> cuts() const { return cuts_; }
  // Says that the call reads these positions and no others, and no state. Only their pages and
  // those that it writes then come to the device.
  void LimitReading(KeyRange positions) { positions_read_ = positions; }
  // Such as "layer 3 of caches[0]".
  std::string LayerText(int64_t index) const;

  std::vector<const Device*> Devices() const override;
  absl::Status Reserve(PayloadParts inputs, PayloadParts outputs) override;
  absl::StatusOr<Task> Accept(const absl::Cord& payload) override;
  bool TryPin(const Device& device) override;
  void WaitToPin(Pinned pinned) override;
  bool StopWaiting() override { return pool_->StopWaiting(pages_); }
  void Unpin() override;
  void End(const absl::StatusOr<Outcome>& outcome) override;

 private:
  absl::Status CheckFormat(int32_t index, const PageFormat& format) const;
  absl::Status ReserveGrowth(CacheUse& use);
  void Release(const std::shared_ptr<const Change>& made);

  CacheStore* store_;
  std::optional<int32_t> layer_;
  std::vector<CacheUse> uses_;
  std::optional<CutRequest> cut_request_;
  std::vector<LayerCut> cuts_;
  // At most one is set.
  std::shared_ptr<Change> change_;
  std::shared_ptr<const Change> repeated_;
  bool keeps_reply_ = true;

  std::optional<KeyRange> positions_read_;
  // Those of the device on which it runs next.
  PagePool* pool_ = nullptr;
  PageSet pages_;
  bool is_pinned_ = false;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_TRANSACTION_H_
