#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/backend.h"
#include "tests/support/dice.h"

namespace attnd::testing {
namespace {

using ::testing::ElementsAre;
using Bytes = std::vector<std::byte>;
using enum DType;

constexpr std::array<PageLayout, 7> kLayouts = {{
    {{kFloat16}, 2, 64, 64},
    {{kBFloat16}, 3, 9, 33},
    {{kFloat32}, 1, 3, 12},
    {{kFloat16, kFloat32}, 2, 12, 9},
    {{kFloat32, kBFloat16}, 3, 130, 1},
    {{kBFloat16, kBFloat16, true}, 1, 576, 512},
    {{kFloat32, kFloat32, true}, 2, 10, 3},
}};

// The keys or the values of some tokens, worked out apart from the code under test.
struct Tensor {
  int32_t heads;
  int32_t size;
  std::vector<float> values;

  void RoundTo(DType dtype) {
    for (float& value : values) {
      float stored = 0;
      StoreFloat(dtype, &stored, 0, value);
      value = LoadFloat(dtype, &stored, 0);
    }
  }

  int64_t HeadBytes(DType dtype) const { return RoundUp(ByteCount(dtype, size), 16); }

  void WriteHead(DType dtype, int64_t token, int64_t head, std::byte* to) const {
    std::fill_n(to, HeadBytes(dtype), std::byte{0});
    for (int32_t i = 0; i < size; ++i) {
      StoreFloat(dtype, to, i, values[(token * heads + head) * size + i]);
    }
  }

  Bytes Rows(DType dtype) const {
    const int64_t count = std::ssize(values) / size;
    Bytes rows(count * HeadBytes(dtype));
    for (int64_t i = 0; i < count; ++i) {
      WriteHead(dtype, i / heads, i % heads, &rows[i * HeadBytes(dtype)]);
    }
    return rows;
  }
};

// Some positions of a cache, in a pool of NaN with room for four pages.
class Cache {
 public:
  Cache(const PageLayout& layout, DType sent, KeyRange positions)
      : layout_(layout), positions_(positions) {
    tensors_.push_back({layout.heads, layout.key_size});
    if (!layout.format.values_alias_keys) tensors_.push_back({layout.heads, layout.value_size});
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Dice dice(layout.key_size + i);
      Tensor& tensor = tensors_[i];
      tensor.values.resize(int64_t{positions.size()} * tensor.heads * tensor.size);
      for (float& value : tensor.values) value = dice.Normal();
      tensor.RoundTo(sent);
      sent_[i] = tensor.Rows(sent);
      tensor.RoundTo(StoredDType(i));
      read_[i] = tensor.Rows(sent);
    }
  }

  // Of the keys, then of the values.
  const std::array<Bytes, 2>& sent() const { return sent_; }
  const std::array<Bytes, 2>& read() const { return read_; }

  // A unit lies between pages, so that they are aligned no better than they must be.
  int32_t Page(int32_t index) const {
    return index * static_cast<int32_t>(layout_.bytes() / kPoolUnit + 1);
  }
  Bytes EmptyPool() const { return Bytes(Page(4) * kPoolUnit, kPoison); }

  void Write(std::span<const int32_t> pages, Bytes& pool) const {
    for (int32_t at = positions_.begin; at < positions_.end; ++at) {
      int64_t start = pages[at / 64 - positions_.begin / 64] * kPoolUnit;
      for (size_t i = 0; i < tensors_.size(); ++i) {
        const int64_t bytes = tensors_[i].HeadBytes(StoredDType(i));
        for (int32_t head = 0; head < layout_.heads; ++head, start += 64 * bytes) {
          tensors_[i].WriteHead(StoredDType(i), at - positions_.begin, head,
                                &pool[start + at % 64 * bytes]);
        }
      }
    }
  }

 private:
  DType StoredDType(size_t i) const {
    return i == 0 ? layout_.format.key_dtype : layout_.format.value_dtype;
  }

  PageLayout layout_;
  KeyRange positions_;
  std::vector<Tensor> tensors_;
  std::array<Bytes, 2> sent_;
  std::array<Bytes, 2> read_;
};

void RunInOneLaunch(const StoreBackend& backend, const StoreProblem& problem) {
  KernelPlan plan = backend.kernel->Plan(problem).value();
  EXPECT_EQ(plan.launches.size(), 1);
  const auto bytes = static_cast<size_t>(plan.workspace_bytes);
  EXPECT_EQ(plan.tables.size(), bytes);
  EXPECT_EQ(plan.Run({backend.memory->Poisoned(bytes), bytes}), absl::OkStatus());
}

bool Holds(Memory& memory, const void* data, const Bytes& expected) {
  Bytes bytes(expected.size());
  if (!bytes.empty()) memory.Download(data, bytes);
  return bytes == expected;
}

TEST_P(StoreKernelTest, TokensAreStoredInThePagesFormatAndReadBackInTheirOwn) {
  constexpr KeyRange kPositions = {125, 200};
  Memory& memory = *backend().memory;
  for (const PageLayout& layout : kLayouts) {
    for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
      SCOPED_TRACE(::testing::Message() << DTypeName(dtype) << " keys of " << layout.key_size);
      const Cache cache(layout, dtype, kPositions);
      const std::vector pages = {cache.Page(3), cache.Page(0), cache.Page(2)};
      Bytes pool = cache.EmptyPool();
      const std::span on_device(memory.Upload(pool), pool.size());
      StoreProblem::Tokens tokens = {layout,
                                     kPositions,
                                     pages,
                                     dtype,
                                     memory.Upload(cache.sent()[0]),
                                     memory.Upload(cache.sent()[1])};
      RunInOneLaunch(backend(), {.pool = on_device, .appends = {{tokens}}});
      cache.Write(pages, pool);
      EXPECT_TRUE(Holds(memory, on_device.data(), pool));

      tokens.k = memory.Poisoned(cache.read()[0].size());
      tokens.v = memory.Poisoned(cache.read()[1].size());
      RunInOneLaunch(backend(), {.pool = on_device, .reads = {tokens}});
      EXPECT_TRUE(Holds(memory, tokens.k, cache.read()[0]));
      EXPECT_TRUE(Holds(memory, tokens.v, cache.read()[1]));
      memory.Clear();
    }
  }
}

TEST_P(StoreKernelTest, OneLaunchCopiesASharedPageAndAppendsToTheCopy) {
  Memory& memory = *backend().memory;
  for (const PageLayout& layout : kLayouts) {
    const Cache old(layout, kFloat32, {0, 40});
    const Cache added(layout, kFloat16, {37, 38});
    const std::array shared = {old.Page(2)};
    const std::vector own = {old.Page(1)};
    Bytes pool = old.EmptyPool();
    old.Write(shared, pool);
    const StoreProblem::Tokens tokens = {layout,
                                         {37, 38},
                                         own,
                                         kFloat16,
                                         memory.Upload(added.sent()[0]),
                                         memory.Upload(added.sent()[1])};
    const StoreProblem problem = {.pool = {memory.Upload(pool), pool.size()},
                                  .appends = {{tokens, shared[0]}}};
    RunInOneLaunch(backend(), problem);
    // The same seed gives the same first tokens.
    Cache(layout, kFloat32, {0, 37}).Write(own, pool);
    added.Write(own, pool);
    EXPECT_TRUE(Holds(memory, problem.pool.data(), pool)) << layout.key_size;
  }
}

TEST_P(StoreKernelTest, ValuesRoundToNearestEvenAndOverflowToInfinity) {
  // From 2048, float16 has only the even numbers. It ends at 65504.
  const std::vector<float> sent = {2049, 2051, -65519, 65520};
  constexpr PageLayout kLayout = {{kFloat16, kFloat16, true}, 1, 4, 4};
  Memory& memory = *backend().memory;
  const std::span pool(memory.Poisoned(kLayout.bytes()), kLayout.bytes());
  const StoreProblem::Tokens tokens = {kLayout, {5, 6}, {0}, kFloat32, memory.Upload(sent)};
  RunInOneLaunch(backend(), {.pool = pool, .appends = {{tokens}}});
  RunInOneLaunch(backend(), {.pool = pool, .reads = {tokens}});
  std::vector<float> read(4);
  memory.Download(tokens.k, std::as_writable_bytes(std::span(read)));
  EXPECT_THAT(read, ElementsAre(2048, 2052, -65504, INFINITY));
}

TEST_P(StoreKernelTest, AStateKeepsEveryBit) {
  // Three tiles, and a last 16 bytes that are partly padding. Some of the words are NaN.
  constexpr int64_t kFloats = 40'001;
  Bytes state(RoundUp(4 * kFloats, 16));
  Dice dice(1);
  for (std::byte& byte : state) byte = static_cast<std::byte>(dice.Between(0, 255));
  Memory& memory = *backend().memory;
  const StoreProblem::StateCopy copy = {memory.Upload(state), memory.Poisoned(state.size() + 16),
                                        kFloats};
  RunInOneLaunch(backend(), {.state_copies = {copy}});
  state.resize(state.size() + 16, kPoison);
  EXPECT_TRUE(Holds(memory, copy.to, state));
}

// The rotation's matrix, as docs/caches.md defines it.
double Rotation(uint32_t size, uint32_t code, uint32_t element) {
  if (code / 128 != element / 128) return 0;
  const uint32_t group = std::min(RoundUp(size, 8) - code / 128 * 128, 128U);
  const uint32_t row = code % 128;
  const uint32_t column = element % 128;
  const uint32_t block = std::bit_floor(row ^ group);
  if (row / block != column / block) return 0;
  const int flips = std::popcount(column & column >> 1) + std::popcount(row & column % block);
  return (flips % 2 == 0 ? 1 : -1) / std::sqrt(block);
}

TEST_P(StoreKernelTest, CodesFollowTheirFormulaWithTheHostsBits) {
  Memory& memory = *backend().memory;
  for (const int32_t size : {1, 64, 72, 100, 128, 250, 576}) {
    const DType dtype = std::array{kFloat32, kFloat16, kBFloat16}[size % 3];
    SCOPED_TRACE(size);
    // Tokens 0 to 3 are zeros, the largest numbers, tiny ones, and constant. The last has a NaN.
    constexpr int32_t kTokens = 11;
    Tensor keys = {1, size, std::vector<float>(size_t{kTokens} * size)};
    Dice dice(size);
    for (int32_t i = size; i < kTokens * size; ++i) keys.values[i] = dice.Normal();
    for (int32_t i = 0; i < size; ++i) {
      keys.values[size + i] = std::copysign(MaxDecoded(dtype), keys.values[size + i]);
      keys.values[2 * size + i] *= dtype == kFloat16 ? 1e-3F : 1e-30F;
      keys.values[3 * size + i] = 1;
    }
    keys.values.back() = NAN;
    keys.RoundTo(dtype);
    const Bytes sent = keys.Rows(dtype);

    const PageLayout layout = {{kCodes, kCodes, true}, 1, size, size};
    const std::span pool(memory.Poisoned(2 * layout.bytes()), 2 * layout.bytes());
    const std::vector pages = {static_cast<int32_t>(layout.bytes() / kPoolUnit), 0};
    StoreProblem::Tokens tokens = {layout, {59, 59 + kTokens}, pages, dtype, memory.Upload(sent)};
    RunInOneLaunch(backend(), {.pool = pool, .appends = {{tokens}}});
    const int32_t pitch = RoundUp(size, 8);
    const int32_t row_bytes = RoundUp(CodedHeadBytes(size), 8);
    Bytes codes(size_t{kTokens} * row_bytes, kPoison);
    std::vector<float> read(size_t{kTokens} * RoundUp(size, 4));
    StoreProblem::Tokens as_codes = tokens;
    as_codes.k = memory.Upload(codes);
    as_codes.as_codes = {true};
    tokens.dtype = kFloat32;
    tokens.k = memory.Upload(read);
    RunInOneLaunch(backend(), {.pool = pool, .reads = {as_codes, tokens}});
    memory.Download(tokens.k, std::as_writable_bytes(std::span(read)));
    for (int64_t token = 0; token < kTokens; ++token) {
      std::byte* row = &codes[token * row_bytes];
      EncodeHead(dtype, &sent[token * keys.HeadBytes(dtype)], size, row, row + pitch);
    }
    ASSERT_TRUE(Holds(memory, as_codes.k, codes));

    EXPECT_TRUE(std::isnan(read[(kTokens - 1) * RoundUp(size, 4) + size - 1]));
    for (int64_t token = 0; token < kTokens - 1; ++token) {
      const std::byte* row = &codes[token * row_bytes];
      double errors = 0;
      double squares = 0;
      for (int32_t i = 0; i < size; ++i) {
        const double scale = LoadFloat(kFloat32, row + pitch, i / 128);
        double stored = 0;
        for (int32_t code = 0; code < pitch; ++code) {
          stored += scale * static_cast<int8_t>(row[code]) * Rotation(size, code, i);
        }
        ASSERT_NEAR(read[token * RoundUp(size, 4) + i], stored, 1e-4 * scale) << token << ", " << i;
        ASSERT_LE(std::abs(stored), MaxDecoded(dtype) * (1 + 1e-6));
        errors += std::pow(stored - keys.values[token * size + i], 2);
        squares += std::pow(keys.values[token * size + i], 2);
      }
      EXPECT_LE(std::sqrt(errors), (token == 1 ? 0.025 : 0.01) * std::sqrt(squares)) << token;
    }
    memory.Clear();
  }
}

TEST(PageLayout, CodesTakeLittleOverHalfOfSixteenBitsFromSize64) {
  for (int32_t size = 64; size <= kMaxHeadSize; ++size) {
    EXPECT_LE((PageLayout{{kCodes}, 1, size, size}).token_bytes(),
              0.54 * (PageLayout{{kFloat16}, 1, size, size}).token_bytes());
  }
}

TEST(PageLayout, ValuesThatAliasKeysTakeNoMemory) {
  EXPECT_EQ((PageLayout{{kBFloat16, kBFloat16, true}, 1, 576, 512}).bytes(), 64 * 1152);
  EXPECT_EQ((PageLayout{{kBFloat16, kFloat32}, 2, 576, 511}).bytes(), 2 * 64 * (1152 + 2048));
}

absl::StatusOr<StoreBackend> OpenCpuStore() {
  return StoreBackend{std::make_unique<HostMemory>(), cpu::MakeKernels(Threads())};
}

INSTANTIATE_TEST_SUITE_P(Cpu, StoreKernelTest, ::testing::Values(Opener{"Host", &OpenCpuStore}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace attnd::testing
