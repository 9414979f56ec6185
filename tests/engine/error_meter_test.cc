// How verification measures an error, and on which rows.
#include "kernels/reference/error_meter.h"

#include <cmath>
#include <cstdint>
#include <set>

#include "gtest/gtest.h"
#include "server/ops/common/row_sample.h"

namespace attnd::ops {
namespace {

TEST(ErrorMeter, ReportsTheRelativeNormAndTheLargestError) {
  ErrorMeter meter;
  meter.Add(3.5, 3);
  meter.Add(4, 4);
  EXPECT_DOUBLE_EQ(meter.Report(1, 1, 1).relative_error, 0.1);
  EXPECT_EQ(meter.Report(1, 1, 1).max_absolute_error, 0.5);
  EXPECT_TRUE(meter.Report(0.11, 1, 1).passed);
  EXPECT_FALSE(meter.Report(0.09, 1, 1).passed);
}

TEST(ErrorMeter, OnlyZerosMatchAReferenceOfZeros) {
  ErrorMeter meter;
  meter.Add(0, 0);
  EXPECT_TRUE(meter.Report(1e-5, 1, 1).passed);
  meter.Add(1e-30, 0);
  EXPECT_FALSE(meter.Report(1e-5, 1, 1).passed);
}

TEST(ErrorMeter, ForgivesOneStepOfAResultThatUnderflowsAndNoMore) {
  ErrorMeter meter(DType::kFloat16);
  meter.Add(0x1p-24, 0x1.6p-24);
  EXPECT_TRUE(meter.Report(1e-3, 1, 1).passed);
  meter.Add(0x3p-24, 0x1.6p-24);
  EXPECT_FALSE(meter.Report(1e-3, 1, 1).passed);
}

TEST(ErrorMeter, CountsOnlyTheDistanceFromWhatIsRight) {
  ErrorMeter meter;
  meter.Add(3.25, 3, {2.5, 3.5});
  meter.Add(2.5, 4, {3, 4.5});
  EXPECT_DOUBLE_EQ(meter.Report(1, 1, 1).relative_error, 0.1);
  EXPECT_EQ(meter.Report(1, 1, 1).max_absolute_error, 1.5);
  meter.Add(1, NAN, {0, 2});
  EXPECT_FALSE(meter.Report(1, 1, 1).passed);
}

TEST(RowSample, SpreadsOverHeadsAndPositions) {
  // 16 heads of 4,096 queries, which a plain stride would sample at one position.
  const RowSample sample(16 * 4096, /*seconds=*/1e6);
  ASSERT_EQ(sample.size(), 16);
  std::set<int64_t> eighths;
  for (int64_t i = 0; i < sample.size(); ++i) {
    EXPECT_EQ(sample[i] / 4096, i);
    eighths.insert(sample[i] % 4096 / 512);
  }
  EXPECT_EQ(eighths.size(), 8);
}

}  // namespace
}  // namespace attnd::ops
