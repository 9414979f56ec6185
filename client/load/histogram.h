#ifndef ATTND_CLIENT_LOAD_HISTOGRAM_H_
#define ATTND_CLIENT_LOAD_HISTOGRAM_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace attnd::load {

// Durations in milliseconds, from a microsecond to hours, in the same memory however many.
class Histogram {
 public:
  void Add(double ms) {
    const double bucket = std::ceil(std::log(std::max(ms, kMinMs) / kMinMs) / std::log(kGrowth));
    ++counts_[std::min(static_cast<size_t>(bucket), counts_.size() - 1)];
    ++count_;
    sum_ += ms;
    max_ = std::max(max_, ms);
  }

  int64_t count() const { return count_; }
  // These are 0 while it is empty.
  double mean() const { return count_ == 0 ? 0 : sum_ / static_cast<double>(count_); }
  double max() const { return max_; }

  // The least duration that `share` of them do not exceed, or up to 0.5% more.
  double Quantile(double share) const {
    auto rest = static_cast<int64_t>(std::ceil(share * static_cast<double>(count_)));
    for (size_t bucket = 0; bucket + 1 < counts_.size(); ++bucket) {
      rest -= counts_[bucket];
      if (rest <= 0) return std::min(max_, kMinMs * std::pow(kGrowth, bucket));
    }
    return max_;
  }

 private:
  static constexpr double kMinMs = 1e-3;
  static constexpr double kGrowth = 1.005;

  std::array<int64_t, 4800> counts_{};
  int64_t count_ = 0;
  double sum_ = 0;
  double max_ = 0;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_HISTOGRAM_H_
