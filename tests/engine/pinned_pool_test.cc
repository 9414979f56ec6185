#include "server/engine/pinned_pool.h"

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/engine/engine_fixture.h"

namespace attnd::ops {
namespace {

constexpr int64_t kPoolBytes = 1 << 20;

PinnedPool PoolOnAFake(const absl::Status& pinning = absl::OkStatus()) {
  auto fake = FakeDevice::Create({.memory_bytes = 256, .cache_bytes = 256});
  fake->FailNext(FakeDevice::Step::kPin, pinning);
  return {kPoolBytes, std::array<std::unique_ptr<Device>, 1>{std::move(fake)}};
}

TEST(PinnedPool, LendsMemoryAgainOnlyOnceEveryPartOfItsCordIsGone) {
  const PinnedPool pool = PoolOnAFake();
  absl::Cord part = pool.Take(kPoolBytes - 1).value().cord.Subcord(1000, kPoolBytes / 2);
  EXPECT_FALSE(pool.Take(1));
  part.Clear();
  EXPECT_EQ(pool.Take(kPoolBytes).value().cord.size(), kPoolBytes);
  EXPECT_FALSE(pool.Take(kPoolBytes + 1));
}

TEST(PinnedPool, AReplyMayOutliveIt) {
  const PinnedPool::Buffer buffer = PoolOnAFake().Take(1000).value();
  buffer.bytes.back() = std::byte{'x'};
  EXPECT_EQ(buffer.cord[999], 'x');
}

TEST(PinnedPool, IsEmptyIfItCannotBePinned) {
  EXPECT_FALSE(PoolOnAFake(absl::ResourceExhaustedError("no")).Take(1));
}

class PinnedReplies : public EngineFixture {
 protected:
  // Sends what `make` gives for each count: alone, and then all in one batch.
  void ExpectTheSameRepliesInABatch(const std::vector<int64_t>& counts, auto make) {
    std::vector<std::string> alone;
    alone.reserve(counts.size());
    for (const int64_t count : counts) {
      alone.emplace_back(Send(make(count)).outcome.get().value().payload);
    }
    OccupySlot();
    std::vector<Pending> together;
    together.reserve(counts.size());
    for (const int64_t count : counts) together.push_back(Send(make(count)));
    fake().Release();
    for (size_t i = 0; i < counts.size(); ++i) {
      const Outcome outcome = together[i].outcome.get().value();
      EXPECT_EQ(outcome.stats.batch_size, counts.size());
      EXPECT_TRUE(outcome.payload == alone[i]) << i;
    }
  }
};

using PinnedPayloads = EngineFixture;

TEST_F(PinnedReplies, ALargeOneIsNotStagedUnlessThePoolIsFull) {
  limits.in_flight_bytes = 16 * kPoolBytes;
  Start(/*slots=*/1);
  const auto softmax = [&](int64_t bytes) {
    return Send(SoftmaxOf({bytes / 1024, 256})).outcome.get().value().payload;
  };
  softmax(16 << 10);
  EXPECT_EQ(fake().pinned_downloads(), 0);

  absl::Cord pinned = softmax(kPoolBytes * 3 / 4);
  EXPECT_EQ(fake().pinned_downloads(), 1);
  EXPECT_TRUE(softmax(kPoolBytes * 3 / 4) == pinned);
  EXPECT_EQ(fake().pinned_downloads(), 1);

  pinned.Clear();
  softmax(kPoolBytes * 3 / 4);
  EXPECT_EQ(fake().pinned_downloads(), 2);
}

TEST_F(PinnedReplies, ShareABatchWithStagedOnes) {
  Start(/*slots=*/1);
  ExpectTheSameRepliesInABatch({3, 200, 1, 70, 65, 2},
                               [](int64_t rows) { return SoftmaxOf({rows, 257}); });
  EXPECT_EQ(fake().pinned_downloads(), 2 * 3);
}

TEST_F(PinnedReplies, SmallOnesOfABatchTakeOneCopy) {
  Start(/*slots=*/1);
  ExpectTheSameRepliesInABatch({3, 20, 1}, [](int64_t tokens) { return SelfAttention(tokens); });
  EXPECT_EQ(fake().pinned_downloads(), 1);
}

TEST_F(PinnedPayloads, APayloadIsPinnedOnlyIfThatSavesPackingIt) {
  Start(/*slots=*/1);
  const auto is_pinned = [&](AttentionHeader header) {
    Pending pending = Send(std::move(header));
    EXPECT_TRUE(pending.outcome.get().ok());
    return !pending.job->pinned.empty();
  };
  EXPECT_TRUE(is_pinned(SelfAttention(4, 64, 64)));
  EXPECT_FALSE(is_pinned(SelfAttention(3, 64, 64)));
  // Its heads are padded on the device.
  EXPECT_FALSE(is_pinned(SelfAttention(5, 64, 63)));
}

TEST_F(PinnedPayloads, APayloadThatWasReadIntoThePoolIsUploadedFromThere) {
  Start(/*slots=*/1);
  const AttentionHeader header = SelfAttention(8, 64, 64);
  const std::string bytes(RandomPayload(OperationOf(header), 1));
  const absl::Cord expected = Call(header).value().payload;
  // Whether it stayed where it lay. Pieces are `size` long, and the third is on the heap.
  const auto stays = [&](size_t size) {
    absl::Cord payload;
    for (size_t at = 0; at < bytes.size(); at += size) {
      const std::string piece = bytes.substr(at, size);
      const PinnedPool::Buffer buffer = engine->pinned_pool().Take(std::ssize(piece)).value();
      std::ranges::copy(std::as_bytes(std::span(piece)), buffer.bytes.begin());
      payload.Append(at == 2 * size ? Fragmented(piece, size) : buffer.cord);
    }
    Pending pending = Submit(Admit(header).value(), payload);
    EXPECT_TRUE(pending.outcome.get().value().payload == expected) << size;
    return pending.job->payload.chunk_begin()->data() == payload.chunk_begin()->data();
  };
  EXPECT_TRUE(stays(bytes.size()));
  EXPECT_TRUE(stays(50'001));
  // Too many pieces, and too much on the heap.
  EXPECT_FALSE(stays(5'001));
  EXPECT_FALSE(stays(bytes.size() / 3));
}

}  // namespace
}  // namespace attnd::ops
