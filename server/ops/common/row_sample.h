#ifndef ATTND_SERVER_OPS_COMMON_ROW_SAMPLE_H_
#define ATTND_SERVER_OPS_COMMON_ROW_SAMPLE_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace attnd::ops {

// Picks the rows to verify: all if that is cheap, else one from each of equal stretches, so that
// the sample spreads over the whole request. The same arguments give the same rows.
class RowSample {
 public:
  // About as long as a verification should take.
  static constexpr double kSeconds = 0.25;

  // Checking all `rows` would take `seconds`.
  RowSample(int64_t rows, double seconds, int64_t min_rows = 16) : rows_(rows), size_(rows) {
    if (seconds <= kSeconds) return;
    const auto affordable = static_cast<int64_t>(static_cast<double>(rows) * kSeconds / seconds);
    size_ = std::min(rows, std::max(affordable, min_rows));
  }

  int64_t size() const { return size_; }
  // Grows with `index`.
  int64_t operator[](int64_t index) const {
    const int64_t begin = index * rows_ / size_;
    const int64_t end = (index + 1) * rows_ / size_;
    // Multiples of the golden ratio never fall into step with a sequence's length or a tile's.
    const double phase = std::fmod(static_cast<double>(index + 1) * 0.6180339887498949, 1.0);
    return begin + static_cast<int64_t>(phase * static_cast<double>(end - begin));
  }

 private:
  int64_t rows_;
  int64_t size_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_ROW_SAMPLE_H_
