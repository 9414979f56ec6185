// What Plan and Run promise, whatever the kernel.
#include <algorithm>
#include <array>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/backend.h"

namespace attnd::testing {
namespace {

using ::testing::Each;
using ::testing::FloatEq;
using ::testing::HasSubstr;

const Kernels& Cpu() {
  static const auto kernels = cpu::MakeKernels(Threads());
  return *kernels;
}

// One head of size 4, with no memory behind it.
AttentionProblem Attention(int32_t queries, int32_t keys) {
  return {.q = {nullptr, queries, 1, 4},
          .k = {nullptr, keys, 1, 4},
          .v = {nullptr, keys, 1, 4},
          .out = {nullptr, queries, 1, 4},
          .sequences = {{.q_len = queries, .kv_len = keys}}};
}

GatedDeltaProblem GatedDelta(int32_t length) {
  const InputView in = {nullptr, length, 2, 4};
  return {.q = in, .k = in, .v = in, .out = {nullptr, length, 2, 4}, .sequences = {{0, length}}};
}

// 70 tokens for the two pages of its pool, and a move of each other kind.
StoreProblem Store() {
  static constexpr PageLayout kLayout = {{}, 1, 4, 4};
  alignas(kPoolUnit) static std::array<std::byte, 4096> pool;
  const StoreProblem::Tokens tokens = {kLayout,         {10, 80},    {8, 0},
                                       DType::kFloat32, pool.data(), pool.data()};
  return {pool, {{tokens, 0}}, {tokens}, {{pool.data(), pool.data(), 4}}};
}

std::string Refusal(const auto& problems) {
  const absl::Status status = Cpu().Plan(problems).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
  return std::string(status.message());
}

TEST(KernelPlan, TheCostAloneIsThatOfTheFullPlanAndCannotRun) {
  const auto expect_same = [](const auto& problem) {
    const KernelPlan full = Cpu().Plan(problem).value();
    KernelPlan cost = Cpu().Plan(problem, Planning::kCostOnly).value();
    EXPECT_GT(full.workspace_bytes, 0);
    EXPECT_EQ(cost.workspace_bytes, full.workspace_bytes);
    EXPECT_GT(full.seconds, 0);
    EXPECT_EQ(cost.seconds, full.seconds);
    EXPECT_EQ(cost.kernels, full.kernels);
    std::vector<std::byte> workspace(cost.workspace_bytes);
    EXPECT_THAT(cost.Run(workspace).message(), HasSubstr("cost only"));
  };
  expect_same(Attention(700, 700));
  expect_same(Attention(2, 10'000));
  expect_same(GatedDelta(100));
  expect_same(Store());
  constexpr SoftmaxIndex kLine = {1, 1, 1, 1 << 20};
  expect_same(SoftmaxProblem{
      .shape = kLine, .x_strides = DenseStrides(kLine), .out_strides = DenseStrides(kLine)});
}

TEST(KernelPlan, TheCostOfMoreTilesThanMemoryHoldsIsFoundWithoutThem) {
  AttentionProblem problem = Attention(INT32_MAX / 2, 1);
  problem.q.heads = problem.k.heads = problem.v.heads = problem.out.heads = 1 << 16;
  EXPECT_GT(Cpu().Plan(problem, Planning::kCostOnly).value().workspace_bytes, int64_t{1} << 40);
}

TEST(KernelPlan, KeysThatManySequencesShareAreNotSplit) {
  AttentionProblem problem = Attention(1, 10'000);
  const auto launches = [&](int32_t sharers) {
    problem.extent = {.queries = 1, .keys = 10'000, .key_sharers = sharers};
    return Cpu().Plan(problem).value().launches.size();
  };
  EXPECT_EQ(launches(64), 2);
  EXPECT_EQ(launches(65), 1);
}

TEST(KernelPlan, OnePlanRunsInAnyWorkspaceThatIsLargeEnough) {
  // Equal scores over split keys, whose parts lie in the workspace.
  constexpr int32_t kKeys = 5000;
  const std::vector<float> zeros(4 * size_t{kKeys});
  const std::vector<float> twos(zeros.size(), 2);
  std::vector<float> out(4);
  AttentionProblem problem = Attention(1, kKeys);
  problem.q.data = problem.k.data = zeros.data();
  problem.v.data = twos.data();
  problem.out.data = out.data();
  KernelPlan plan = Cpu().Plan(problem).value();
  std::vector first(plan.workspace_bytes, kPoison);
  std::vector second = first;
  EXPECT_THAT(plan.Run(std::span(first).first(16)).message(), HasSubstr("has 16 bytes"));
  for (std::vector<std::byte>* workspace : {&first, &second}) {
    ASSERT_EQ(plan.Run(*workspace), absl::OkStatus());
    EXPECT_THAT(out, Each(FloatEq(2)));
    std::ranges::fill(out, 0);
    std::ranges::fill(*workspace, kPoison);
    EXPECT_TRUE(IsPoison(first));
  }
}

TEST(KernelPlan, AnAppendedPlanRunsInItsOwnPartOfTheWorkspace) {
  // Equal scores, in the second problem over split keys.
  constexpr int32_t kKeys = 5000;
  const std::vector<float> zeros(4 * size_t{kKeys});
  const std::vector<float> twos(zeros.size(), 2);
  std::vector<float> out(8);
  const auto plan_for = [&](int32_t keys, float* row) {
    AttentionProblem problem = Attention(1, keys);
    problem.q.data = problem.k.data = zeros.data();
    problem.v.data = twos.data();
    problem.out.data = row;
    return Cpu().Plan(problem).value();
  };
  KernelPlan plan = plan_for(3, out.data());
  plan.Append(plan_for(kKeys, &out[4]));
  std::vector workspace(plan.workspace_bytes, kPoison);
  ASSERT_EQ(plan.Run(workspace), absl::OkStatus());
  EXPECT_THAT(out, Each(FloatEq(2)));
  // No scratch memory has overwritten a table.
  std::ranges::fill(out, 0);
  for (const KernelPlan::Launch& launch : plan.launches) {
    ASSERT_EQ(launch.run(workspace.data(), nullptr), absl::OkStatus());
  }
  EXPECT_THAT(out, Each(FloatEq(2)));
}

TEST(KernelPlan, RefusalsNameTheirCause) {
  const auto attention = [](auto spoil) {
    AttentionProblem problem = Attention(3, 5);
    spoil(problem);
    return Refusal(problem);
  };
  EXPECT_EQ(attention([](auto& p) { p.out.dtype = DType::kFloat16; }),
            "out is float16 [3, 1, 4], but must be float32 [3, 1, 4]");
  EXPECT_THAT(attention([](auto& p) { p.k.dtype = DType::kBool; }), HasSubstr("k is bool"));
  EXPECT_EQ(attention([](auto& p) {
              p.values_alias_keys = true;
              p.v.size = 5;
            }),
            "no format has 1 heads of float32 keys of size 4 and float32 values of size 5 that "
            "alias them");
  EXPECT_THAT(attention([](auto& p) {
                p.values_alias_keys = true;
                p.v.dtype = DType::kFloat16;
              }),
              HasSubstr("float16 values of size 4 that alias them"));
  EXPECT_THAT(attention([](auto& p) { p.out.size = 8; }), HasSubstr("out is float32 [3, 1, 8]"));
  EXPECT_THAT(attention([](auto& p) { p.v.size = 577; }), HasSubstr("1 to 576"));
  EXPECT_THAT(attention([](auto& p) { p.k.heads = p.v.heads = 2; }), HasSubstr("no multiple"));
  EXPECT_THAT(attention([](auto& p) { p.k.rows = p.v.rows = 4; }),
              HasSubstr("5 rows from row 0 of k, which has 4"));
  alignas(16) static constexpr float kFloats[2] = {};
  EXPECT_THAT(attention([](auto& p) { p.q.data = &kFloats[1]; }), HasSubstr("aligned to 16"));
  static constexpr int32_t kPage = 0;
  EXPECT_THAT(attention([](auto& p) { p.sequences = {{.kv_len = 1, .pages = &kPage}}; }),
              HasSubstr("no pool"));
  EXPECT_THAT(Refusal(std::vector{Attention(3, 5), Attention(3, 6)}), HasSubstr("same tensors"));

  GatedDeltaProblem delta = GatedDelta(4);
  delta.sequences = {{.row = 1, .length = 4}};
  EXPECT_THAT(Refusal(delta), HasSubstr("4 rows from row 1 of q"));
  delta.q.heads = 3;
  EXPECT_THAT(Refusal(delta), HasSubstr("3, 2 and 2 heads"));

  const auto store = [](auto spoil) {
    StoreProblem problem = Store();
    spoil(problem);
    return Refusal(problem);
  };
  EXPECT_THAT(store([](auto& p) { p.reads[0].positions.end = 129; }), HasSubstr("need 3 pages"));
  EXPECT_THAT(store([](auto& p) { p.pool = p.pool.first(4095); }), HasSubstr("pool's 4095 bytes"));
  EXPECT_THAT(store([](auto& p) { p.reads[0].positions.end = 9; }), HasSubstr("[10, 9) is no"));
  EXPECT_THAT(store([](auto& p) { p.reads[0].v = &p.pool[4]; }), HasSubstr("aligned to 16"));
  EXPECT_THAT(store([](auto& p) { p.reads[0].layout.heads = 0; }), HasSubstr("has 0 heads"));
  EXPECT_THAT(store([](auto& p) { p.appends[0].copy_from = 9; }), HasSubstr("within the pool"));
  EXPECT_THAT(store([](auto& p) { p.state_copies[0].floats = -1; }), HasSubstr("-1 floats"));
}

}  // namespace
}  // namespace attnd::testing
