#include "server/store/page_pool.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "gtest/gtest.h"
#include "server/device/fake_device.h"
#include "server/store/layer.h"

namespace attnd::store {
namespace {

// 2,048 bytes a page.
constexpr KeyFormat kFormat = {.key_size = 4, .value_size = 4};

class Pages : public ::testing::Test {
 protected:
  absl::Status Move(const PageRef& page) {
    return pool.Move(page, [](std::span<const std::byte> from, std::byte* to) {
      std::memcpy(to, from.data(), from.size());
      return absl::OkStatus();
    });
  }

  std::unique_ptr<FakeDevice> device = FakeDevice::Create({.cache_bytes = 8 * 2048});
  PagePool pool{*device};
  HostBudget budget{1 << 20};
};

TEST_F(Pages, GoBackWithTheirLastReference) {
  std::optional first = pool.Allocate(1, kFormat).value().front();
  EXPECT_TRUE(first->is_only_reference());
  std::optional second = first;
  EXPECT_FALSE(first->is_only_reference());
  first.reset();
  EXPECT_EQ(pool.used(), 2048);
  second.reset();
  EXPECT_EQ(pool.used(), 0);
}

TEST_F(Pages, MoveOnlyBetweenLaunchesAndKeepTheirIdsAndBytes) {
  const PageList list = {pool.Allocate(2, kFormat).value()};
  const std::vector<PageRef>& pages = list.pages;
  const uint64_t id = pages[0].id();
  {
    Pins launch;
    EXPECT_TRUE(std::ranges::equal(launch.Table(list), std::array{0, 8}));
    *launch.Address(pages[0]) = std::byte{42};
    EXPECT_TRUE(absl::IsFailedPrecondition(Move(pages[0])));
  }
  ASSERT_EQ(Move(pages[0]), absl::OkStatus());
  Pins launch;
  EXPECT_TRUE(std::ranges::equal(launch.Table(list), std::array{16, 8}));
  EXPECT_EQ(*launch.Address(pages[0]), std::byte{42});
  EXPECT_EQ(pages[0].id(), id);
  EXPECT_EQ(pool.used(), 2 * 2048);
}

TEST_F(Pages, AForkCopiesOnlyTheLastPageWhenItAppends) {
  const KeyLayer parent = Extend({kFormat}, 130, false, pool, budget).value();
  EXPECT_TRUE(parent.last.is_only_reference());
  const KeyLayer fork = Extend(parent, 131, /*owns_last_page=*/false, pool, budget).value();
  EXPECT_EQ(fork.earlier, parent.earlier);
  EXPECT_NE(fork.last.id(), parent.last.id());
  EXPECT_EQ(pool.used(), 4 * 2048);

  // Its last page is one of the others' earlier ones.
  const KeyLayer shorter = Narrow(parent, {0, 100}, budget).value();
  EXPECT_EQ(shorter.last.id(), parent.PageOf(99).id());
  EXPECT_FALSE(shorter.last.is_only_reference());
}

}  // namespace
}  // namespace attnd::store
