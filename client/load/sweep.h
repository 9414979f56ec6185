#ifndef ATTND_CLIENT_LOAD_SWEEP_H_
#define ATTND_CLIENT_LOAD_SWEEP_H_

#include <cmath>
#include <optional>

namespace attnd::load {

// Searches for the highest rate that meets a target. It climbs from a quarter of a guess, which
// leaves points for a plot, and then halves the gap between a pass and a miss down to 5%.
class RateSearch {
 public:
  explicit RateSearch(double guess) : guess_(guess), next_(guess / 4) {}

  // The rate to try, until the search has ended.
  std::optional<double> next() const { return next_; }
  // 0 if none has.
  double highest_passed() const { return passed_; }

  // How the rate of next() did.
  void Record(bool passed) {
    (passed ? passed_ : missed_) = *next_;
    if (missed_ == 0) {
      next_ = passed_ + std::fmax(guess_, passed_) / 4;
    } else {
      next_ = (passed_ + missed_) / 2;
      if (missed_ <= 1.05 * passed_ || *next_ < guess_ / 100) next_.reset();
    }
  }

 private:
  double guess_;
  std::optional<double> next_;
  double passed_ = 0;
  double missed_ = 0;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_SWEEP_H_
