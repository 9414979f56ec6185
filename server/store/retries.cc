#include "server/store/retries.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace attnd::store {

SideEffect::Task Change::HashPayload(const absl::Cord& bytes) {
  // Hashing this much takes as long as waking a thread.
  constexpr size_t kMaxInlineBytes = 128 << 10;
  if (bytes.size() <= kMaxInlineBytes) {
    // Not a promise, which takes a system call to keep.
    payload = std::async(std::launch::deferred, [digest = DigestOf(bytes)] { return digest; });
    return nullptr;
  }
  std::packaged_task<Digest()> hash([&bytes] { return DigestOf(bytes); });
  payload = hash.get_future();
  return hash;
}

absl::Status Change::CheckSamePayload(const absl::Cord& bytes) const {
  if (DigestOf(bytes) == payload.get()) return absl::OkStatus();
  return absl::AbortedError("a change of this number was made already, with different tensors");
}

absl::StatusOr<std::shared_ptr<const Change>> ChangeLog::FindRepeated(uint64_t number,
                                                                      const Digest& header,
                                                                      int64_t index) const {
  if (busy_) return RefuseChange(number, index, "came while another change of it is under way");
  if (number > number_) return nullptr;
  if (number < number_) {
    return RefuseChange(number, index, absl::StrCat("is older than its last, ", number_));
  }
  if (header == last_->header) return last_;
  return RefuseChange(number, index, "was made already, by a different request");
}

void ChangeLog::End(uint64_t number, std::shared_ptr<const Change> made) {
  busy_ = false;
  if (made == nullptr) return;
  number_ = number;
  last_ = std::move(made);
}

absl::Status RefuseChange(uint64_t number, int64_t index, std::string_view why) {
  return absl::AbortedError(absl::StrCat("change ", number, " of caches[", index, "] ", why));
}

}  // namespace attnd::store
