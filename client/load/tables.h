// A report in words and cells, for the terminal and the HTML page alike.
#ifndef ATTND_CLIENT_LOAD_TABLES_H_
#define ATTND_CLIENT_LOAD_TABLES_H_

#include <string>
#include <vector>

#include "client/load/report.pb.h"

namespace attnd::load {

// The first row is the heading, and the first column names the rows.
using Table = std::vector<std::vector<std::string>>;

// About three digits, with no exponent.
std::string Number(double value);

// Such as "8 callers" or "500 a second".
std::string LoadOf(const Run& run);

// Each has a row for every kind, and with several kinds one for all.
Table SpeedTable(const Run& run);
Table ServerTable(const Run& run);

// A sentence each for failures, verification and warnings.
std::vector<std::string> Remarks(const Run& run);

std::string Conclusion(const Sweep& sweep);

// For a terminal.
std::string ProgressLine(const Run& run);
std::string RunAsText(const Run& run);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_TABLES_H_
