#include "client/load/html_report.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/load/plot.h"
#include "client/load/tables.h"
#include "client/load/workload.h"

namespace attnd::load {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>attnd-load report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)) }
figure { margin: 1em 1em 1em 0 }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: currentColor }
.grid { stroke: currentColor; opacity: .15 }
.legend { margin: 0; text-align: center }
.legend span { display: inline-block; margin: 0 .5em }
.legend i { display: inline-block; width: 1em; height: 3px; margin: 0 .4em .25em 0 }
.table, pre { overflow-x: auto }
table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
th, td { padding: .15em .7em; text-align: right; white-space: nowrap; border-bottom: 1px solid #8884 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
</style>
)";

std::string Tag(std::string_view name, std::string_view text) {
  return absl::StrCat("<", name, ">", EscapeHtml(text), "</", name, ">");
}

std::string TableAsHtml(const Table& table) {
  std::string html = R"(<div class="table"><table>)";
  for (const auto& row : table) {
    html += "<tr>";
    for (const std::string& cell : row) html += Tag(&row == table.data() ? "th" : "td", cell);
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

double Level(const Run& run) { return run.has_rate() ? run.rate() : run.concurrency(); }

template <typename Figure>
Series Across(const std::vector<const Run*>& runs, std::string name, Figure figure) {
  Series series = {.name = std::move(name)};
  for (const Run* run : runs) series.points.emplace_back(Level(*run), figure(*run));
  return series;
}

// Of runs at different levels of one kind of load, from the lowest.
std::string PlotsAgainstLoad(const Report& report, const std::vector<const Run*>& runs) {
  const std::string load = runs[0]->has_rate() ? "offered requests a second" : "callers";
  Plot latency = {"Latency against load", load, "ms", true};
  const auto quantile = [&](const char* name, double (Latency::*figure)() const) {
    return Across(runs, name,
                  [&](const Run& run) { return std::invoke(figure, run.total().latency_ms()); });
  };
  latency.series = {quantile("p50", &Latency::p50), quantile("p90", &Latency::p90),
                    quantile("p99", &Latency::p99), quantile("p99.9", &Latency::p999)};
  if (report.has_sweep()) {
    const double target = report.sweep().p99_target_ms();
    latency.series.push_back({"p99 target", {{0, target}, {Level(*runs.back()), target}}, true});
  }
  const Plot rate = {.title = "Throughput against load",
                     .x_label = load,
                     .y_label = "requests a second",
                     .series = {Across(runs, "answered", [](const Run& run) {
                       return run.total().requests_per_second();
                     })}};
  Plot stages = {"Where the time goes", load, "mean ms"};
  const auto stage = [&](const char* name, double (Stages::*figure)() const) {
    return Across(runs, name,
                  [&](const Run& run) { return std::invoke(figure, run.total().mean_ms()); });
  };
  stages.series = {stage("queue", &Stages::queue), stage("copy", &Stages::copy),
                   stage("compute", &Stages::compute), stage("transport", &Stages::transport)};
  Plot kinds = {"p99 of each kind against load", load, "ms", true};
  for (int i = 0; runs[0]->kinds_size() > 1 && i < runs[0]->kinds_size(); ++i) {
    kinds.series.push_back(Across(runs, runs[0]->kinds(i).name(),
                                  [&](const Run& run) { return run.kinds(i).latency_ms().p99(); }));
  }
  return PlotAsHtml(latency) + PlotAsHtml(rate) + PlotAsHtml(stages) + PlotAsHtml(kinds);
}

std::string PlotsOf(const Run& run) {
  Plot latency = {"Latency", "percentile", "ms", true, {"p50", "p90", "p99", "p99.9", "max"}};
  for (const Figures& kind : run.kinds()) {
    const Latency& ms = kind.latency_ms();
    latency.series.push_back(
        {kind.name(),
         {{0, ms.p50()}, {1, ms.p90()}, {2, ms.p99()}, {3, ms.p999()}, {4, ms.max()}}});
  }
  Plot batches = {.title = "Batch sizes",
                  .x_label = "requests in the batch",
                  .y_label = "requests",
                  .series = {{"all"}}};
  for (const BatchSize& entry : run.total().batch_sizes()) {
    batches.series[0].points.emplace_back(entry.size(), entry.requests());
  }
  return PlotAsHtml(latency) + PlotAsHtml(batches);
}

}  // namespace

std::string ReportAsHtml(const Report& report) {
  std::vector<const Run*> runs;
  for (const Run& run : report.runs()) runs.push_back(&run);
  std::ranges::sort(runs, {},
                    [](const Run* run) { return std::pair(run->has_rate(), Level(*run)); });
  // A sweep starts with a closed loop, which has no place on an axis of rates.
  std::vector<const Run*> plotted = runs;
  std::erase_if(plotted,
                [&](const Run* run) { return run->has_rate() != runs.back()->has_rate(); });

  std::string html = absl::StrCat(kHead, Tag("h1", "attnd-load against " + report.address()),
                                  Tag("p", report.server()), "\n");
  if (report.has_sweep()) html += Tag("h2", Conclusion(report.sweep()));
  if (std::ranges::any_of(runs, [](const Run* run) { return run->total().mismatches() > 0; })) {
    html += Tag("h2", "Some replies were wrong.");
  }
  if (!plotted.empty()) {
    absl::StrAppend(&html, R"(<div class="plots">)",
                    plotted.size() > 1 ? PlotsAgainstLoad(report, plotted) : PlotsOf(*plotted[0]),
                    "</div>\n");
  }
  for (const Run* run : runs) {
    absl::StrAppend(&html, Tag("h3", LoadOf(*run) + " for " + Number(run->seconds()) + " s"),
                    TableAsHtml(SpeedTable(*run)), TableAsHtml(ServerTable(*run)));
    for (const std::string& remark : Remarks(*run)) html += Tag("p", remark);
  }
  return absl::StrCat(html, Tag("h3", "Workload"), Tag("pre", ToJson(report.workload())),
                      "\n</html>\n");
}

}  // namespace attnd::load
