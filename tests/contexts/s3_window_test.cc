#include <gtest/gtest.h>

#include <chrono>
#include <future>

#include "server/contexts/s3/window.h"

namespace attnd::contexts::s3 {
namespace {

// Returns only if so many can enter, and expects that no more can.
void ExpectRoomFor(int count, Window& window) {
  for (int i = 0; i < count; ++i) window.Enter();
  std::future<void> another = std::async(std::launch::async, [&] { window.Enter(); });
  EXPECT_EQ(another.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  for (int i = 0; i < count; ++i) window.Leave(absl::ZeroDuration());
  another.get();
  window.Leave(absl::ZeroDuration());
}

TEST(S3Window, GrowsWhileTheStoreIsQuickAndShrinksWhileItIsSlow) {
  Window window(absl::Seconds(1));
  for (const int count : {4, 9, 16, 16}) ExpectRoomFor(count, window);
  for (int i = 0; i < 5; ++i) {
    window.Enter();
    window.Leave(absl::Seconds(2));
  }
  ExpectRoomFor(1, window);
}

}  // namespace
}  // namespace attnd::contexts::s3
