#include "client/load/workload.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/load/presets.h"
#include "gmock/gmock.h"

namespace attnd::load {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

absl::StatusOr<Workload> Read(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(const Workload written, ParseWorkload(json));
  return Complete(written, /*caches=*/8);
}

absl::StatusOr<Workload> ReadKind(std::string_view fields) {
  return Read(absl::StrCat("{\"requests\": [{", fields, "}]}"));
}

std::vector<int32_t> SortedDraws(std::string_view lengths) {
  const Kind kind = ReadKind(absl::StrCat("\"lengths\": ", lengths)).value().requests(0);
  std::mt19937_64 random(1);
  std::vector<int32_t> draws(2000);
  std::ranges::generate(draws, [&] { return DrawLength(kind, random); });
  std::ranges::sort(draws);
  return draws;
}

TEST(WorkloadTest, EveryPresetPrintsAsAFileThatReadsBackTheSame) {
  for (const Preset& preset : kPresets) {
    const std::string json = ToJson(Complete(FindPreset(preset.name).value(), 3).value());
    EXPECT_EQ(ToJson(Read(json).value()), json);
  }
}

TEST(WorkloadTest, KeysOverrideAPresetAndADistributionIsReplacedWhole) {
  const Kind kind = ReadKind(R"("preset": "ragged", "head_size": 32, "lengths": {"choices": [4]})")
                        .value()
                        .requests(0);
  EXPECT_EQ(kind.name(), "ragged");
  EXPECT_EQ(kind.heads(), 12);
  EXPECT_EQ(kind.head_size(), 32);
  EXPECT_EQ(LongestLength(kind), 4);
}

TEST(WorkloadTest, AFileFromWindowsReadsAsACleanOne) {
  EXPECT_EQ(ToJson(Read("\xEF\xBB\xBF{\r\n\"requests\": [{\"length\": 3}]\r\n}\r\n").value()),
            ToJson(ReadKind(R"("length": 3)").value()));
  EXPECT_THAT(Read(std::string("\xFF\xFE{\0}\0", 6)).status().message(), HasSubstr("UTF-16"));
}

TEST(WorkloadTest, ErrorsNameTheKey) {
  for (const auto& [fields, message] : {
           std::pair(R"("lenght": 3)", "lenght"),
           {R"("length": "long")", "length"},
           {R"("length": 0)", "requests[0]: length is 0"},
           {R"("length": 1.5)", "length"},
           {R"("heads": 2)", "length or lengths is needed"},
           {R"("length": 3, "lengths": {"choices": [1]})", "lengths"},
           {R"("lengths": {"min": 5, "max": 4})", "lengths.max is 4"},
           {R"("lengths": {"min": 1, "max": 4, "mode": 2})", "mode"},
           {R"("length": 3, "causal": "perhaps")", "causal"},
           {R"("length": 3, "weight": "NaN")", "weight is nan"},
           {R"("length": 3, "dtype": "int8")", "dtype is \"int8\", but must be one of float32"},
           {R"("length": 3, "heads": 4, "kv_heads": 3)", "kv_heads is 3"},
           {R"("length": 3, "rows": 2)", "rows does not apply to attention"},
           {R"("length": 3, "name": "a\nb")", R"(name is "a\nb")"},
           {R"("length": 1000000, "mask": "bias")", "the most is 2 GiB"},
           {R"("preset": "huge")", "preset is \"huge\", but must be one of small"},
           {R"("preset": "mix")", "several kinds"},
           {R"("length": 3}, {"length": 4)", "requests[1]: name \"attention\" is taken"},
       }) {
    EXPECT_THAT(ReadKind(fields).status().message(), HasSubstr(message)) << fields;
  }
  EXPECT_THAT(Read(R"({"version": 2})").status().message(), HasSubstr("version is 2"));
  EXPECT_THAT(Read("{}").status().message(), HasSubstr("requests has 0 entries"));
}

TEST(WorkloadTest, LengthsFollowTheirDistribution) {
  const auto outline = [](const std::vector<int32_t>& draws) {
    return std::vector{draws.front(), draws[draws.size() / 2], draws.back()};
  };
  EXPECT_THAT(outline(SortedDraws(R"({"choices": [70, 3, 9]})")), ElementsAre(3, 9, 70));
  EXPECT_THAT(outline(SortedDraws(R"({"min": 2, "max": 12})")), ElementsAre(2, 7, 12));
  EXPECT_THAT(outline(SortedDraws(R"({"min": 2, "median": 5, "max": 20})")), ElementsAre(2, 5, 20));
}

}  // namespace
}  // namespace attnd::load
