#ifndef ATTND_CLIENT_LOAD_HTML_REPORT_H_
#define ATTND_CLIENT_LOAD_HTML_REPORT_H_

#include <string>

#include "client/load/report.pb.h"

namespace attnd::load {

// One page that has no scripts and refers to no other file.
std::string ReportAsHtml(const Report& report);

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_HTML_REPORT_H_
