#include "server/store/page_pool.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/fake_device.h"
#include "server/store/layer.h"
#include "tests/engine/page_source.h"

namespace attnd::store {
namespace {

using ::testing::HasSubstr;
using PageRefs = std::vector<PageRef>;

constexpr int64_t kPage = 2048;
constexpr KeyFormat kFormat = {.key_size = 4, .value_size = 4};

StateFormat StateOf(int32_t floats) { return {.key_size = floats}; }

std::vector<std::byte> Noise(uint64_t seed, int64_t bytes) {
  std::vector<std::byte> noise(bytes);
  std::ranges::generate(noise, [random = std::minstd_rand(seed)]() mutable {
    return static_cast<std::byte>(random() >> 8);
  });
  return noise;
}

PageSet SetOf(std::span<const PageRef> pages) {
  PageSet set;
  for (const PageRef& page : pages) set.Add(page);
  return set;
}

// Each page holds noise that is seeded with its id.
class Pages : public ::testing::Test {
 protected:
  // Sizes are in pages.
  void Start(int64_t on_device, int64_t memory = 0, int64_t disk = 0,
             const std::string& folder = ::testing::TempDir()) {
    device = FakeDevice::Create({.memory_bytes = 256, .cache_bytes = on_device * kPage});
    pool.emplace(*device, budget, SpillOptions{memory * kPage, disk * kPage, folder, cold_after});
  }

  void TearDown() override {
    EXPECT_TRUE(Soon([&] {
      const PoolUsage now = pool->usage();
      return now.used_bytes + now.spill_memory.used_bytes + now.spill_disk.used_bytes == 0 &&
             !pool->has_absent_pages();
    }));
    EXPECT_EQ(pool->usage().unsaved.used_bytes, 0);
    pool.reset();
    EXPECT_EQ(budget.used(), 0);
  }

  std::future<absl::Status> Wait(const PageSet& set) {
    std::promise<absl::Status> promise;
    std::future<absl::Status> pinned = promise.get_future();
    pool->WaitToPin(set, [promise = std::move(promise)](absl::Status status) mutable {
      promise.set_value(std::move(status));
    });
    return pinned;
  }
  absl::Status Pin(const PageSet& set) {
    return pool->TryPin(set) ? absl::OkStatus() : Wait(set).get();
  }

  std::span<std::byte> Bytes(int32_t unit, const PageRef& page) const {
    return device->cache_memory().subspan(unit * kPoolUnit, page.bytes());
  }
  bool IsIntact(int32_t unit, const PageRef& page) const {
    return std::ranges::equal(Bytes(unit, page), Noise(page.id(), page.bytes()));
  }

  absl::StatusOr<PageRefs> Make(int64_t count, const PageFormat& format = kFormat,
                                const std::shared_ptr<Quota>& quota = nullptr) {
    ABSL_ASSIGN_OR_RETURN(PageRefs pages, pool->Allocate(count, format, quota));
    PageSet set;
    for (const PageRef& page : pages) set.AddWritten(page);
    ABSL_RETURN_IF_ERROR(Pin(set));
    for (const PageRef& page : pages) {
      std::ranges::copy(Noise(page.id(), page.bytes()), Bytes(page.unit(), page).begin());
    }
    pool->Unpin(set);
    return pages;
  }

  absl::Status Load(std::span<const PageRef> pages) {
    const PageSet set = SetOf(pages);
    ABSL_RETURN_IF_ERROR(Pin(set));
    pool->Unpin(set);
    return absl::OkStatus();
  }
  absl::Status Check(std::span<const PageRef> pages) {
    const PageSet set = SetOf(pages);
    ABSL_RETURN_IF_ERROR(Pin(set));
    for (const PageRef& page : pages) EXPECT_TRUE(IsIntact(page.unit(), page)) << page.id();
    pool->Unpin(set);
    return absl::OkStatus();
  }
  absl::Status Check(const PageList& list) {
    const PageSet set = {.lists = {&list}};
    ABSL_RETURN_IF_ERROR(Pin(set));
    for (size_t i = 0; i < list.pages.size(); ++i) {
      EXPECT_TRUE(IsIntact(list.table[i], list.pages[i])) << list.pages[i].id();
    }
    pool->Unpin(set);
    return absl::OkStatus();
  }

  // It counts as a use.
  bool IsOnDevice(const PageRefs& pages) {
    const PageSet set = SetOf(pages);
    const bool pinned = pool->TryPin(set);
    if (pinned) pool->Unpin(set);
    return pinned;
  }

  static std::vector<std::byte> Contents(const PageRefs& pages) {
    std::vector<std::byte> all;
    for (const PageRef& page : pages) {
      std::ranges::copy(Noise(page.id(), page.bytes()), std::back_inserter(all));
    }
    return all;
  }
  std::shared_ptr<TestSource> Save(const PageRefs& pages) {
    const auto source = std::make_shared<TestSource>(Contents(pages));
    pool->SetSource(pages, {source});
    return source;
  }
  std::pair<PageRefs, std::shared_ptr<TestSource>> Open(int64_t count, uint8_t name = 0,
                                                        bool remote = false) {
    const auto source = std::make_shared<TestSource>(std::vector<std::byte>());
    source->number = name;
    source->remote = remote;
    PageRefs pages = pool->FromSource(count, kFormat, {source}).value();
    source->bytes = Contents(pages);
    return {std::move(pages), source};
  }

  // Pages that were copied from the device and are still there, if none was copied twice.
  int64_t CopiedAhead() const {
    const PoolUsage now = pool->usage();
    const int64_t left = now.unsaved.used_bytes + now.paging.loaded_bytes - now.used_bytes;
    return (now.paging.spilled_bytes - left) / kPage;
  }
  void Overwrite(const PageRef& page, std::byte value) {
    PageSet set;
    set.AddWritten(page);
    ASSERT_EQ(Pin(set), absl::OkStatus());
    std::ranges::fill(Bytes(page.unit(), page), value);
    pool->Unpin(set);
  }
  bool IsFilledWith(const PageRef& page, std::byte value) {
    std::vector<std::byte> copy(page.bytes());
    return pool->CopyToHost({&page, 1}, copy).ok() &&
           std::ranges::count(copy, value) == page.bytes();
  }

  // So long that no page becomes cold.
  std::chrono::microseconds cold_after = std::chrono::hours(1);
  HostBudget budget{1 << 24};
  std::unique_ptr<FakeDevice> device;
  std::optional<PagePool> pool;
};

TEST_F(Pages, GoBackWithTheirLastReference) {
  Start(8);
  std::optional first = Make(1).value().front();
  EXPECT_TRUE(first->is_only_reference());
  std::optional second = first;
  EXPECT_FALSE(first->is_only_reference());
  first.reset();
  EXPECT_EQ(pool->usage().used_bytes, kPage);
  second.reset();
  EXPECT_EQ(pool->usage().used_bytes, 0);
}

TEST_F(Pages, AForkCopiesOnlyTheLastPageWhenItAppends) {
  Start(8);
  const KeyLayer parent = Extend({kFormat}, 130, false, *pool, budget).value();
  EXPECT_TRUE(parent.last.is_only_reference());
  const KeyLayer fork = Extend(parent, 131, /*owns_last_page=*/false, *pool, budget).value();
  EXPECT_EQ(fork.earlier, parent.earlier);
  EXPECT_NE(fork.last.id(), parent.last.id());
  EXPECT_EQ(pool->usage().unsaved.used_bytes, 4 * kPage);

  // Its last page is one of the others' earlier ones.
  const KeyLayer shorter = Narrow(parent, {0, 100}, budget).value();
  EXPECT_EQ(shorter.last.id(), parent.PageOf(99).id());
  EXPECT_FALSE(shorter.last.is_only_reference());
}

TEST_F(Pages, TheLeastRecentlyUsedGoToMemoryAndThenToDisk) {
  Start(7, 3, 16);
  const PageRefs a = Make(3).value();
  const PageRefs b = Make(3).value();
  ASSERT_EQ(Check(a), absl::OkStatus());
  const PageRefs c = Make(3).value();
  EXPECT_EQ(pool->usage().spill_memory.used_bytes, 3 * kPage);
  EXPECT_EQ(pool->usage().spill_disk.used_bytes, 0);
  EXPECT_TRUE(IsOnDevice(a));
  EXPECT_FALSE(IsOnDevice(b));

  const PageRefs d = Make(3).value();
  EXPECT_TRUE(IsOnDevice(a));
  EXPECT_FALSE(IsOnDevice(c));
  EXPECT_EQ(pool->usage().spill_disk.used_bytes, 3 * kPage);
  for (const PageRefs* pages : {&b, &c, &d, &a}) EXPECT_EQ(Check(*pages), absl::OkStatus());
}

TEST_F(Pages, ThatHaveNotChangedAreWrittenOutOnce) {
  Start(4, 32);
  const std::vector all = {Make(3).value(), Make(3).value(), Make(3).value()};
  for (int round = 0; round < 4; ++round) {
    for (const PageRefs& pages : all) ASSERT_EQ(Check(pages), absl::OkStatus());
  }
  EXPECT_EQ(pool->usage().paging.spilled_bytes, 9 * kPage);
  EXPECT_GE(pool->usage().paging.loaded_bytes, 24 * kPage);
}

// Of 1,280 pages the host can keep 800 for good, and a fifth of the others. So at best 3 in 8 of
// those that leave are copied again.
TEST_F(Pages, OfContextsThatTakeTurnsKeepMostOfTheirCopies) {
  Start(1024, 896);
  std::vector<PageRefs> contexts;
  while (contexts.size() < 5) contexts.push_back(Make(256).value());
  for (int turn = 0; turn < 20; ++turn) {
    const int64_t before = pool->usage().paging.spilled_bytes;
    for (int layer = 0; layer < 16; ++layer) {
      ASSERT_EQ(Load(std::span(contexts[turn % 5]).subspan(layer * 16, 16)), absl::OkStatus());
    }
    if (turn < 10) continue;
    EXPECT_LT(pool->usage().paging.spilled_bytes - before, 160 * kPage) << turn;
  }
  for (const PageRefs& pages : contexts) EXPECT_EQ(Check(pages), absl::OkStatus());
}

TEST_F(Pages, ThatNeverLeaveLoseTheirCopiesToThoseThatDo) {
  Start(320, 480);
  const PageRefs busy = Make(256).value();
  ASSERT_EQ(Make(320).status(), absl::OkStatus());
  ASSERT_EQ(Pin(SetOf(busy)), absl::OkStatus());
  std::vector<PageRefs> others(8);
  for (int i = 0; i < 256; ++i) others[i % 8].push_back(Make(1).value().front());
  const auto take_turns = [&](int rounds) {
    const int64_t before = pool->usage().paging.spilled_bytes;
    for (int turn = 0; turn < 8 * rounds; ++turn) {
      EXPECT_EQ(Load(others[turn % 8]), absl::OkStatus());
    }
    return pool->usage().paging.spilled_bytes - before;
  };
  take_turns(32);
  EXPECT_EQ(take_turns(2), 0);
  pool->Unpin(SetOf(busy));
}

TEST_F(Pages, OfANearlyFullPoolHaveHostMemoryPinnedForThemAheadOfTime) {
  Start(64, 100);
  const PageRefs old = Make(50).value();
  EXPECT_EQ(device->pinned_bytes(), 0);
  const PageRefs recent = Make(10).value();
  EXPECT_TRUE(Soon([&] { return device->pinned_bytes() == 100 * kPage; }));
  EXPECT_EQ(pool->usage().paging.spilled_bytes, 0);
}

TEST_F(Pages, OfANearlyFullPoolAreCopiedOutAheadOfTime) {
  constexpr KeyFormat kLarge = {.heads = 128, .key_size = 4, .value_size = 4};
  constexpr int64_t kLargePage = 128 * kPage;
  Start(128 * 64, 128 * 128);
  const PageRefs old = Make(28, kLarge).value();
  EXPECT_EQ(pool->usage().paging.spilled_bytes, 0);
  const PageRefs recent = Make(32, kLarge).value();
  ASSERT_TRUE(Soon([&] { return pool->usage().paging.spilled_bytes == 32 * kLargePage; }));
  EXPECT_EQ(pool->usage().used_bytes, 60 * kLargePage);

  // A page that is written again loses its copy.
  Overwrite(old[0], std::byte{7});
  ASSERT_EQ(Make(64, kLarge).status(), absl::OkStatus());
  EXPECT_TRUE(IsFilledWith(old[0], std::byte{7}));
  EXPECT_EQ(Check(std::span(old).subspan(1)), absl::OkStatus());
  EXPECT_EQ(Check(recent), absl::OkStatus());
}

TEST_F(Pages, OfAPrefillLeaveRoomForSteps) {
  constexpr KeyFormat kLarge = {.heads = 128, .key_size = 4, .value_size = 4};
  Start(128 * 128, 128 * 128);
  const auto add = [&](int64_t count, PageRefs& pages) {
    PageSet set;
    for (const PageRef& page : pages = pool->Allocate(count, kLarge).value()) set.AddWritten(page);
    const bool fits = pool->TryPin(set);
    if (fits) pool->Unpin(set);
    return fits;
  };
  PageRefs old;
  PageRefs prefill;
  PageRefs step;
  ASSERT_TRUE(add(58, old));
  EXPECT_FALSE(add(70, prefill));
  EXPECT_EQ(pool->usage().used_bytes, 58 * kLarge.bytes());
  EXPECT_TRUE(add(1, step));
}

// The copies of the pages that came back fill the host, and must give way.
TEST_F(Pages, ThatAreNextToLeaveAreCopiedBeforeOthersComeBack) {
  cold_after = std::chrono::milliseconds(1);
  Start(64, 32);
  PageRefs pages;
  while (pages.size() < 80) pages.push_back(Make(1).value().front());
  for (int turn = 0; turn < 20; ++turn) {
    ASSERT_EQ(Check(std::span(pages).subspan(turn % 10 * 8, 8)), absl::OkStatus());
    ASSERT_TRUE(Soon([&] { return CopiedAhead() >= 7; })) << turn;
  }
  device->FailNext(FakeDevice::Step::kCopyToHost, absl::InternalError("no copy was due"));
  EXPECT_EQ(Check(std::span(pages).first(6)), absl::OkStatus());
}

TEST_F(Pages, GoFromAFullHostToDiskAheadOfTime) {
  cold_after = std::chrono::milliseconds(1);
  Start(64, 32, 64);
  PageRefs pages;
  while (pages.size() < 96) pages.push_back(Make(1).value().front());
  ASSERT_TRUE(Soon([&] { return CopiedAhead() >= 7; }));
  EXPECT_GE(pool->usage().spill_disk.used_bytes, 7 * kPage);
  EXPECT_GE(pool->usage().spill_memory.used_bytes, 8 * kPage);

  // It is among those that were copied.
  Overwrite(pages[35], std::byte{7});
  const PageRef rewritten = pages[35];
  pages.erase(pages.begin() + 35);
  for (size_t i = 0; i < pages.size(); i += 5) {
    EXPECT_EQ(Check(std::span(pages).subspan(i, 5)), absl::OkStatus());
  }
  EXPECT_FALSE(IsOnDevice({rewritten}));
  EXPECT_TRUE(IsFilledWith(rewritten, std::byte{7}));
}

TEST_F(Pages, AreRefusedOnlyWhenEveryTierIsFullAndCanThenStillBeRead) {
  Start(8, 8, 8);
  PageRefs pages;
  absl::StatusOr<PageRefs> more;
  while ((more = Make(1)).ok()) pages.push_back(more->front());
  EXPECT_TRUE(absl::IsResourceExhausted(more.status()));
  EXPECT_THAT(more.status().message(), HasSubstr("--spill-disk"));
  ASSERT_EQ(pages.size(), 24 - 3);
  for (size_t i = 0; i + 8 <= pages.size(); ++i) {
    EXPECT_EQ(Check(std::span(pages).subspan(i * 5 % 14, 8)), absl::OkStatus());
  }
  EXPECT_TRUE(absl::IsInvalidArgument(Check(std::span(pages).first(9))));
}

TEST_F(Pages, AreCompactedForALargerOne) {
  Start(64);
  PageList list = {Make(64).value()};
  std::erase_if(list.pages, [](const PageRef& page) { return page.id() % 2 == 0; });
  ASSERT_EQ(Check(list), absl::OkStatus());
  const PageRefs state = Make(1, StateOf(32 * kPage / 4)).value();
  EXPECT_EQ(pool->usage().used_bytes, 64 * kPage);
  EXPECT_EQ(Check(list), absl::OkStatus());
  EXPECT_EQ(Check(state), absl::OkStatus());
}

TEST_F(Pages, ThatArePinnedAreNotCompacted) {
  Start(3);
  PageList list = {Make(3).value()};
  list.pages = {list.pages[1]};
  const PageSet running = {.lists = {&list}};
  ASSERT_TRUE(pool->TryPin(running));
  auto state = std::async([&] { return Make(1, StateOf(2 * kPage / 4)); });
  EXPECT_EQ(state.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  EXPECT_EQ(list.pages[0].unit(), kPage / kPoolUnit);
  pool->Unpin(running);
  EXPECT_EQ(state.get().status(), absl::OkStatus());
  EXPECT_EQ(Check(list), absl::OkStatus());
}

TEST_F(Pages, ACallThatNeedsThemAllIsNotStarvedByOverlappingOnes) {
  Start(4, 16);
  const PageRefs large = Make(4).value();
  const PageRefs small = Make(1).value();
  const PageSet hot = SetOf(small);
  const PageSet all = SetOf(large);
  ASSERT_TRUE(pool->TryPin(hot));
  std::future<absl::Status> pinned = Wait(all);
  int passed = 0;
  for (; pool->TryPin(hot); ++passed) pool->Unpin(hot);
  EXPECT_GT(passed, 100);
  pool->Unpin(hot);
  ASSERT_EQ(pinned.get(), absl::OkStatus());
  pool->Unpin(all);
  EXPECT_TRUE(Check(small).ok());
}

TEST_F(Pages, FromASourceTakeNoRoomUntilTheyAreNeeded) {
  Start(64);
  const auto [pages, source] = Open(1000);
  EXPECT_EQ(pool->usage().used_bytes + pool->usage().unsaved.used_bytes, 0);
  EXPECT_FALSE(pages[0].is_only_reference());
  EXPECT_EQ(Check(std::span(pages).first(64)), absl::OkStatus());
  EXPECT_EQ(source->reads, 8);
  EXPECT_EQ(Check(std::span(pages).last(64)), absl::OkStatus());
  EXPECT_EQ(pool->SourcesOf(pages)[999].offset, 999 * kPage);

  source->damaged_at = 100 * kPage;
  EXPECT_EQ(Check(std::span(pages).subspan(90, 20)), absl::DataLossError("the blob is damaged"));
  EXPECT_EQ(Check(std::span(pages).subspan(101, 20)), absl::OkStatus());
  Save(pages);
  EXPECT_EQ(Check(std::span(pages).subspan(90, 20)), absl::OkStatus());
}

TEST_F(Pages, FromASourceAreRefusedWhenUnsavedOnesFillEveryTier) {
  Start(4);
  const auto [saved, source] = Open(2);
  const PageRefs unsaved = Make(3).value();
  EXPECT_TRUE(absl::IsResourceExhausted(Check(saved)));
  EXPECT_EQ(Check(unsaved), absl::OkStatus());
  Save(unsaved);
  EXPECT_EQ(Check(saved), absl::OkStatus());
}

TEST_F(Pages, WithASourceAreDroppedAndCountAgainstNoQuota) {
  Start(4, 16);
  const auto quota = std::make_shared<Quota>(5 * kPage);
  const PageRefs saved = Make(3, kFormat, quota).value();
  EXPECT_THAT(Make(3, kFormat, quota).status().message(), HasSubstr("per-caller"));
  const auto source = Save(saved);
  const PageRefs next = Make(4, kFormat, quota).value();
  EXPECT_EQ(quota->used, 4 * kPage);
  EXPECT_FALSE(IsOnDevice(saved));
  // The pool may have put one of the new ones aside, to keep some room free.
  EXPECT_LE(pool->usage().paging.spilled_bytes, kPage);
  EXPECT_EQ(Check(saved), absl::OkStatus());
  EXPECT_GT(source->reads, 0);
}

TEST_F(Pages, AreFoundWeaklyWhileAnythingRefersToThem) {
  Start(4);
  auto [pages, source] = Open(1);
  const WeakPageRef weak(pages[0]);
  EXPECT_EQ(weak.Lock(), pages[0]);
  pages.clear();
  EXPECT_FALSE(weak.Lock());
  EXPECT_EQ(source.use_count(), 1);
}

TEST_F(Pages, OfANamedSourceStayUntilTheirRoomIsNeeded) {
  Start(8);
  auto [pages, source] = Open(6, /*name=*/1);
  ASSERT_EQ(Check(pages), absl::OkStatus());
  pages.clear();
  EXPECT_EQ(pool->usage().used_bytes, 0);
  EXPECT_EQ(source.use_count(), 1);
  EXPECT_FALSE(IsOnDevice(Open(6, /*name=*/2).first));

  std::tie(pages, source) = Open(6, /*name=*/1);
  EXPECT_EQ(pool->usage().used_bytes, 6 * kPage);
  EXPECT_EQ(Check(pages), absl::OkStatus());
  EXPECT_EQ(source->reads, 0);
  pages.clear();
  EXPECT_EQ(Make(8).status(), absl::OkStatus());
  EXPECT_TRUE(Soon([&] { return budget.used() == 0; }));
}

TEST_F(Pages, OfARemoteSourceAreFetchedOnceWhileTheTiersHaveRoom) {
  Start(4, 4, 16);
  auto opened = Open(18, /*name=*/1, /*remote=*/true);
  auto& pages = opened.first;
  auto& source = opened.second;
  const auto check_all = [&] {
    for (size_t i = 0; i < pages.size(); i += 3) {
      EXPECT_EQ(Check(std::span(pages).subspan(i, 3)), absl::OkStatus());
    }
  };
  check_all();
  pages.clear();
  std::tie(pages, source) = Open(18, /*name=*/1, /*remote=*/true);
  check_all();
  EXPECT_EQ(source->reads, 0);

  // Their copies keep no other page out.
  PageRefs unsaved;
  for (int i = 0; i < 24 - 3; ++i) unsaved.push_back(Make(1).value().front());
  unsaved.clear();
  check_all();
  EXPECT_GT(source->reads, 0);
}

TEST_F(Pages, ThatWaitForARemoteSourceDelayNoOthers) {
  Start(64, 8, 64);
  const PageRefs spilled = Make(30).value();
  ASSERT_EQ(Make(64).status(), absl::OkStatus());
  const auto [remote, source] = Open(200, /*name=*/0, /*remote=*/true);
  source->shut = true;
  std::vector<PageSet> sets;
  for (size_t i = 0; i < remote.size(); i += 2)
    sets.push_back(SetOf(std::span(remote).subspan(i, 2)));
  std::atomic<size_t> answered = 0;
  for (const PageSet& set : sets) {
    pool->WaitToPin(set, [&](const absl::Status& status) {
      EXPECT_EQ(status, absl::OkStatus());
      pool->Unpin(set);
      ++answered;
    });
  }
  EXPECT_TRUE(Soon([&reads = source->reads] { return reads == 12; }));
  EXPECT_EQ(Check(spilled), absl::OkStatus());
  EXPECT_EQ(Check(Open(30).first), absl::OkStatus());
  EXPECT_EQ(answered, 0);
  source->Open();
  EXPECT_TRUE(Soon([&] { return answered == sets.size(); }));
}

TEST_F(Pages, AreCopiedToTheHostFromEveryTierAndStayThere) {
  Start(8, 4, 16);
  PageRefs pages = Open(3).first;
  for (int i = 0; i < 20; ++i) {
    pages.push_back(Make(1, i % 3 == 0 ? PageFormat(StateOf(333)) : kFormat).value().front());
  }
  ASSERT_GT(pool->usage().spill_disk.used_bytes, 0);
  std::vector<std::byte> copy(Contents(pages).size());
  ASSERT_EQ(pool->CopyToHost(pages, copy), absl::OkStatus());
  EXPECT_TRUE(copy == Contents(pages));
  EXPECT_EQ(pool->usage().paging.loaded_bytes, 0);
}

TEST_F(Pages, InADamagedSpillFileAreLost) {
  namespace fs = std::filesystem;
  Start(3, 0, 16);
  const std::vector all = {Make(2).value(), Make(2).value(), Make(2).value(), Make(3).value()};
  fs::path file;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    const std::string target = fs::read_symlink(entry, gone);
    if (target.find("attnd-spill-") == std::string::npos) continue;
    EXPECT_FALSE(fs::exists(target.substr(0, target.find(" (deleted)"))));
    file = entry;
  }
  ASSERT_FALSE(file.empty());
  std::fstream(file, std::ios::in | std::ios::out).seekp(100) << "damage";
  EXPECT_TRUE(absl::IsDataLoss(Check(all[0])));
  EXPECT_EQ(Check(all[1]), absl::OkStatus());
  fs::resize_file(file, 0);
  EXPECT_TRUE(absl::IsDataLoss(Check(all[2])));
}

TEST_F(Pages, StayWhenTheDiskCannotBeWritten) {
  Start(4, 0, 16, ::testing::TempDir() + "/attnd-no-such-folder");
  const PageRefs first = Make(3).value();
  const absl::Status refusal = Make(3).status();
  EXPECT_TRUE(absl::IsResourceExhausted(refusal));
  EXPECT_THAT(refusal.message(), HasSubstr("--spill-folder"));
  EXPECT_EQ(Check(first), absl::OkStatus());
}

TEST_F(Pages, SurviveACopyThatFails) {
  Start(5, 16);
  const PageRefs first = Make(4).value();
  device->FailNext(FakeDevice::Step::kCopyToHost, absl::InternalError("no DMA"));
  EXPECT_EQ(Make(5).status(), absl::InternalError("no DMA"));
  const PageRefs second = Make(4).value();
  device->FailNext(FakeDevice::Step::kCopyToDevice, absl::InternalError("no DMA"));
  EXPECT_EQ(Check(first), absl::InternalError("no DMA"));
  EXPECT_EQ(Check(first), absl::OkStatus());
  EXPECT_EQ(Check(second), absl::OkStatus());
}

// Each caller needs up to three quarters of the pool at once, and together they fill every tier.
TEST_F(Pages, OfAllSizesKeepTheirBytesAmongGreedyCallers) {
  cold_after = std::chrono::microseconds(200);
  Start(48, 20, 100);
  const auto call = [&](uint32_t seed) {
    std::mt19937 random(seed);
    std::vector<std::unique_ptr<PageList>> lists;
    for (int i = 0; i < 150; ++i) {
      const int32_t floats = std::array{100, 512, 1500, 4608}[random() % 4];
      if (auto pages = Make(1 + random() % (floats > 2000 ? 4 : 10), StateOf(floats)); pages.ok()) {
        lists.push_back(std::make_unique<PageList>(*std::move(pages)));
      } else {
        EXPECT_THAT(pages.status().message(), HasSubstr("more bytes"));
      }
      if (random() % 4 == 0) {
        auto pages = Open(6, /*name=*/1 + random() % 3 + 3 * seed, /*remote=*/seed % 2 == 0).first;
        EXPECT_EQ(Check(pages), absl::OkStatus());
      }
      if (lists.empty()) continue;
      std::ranges::shuffle(lists, random);
      pool->Prefetch({.lists = {lists.back().get()}});
      const PageList& list = *lists.front();
      if (random() % 4 == 0) {
        const PageSet unwanted = SetOf(list.pages);
        std::future<absl::Status> pinned = Wait(unwanted);
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
        if (!pool->StopWaiting(unwanted) && pinned.get().ok()) pool->Unpin(unwanted);
      } else if (std::vector copy(Contents(list.pages).size(), std::byte{}); random() % 4 == 0) {
        EXPECT_EQ(pool->CopyToHost(list.pages, copy), absl::OkStatus());
        EXPECT_TRUE(copy == Contents(list.pages));
      }
      EXPECT_EQ(Check(list), absl::OkStatus());
      if (random() % 2 == 0 || lists.size() > 4) lists.pop_back();
    }
  };
  {
    std::vector<std::jthread> callers(4);
    for (uint32_t seed = 0; std::jthread& caller : callers) caller = std::jthread(call, ++seed);
  }
  EXPECT_GT(pool->usage().paging.misses, 300);
}

}  // namespace
}  // namespace attnd::store
