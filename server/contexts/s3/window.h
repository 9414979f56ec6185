#ifndef ATTND_SERVER_CONTEXTS_S3_WINDOW_H_
#define ATTND_SERVER_CONTEXTS_S3_WINDOW_H_

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"

namespace attnd::contexts::s3 {

// Limits the parts that are being uploaded at once, as TCP does its packets. A slow store takes in
// all that it is sent and then answers each late, so too many would all time out. Thread-safe.
class Window {
 public:
  explicit Window(absl::Duration slow) : slow_(slow) {}

  void Enter() {
    std::unique_lock lock(mutex_);
    left_.wait(lock, [this] { return inside_ < size_; });
    ++inside_;
  }

  void Leave(absl::Duration took) {
    const std::scoped_lock lock(mutex_);
    --inside_;
    size_ = std::clamp(took > slow_ ? size_ / 2 : size_ + 1, 1, kMaxSize);
    left_.notify_all();
  }

 private:
  // Each is a buffer of 8 MiB, and a thread.
  static constexpr int kMaxSize = 16;

  const absl::Duration slow_;
  std::mutex mutex_;
  std::condition_variable left_;
  int size_ = 4;
  int inside_ = 0;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_WINDOW_H_
