#ifndef ATTND_KERNELS_LAUNCH_CUTTER_H_
#define ATTND_KERNELS_LAUNCH_CUTTER_H_

#include <cstdint>
#include <vector>

namespace attnd {

// Cuts a list of tiles into launches of a few milliseconds, since nothing pre-empts a kernel.
class LaunchCutter {
 public:
  explicit LaunchCutter(int32_t concurrent_tiles) : concurrent_tiles_(concurrent_tiles) {}

  void AddTile(double seconds) {
    if (sizes_.empty() || cut_ || LaunchIsFull()) {
      cut_ = false;
      sizes_.push_back(0);
      seconds_ = 0;
    }
    ++sizes_.back();
    seconds_ += seconds / concurrent_tiles_;
  }

  // After short tiles, which let the workers end together. It is taken if the launch is half full.
  void SuggestCut() { cut_ = seconds_ >= kLaunchSeconds / 2; }

  // How many tiles each launch takes in turn.
  const std::vector<int32_t>& sizes() const { return sizes_; }

 private:
  static constexpr double kLaunchSeconds = 0.005;
  // A launch ends with idle workers for about half a tile, so it is worth several tiles for each.
  static constexpr int32_t kMinTilesPerWorker = 4;

  bool LaunchIsFull() const {
    return seconds_ >= kLaunchSeconds && sizes_.back() % concurrent_tiles_ == 0 &&
           sizes_.back() / concurrent_tiles_ >= kMinTilesPerWorker;
  }

  int32_t concurrent_tiles_;
  std::vector<int32_t> sizes_;
  double seconds_ = 0;
  bool cut_ = false;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_LAUNCH_CUTTER_H_
