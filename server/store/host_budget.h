#ifndef ATTND_SERVER_STORE_HOST_BUDGET_H_
#define ATTND_SERVER_STORE_HOST_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace attnd::store {

// Bounds the host memory of caches. The pool cannot: a fork or an empty layer takes no page.
// Thread-safe.
class HostBudget {
 public:
  // A share, which goes back when this is destroyed.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept
        : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Lease& operator=(Lease&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Lease() {
      if (bytes_ != 0) budget_->used_ -= bytes_;
    }

    // This must have come from the same budget.
    void Absorb(Lease other) { bytes_ += std::exchange(other.bytes_, 0); }
    // It must have that many.
    Lease Split(int64_t bytes) {
      bytes_ -= bytes;
      return {*budget_, bytes};
    }

   private:
    friend class HostBudget;
    Lease(HostBudget& budget, int64_t bytes) : budget_(&budget), bytes_(bytes) {}

    HostBudget* budget_ = nullptr;
    int64_t bytes_ = 0;
  };

  explicit HostBudget(int64_t bytes) : limit_(bytes) {}

  // The lease must not outlive this.
  absl::StatusOr<Lease> Take(int64_t bytes) {
    for (int64_t used = used_; used + bytes <= limit_;) {
      if (used_.compare_exchange_weak(used, used + bytes)) return Lease(*this, bytes);
    }
    return absl::ResourceExhaustedError(
        absl::StrCat("caches' records and kept replies would pass the limit of ", limit_,
                     " bytes (--cache-host-memory); close some caches"));
  }

  int64_t used() const { return used_; }
  int64_t limit() const { return limit_; }

 private:
  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_HOST_BUDGET_H_
