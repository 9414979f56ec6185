#ifndef ATTND_CLIENT_LOAD_PLOT_H_
#define ATTND_CLIENT_LOAD_PLOT_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace attnd::load {

// For text between tags or in a quoted attribute.
std::string EscapeHtml(std::string_view text);

struct Series {
  std::string name;
  // x and y, in the order in which a line joins them.
  std::vector<std::pair<double, double>> points;
  bool dashed = false;
};

struct Plot {
  std::string title;
  std::string x_label;
  std::string y_label;
  // Points with y = 0 are then left out.
  bool logarithmic = false;
  // If any, the names of x = 0, 1, 2 and so on.
  std::vector<std::string> x_names;
  std::vector<Series> series;
};

// A <figure> with an SVG and its legend, or nothing if there are no points.
std::string PlotAsHtml(Plot plot);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_PLOT_H_
