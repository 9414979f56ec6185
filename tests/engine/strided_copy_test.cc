#include "server/device/strided_copy.h"

#include <algorithm>
#include <array>
#include <random>
#include <string>

#include "gtest/gtest.h"
#include "server/ops/common/token_tensor.h"
#include "tests/engine/calls.h"

namespace attnd::ops {
namespace {

std::span<std::byte> Bytes(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// Calls `copy` for each piece of `transfer`.
void InPieces(std::string& transfer, size_t size, auto copy) {
  for (size_t at = 0; at < transfer.size(); at += size) {
    copy(static_cast<int64_t>(at),
         Bytes(transfer).subspan(at, std::min(size, transfer.size() - at)));
  }
}

StridedCopy At(int64_t offset, StridedCopy copy) {
  copy.offset = offset;
  return copy;
}

// Two heads of three tokens, each two bytes, of which two tokens are valid.
StridedCopyList HeadsFirst() {
  const TokenTensor tensor{
      .layout = Layout::kBhld, .dtype = DType::kFloat16, .tokens = 3, .heads = 2, .start = 1};
  StridedCopyList copies;
  copies.Add(At(2, tensor.Rows({.count = 2}, 0, /*pitch=*/3)));
  return copies;
}

TEST(StridedCopyList, PackTransposesAndPadsWhereverThePiecesEnd) {
  const absl::Cord payload("-abcd??ABCD??");
  for (size_t size = 1; size <= 15; ++size) {
    std::array sources = {ByteSource(payload)};
    std::string transfer(15, '.');
    InPieces(transfer, size,
             [&](int64_t at, auto piece) { HeadsFirst().Pack(sources, at, piece); });
    std::ranges::replace(transfer, '\0', '0');
    EXPECT_EQ(transfer, "..ab0AB0cd0CD0.") << size;
  }
}

TEST(StridedCopyList, UnpackDropsPaddingWhereverThePiecesEnd) {
  std::string transfer = "??ab?AB?cd?CD??";
  for (size_t size = 1; size <= 15; ++size) {
    std::string reply(13, '.');
    const std::array replies = {Bytes(reply)};
    InPieces(transfer, size,
             [&](int64_t at, auto piece) { HeadsFirst().Unpack(at, piece, replies); });
    EXPECT_EQ(reply, ".abcd..ABCD..") << size;
  }
}

TEST(StridedCopyList, AdjacentSequencesBecomeOneCopyAndAGapStartsAnother) {
  const TokenTensor tensor{.tokens = 2000, .heads = 3, .size = 4};
  StridedCopyList copies;
  for (int64_t token = 0; token < 1000; ++token) {
    copies.Add(At(token * 48, tensor.Rows({.first = token, .count = 1}, 0, 16)));
  }
  EXPECT_EQ(copies.size(), 1);
  copies.Add(At(1000 * 48, tensor.Rows({.first = 1001, .count = 1}, 0, 16)));
  EXPECT_EQ(copies.size(), 2);
}

TEST(ByteSource, ReadsAnyRangeOfAFragmentedCordInAnyOrder) {
  std::mt19937 random(1);
  std::string bytes(5200, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  const absl::Cord cord = Fragmented(bytes, 520);
  ASSERT_FALSE(cord.TryFlat());
  ByteSource source(cord);
  for (int step = 0; step < 2000; ++step) {
    // Multiples of 40 often fall on the ends of chunks.
    const size_t at = random() % 130 * 40;
    std::string read(std::min<size_t>(random() % 40 * 40, bytes.size() - at), 0);
    source.Read(static_cast<int64_t>(at), Bytes(read));
    ASSERT_EQ(read, bytes.substr(at, read.size()));
  }
}

TEST(ByteSource, CopiesForADeviceWhateverTheAlignmentAndTouchesNothingElse) {
  std::string bytes(20'000, 0);
  std::ranges::generate(bytes, std::minstd_rand(1));
  const absl::Cord payload = Fragmented(bytes, 9001);
  const ByteSource source(payload);
  for (size_t shift = 0; shift <= 64; ++shift) {
    const size_t offset = 3 * shift;
    const size_t size = bytes.size() - 5 * shift;
    std::string target(shift + size + 64, '.');
    size_t chunk = 0;
    source.Read(static_cast<int64_t>(offset), Bytes(target).subspan(shift, size), chunk,
                Reader::kDevice);
    EXPECT_TRUE(target ==
                std::string(shift, '.') + bytes.substr(offset, size) + std::string(64, '.'))
        << shift;
  }
}

}  // namespace
}  // namespace attnd::ops
