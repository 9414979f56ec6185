#include "server/device/arena.h"

#include <algorithm>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace attnd::ops {
namespace {

TEST(Arena, LendsFromTheEndAskedFor) {
  std::vector<std::byte> memory(1100);
  Arena arena(memory);
  EXPECT_EQ(arena.capacity(), 1024);
  EXPECT_EQ(arena.Allocate(256, Arena::End::kHigh).data(), &memory[768]);
  EXPECT_EQ(arena.Allocate(512, Arena::End::kLow).data(), memory.data());
  EXPECT_EQ(arena.largest_free(), 256);
  EXPECT_TRUE(arena.Allocate(512, Arena::End::kLow).empty());
}

TEST(Arena, NeverLendsAByteTwiceAndJoinsAllThatComesBack) {
  std::vector<std::byte> memory(64 * 256);
  Arena arena(memory);
  std::mt19937 random(1);
  std::vector<std::span<std::byte>> lent;
  for (int step = 0; step < 2000; ++step) {
    const int64_t bytes = 256 * (1 + random() % 12);
    const bool fits = bytes <= arena.largest_free();
    const auto block = arena.Allocate(bytes, random() % 2 ? Arena::End::kLow : Arena::End::kHigh);
    ASSERT_EQ(std::ssize(block), fits ? bytes : 0);
    if (fits) {
      ASSERT_EQ(std::ranges::count(block, std::byte{1}), 0);
      std::ranges::fill(block, std::byte{1});
      lent.push_back(block);
    } else {
      std::swap(lent[random() % lent.size()], lent.back());
      std::ranges::fill(lent.back(), std::byte{0});
      arena.Free(lent.back());
      lent.pop_back();
    }
  }
  for (const auto block : lent) arena.Free(block);
  EXPECT_EQ(arena.largest_free(), arena.capacity());
}

}  // namespace
}  // namespace attnd::ops
