#include "client/load/plot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace attnd::load {
namespace {

constexpr double kWidth = 520;
constexpr double kHeight = 320;
constexpr double kLeft = 64;
constexpr double kRight = kWidth - 24;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 44;
// Okabe and Ito's, which stay apart for colour-blind readers.
constexpr std::array kColours = {"#0072b2", "#e69f00", "#009e73", "#d55e00",
                                 "#cc79a7", "#56b4e9", "#999999", "#b8a800"};

// Maps values to pixels, from the first of some round ticks to the last.
struct Axis {
  std::vector<double> ticks;
  bool logarithmic = false;
  double first_pixel = 0;
  double last_pixel = 0;

  double Pixel(double value) const {
    const auto scale = [&](double x) { return logarithmic ? std::log(x) : x; };
    const double share =
        (scale(value) - scale(ticks.front())) / (scale(ticks.back()) - scale(ticks.front()));
    return std::lerp(first_pixel, last_pixel, share);
  }
};

// The numbers 1, 2, 5, 10, 20 and so on, both ways from index 0.
double Round(int index) {
  const double decade = std::floor(index / 3.0);
  return std::array{1, 2, 5}[index - 3 * static_cast<int>(decade)] * std::pow(10, decade);
}

int RoundIndexBelow(double value) {
  int index = 3 * static_cast<int>(std::floor(std::log10(value))) + 2;
  while (Round(index) > value) --index;
  return index;
}

std::vector<double> LinearTicks(double max, bool whole) {
  const double step = max > (whole ? 3 : 0) ? Round(RoundIndexBelow(max / 3)) : 1;
  std::vector<double> ticks = {0};
  do {
    ticks.push_back(step * static_cast<double>(ticks.size()));
  } while (ticks.back() < max);
  return ticks;
}

std::vector<double> LogarithmicTicks(double min, double max) {
  const bool decades_only = max > 1000 * min;
  int index =
      decades_only ? 3 * static_cast<int>(std::floor(std::log10(min))) : RoundIndexBelow(min);
  std::vector<double> ticks;
  for (; ticks.size() < 2 || ticks.back() < max; index += decades_only ? 3 : 1) {
    ticks.push_back(Round(index));
  }
  return ticks;
}

std::string Text(double x, double y, std::string_view anchor, std::string_view text) {
  return std::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     EscapeHtml(text));
}

std::string Frame(const Plot& plot, const Axis& x_axis, const Axis& y_axis) {
  std::string svg;
  for (size_t i = 0; i < x_axis.ticks.size(); ++i) {
    const double x = x_axis.Pixel(x_axis.ticks[i]);
    absl::StrAppend(&svg,
                    std::format(R"(<path class="grid" d="M{:.1f} {:g}V{:g}"/>)", x, kTop, kBottom),
                    Text(x, kBottom + 16, "middle",
                         plot.x_names.empty() ? absl::StrCat(x_axis.ticks[i]) : plot.x_names[i]));
  }
  for (const double tick : y_axis.ticks) {
    const double y = y_axis.Pixel(tick);
    absl::StrAppend(&svg,
                    std::format(R"(<path class="grid" d="M{:g} {:.1f}H{:g}"/>)", kLeft, y, kRight),
                    Text(kLeft - 6, y + 4, "end", absl::StrCat(tick)));
  }
  return absl::StrCat(svg, Text((kLeft + kRight) / 2, kHeight - 6, "middle", plot.x_label),
                      R"svg(<g transform="rotate(-90)">)svg",
                      Text(-(kTop + kBottom) / 2, 12, "middle", plot.y_label), "</g>");
}

std::string Line(const Series& series, const char* colour, const Axis& x_axis, const Axis& y_axis) {
  std::string path;
  std::string dots;
  for (const auto& [x, y] : series.points) {
    path += std::format("{:.1f},{:.1f} ", x_axis.Pixel(x), y_axis.Pixel(y));
    if (series.dashed) continue;
    dots +=
        std::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>{}: {:.4g}</title></circle>)",
                    x_axis.Pixel(x), y_axis.Pixel(y), EscapeHtml(series.name), y);
  }
  return std::format(
      R"(<g fill="{}"><polyline points="{}" fill="none" stroke="{}" stroke-width="2"{}/>{}</g>)",
      colour, path, colour, series.dashed ? R"( stroke-dasharray="6 4")" : "", dots);
}

}  // namespace

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string PlotAsHtml(Plot plot) {
  double max_x = 0;
  double max_y = 0;
  // Such as callers or requests, which no tick should split.
  bool whole_x = true;
  bool whole_y = true;
  double min_y = std::numeric_limits<double>::infinity();
  for (Series& series : plot.series) {
    if (plot.logarithmic)
      std::erase_if(series.points, [](auto point) { return point.second <= 0; });
    for (const auto& [x, y] : series.points) {
      max_x = std::max(max_x, x);
      max_y = std::max(max_y, y);
      whole_x = whole_x && x == std::round(x);
      whole_y = whole_y && y == std::round(y);
      min_y = std::min(min_y, y);
    }
  }
  if (min_y > max_y) return "";

  Axis x_axis = {.first_pixel = kLeft, .last_pixel = kRight};
  for (size_t i = 0; i < plot.x_names.size(); ++i) x_axis.ticks.push_back(static_cast<double>(i));
  if (plot.x_names.empty()) x_axis.ticks = LinearTicks(max_x, whole_x);
  const Axis y_axis = {
      plot.logarithmic ? LogarithmicTicks(min_y, max_y) : LinearTicks(max_y, whole_y),
      plot.logarithmic, kBottom, kTop};

  std::string lines;
  std::string legend;
  for (size_t i = 0; const Series& series : plot.series) {
    const char* colour = kColours[i++ % kColours.size()];
    // Earlier ones on top: in a short run p99.9 equals p99, and would hide it.
    lines.insert(0, Line(series, colour, x_axis, y_axis));
    legend += std::format(R"(<span><i style="background:{}"></i>{}</span> )", colour,
                          EscapeHtml(series.name));
  }
  return std::format(
      R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1:g} {2:g}" role="img" )"
      R"(aria-label="{0}">{3}</svg><p class="legend">{4}</p></figure>)",
      EscapeHtml(plot.title), kWidth, kHeight, Frame(plot, x_axis, y_axis) + lines, legend);
}

}  // namespace attnd::load
