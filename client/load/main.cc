#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/load/driver.h"
#include "client/load/flags.h"
#include "client/load/html_report.h"
#include "client/load/sweep.h"
#include "client/load/tables.h"
#include "client/load/tally.h"
#include "client/load/workload.h"
#include "server/base/errors.h"

namespace attnd::load {
namespace {

constexpr int32_t kOpenLoopCaches = 32;
constexpr std::streamsize kMaxFileBytes = 1 << 20;
constexpr std::string_view kClearLine = "\r\x1b[K";

std::atomic<bool>& Interrupted() {
  static constinit std::atomic<bool> interrupted = false;
  return interrupted;
}

// The first signal ends the run with a report, and the second the process.
void OnSignal(int signal) {
  Interrupted() = true;
  std::signal(signal, SIG_DFL);
}

absl::StatusOr<Workload> ReadWorkload(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, "cannot be read");
  std::string json(kMaxFileBytes + 1, '\0');
  json.resize(file.read(json.data(), std::ssize(json)).gcount());
  if (std::ssize(json) > kMaxFileBytes) return absl::InvalidArgumentError("it is over 1 MiB");
  return ParseWorkload(json);
}

void ApplyFlags(const Flags& flags, Kind& kind) {
  if (!flags.dtype.empty()) kind.set_dtype(flags.dtype);
  if (flags.length.empty()) return;
  kind.set_length(flags.length[0]);
  if (flags.length.size() == 1) return;
  kind.mutable_lengths()->set_min(flags.length.front());
  kind.mutable_lengths()->set_max(flags.length.back());
  if (flags.length.size() == 3) kind.mutable_lengths()->set_median(flags.length[1]);
}

absl::StatusOr<Workload> ChooseWorkload(const Flags& flags) {
  ABSL_ASSIGN_OR_RETURN(Workload workload, flags.workload_file.empty()
                                               ? FindPreset(flags.preset)
                                               : ReadWorkload(flags.workload_file));
  for (Kind& kind : *workload.mutable_requests()) ApplyFlags(flags, kind);
  int32_t caches = flags.rates.empty() && flags.p99_target_ms == 0 ? 1 : kOpenLoopCaches;
  for (const int32_t callers : flags.concurrencies) caches = std::max(caches, callers);
  return Complete(workload, caches);
}

absl::StatusOr<std::vector<Stream>> OpenStreams(const Workload& workload, SourceOptions options) {
  const bool live = isatty(STDERR_FILENO) != 0;
  options.on_opening = [live](double share) {
    if (live) std::cerr << kClearLine << "filling caches: " << static_cast<int>(100 * share) << '%';
    return !Interrupted();
  };
  std::vector<Stream> streams;
  for (const Kind& kind : workload.requests()) {
    auto source =
        kind.has_caches() ? OpenDecodeSource(kind, options) : OpenStatelessSource(kind, options);
    if (live) std::cerr << kClearLine;
    if (Interrupted()) return absl::CancelledError("interrupted before the first run");
    if (!source.ok()) {
      return absl::FailedPreconditionError(
          absl::StrCat(options.client.address, " failed a first request of ", kind.name(), " with ",
                       absl::StatusCodeToString(source.status().code()), ": ",
                       absl::CHexEscape(source.status().message())));
    }
    streams.push_back({kind.name(), kind.weight(), *std::move(source)});
    ++options.seed;
  }
  return streams;
}

// Empty for a server that has no Info, such as a baseline.
std::string DescribeServer(const SourceOptions& options) {
  const absl::StatusOr<v1::InfoReply> info = Client(options.client).Info(options.call);
  if (!info.ok()) return "";
  std::string text = "attnd " + info->version();
  for (const v1::DeviceInfo& device : info->devices()) {
    absl::StrAppend(&text, ", ", device.name(), " (", device.description(), ")");
  }
  return absl::CHexEscape(text);
}

// Makes the runs that the flags ask for, and prints each as it ends.
void Measure(const Flags& flags, std::span<const Stream> streams, std::ostream& text,
             Report& report) {
  const bool live = isatty(STDERR_FILENO) != 0;
  const auto drive = [&](int32_t concurrency, double rate) -> const Figures& {
    RunOptions options = flags.run;
    options.concurrency = concurrency;
    options.rate = rate;
    Run& run = *report.add_runs();
    run = Drive(streams, options, [&](const Run& so_far) {
      if (live) std::cerr << absl::StrCat(kClearLine, ProgressLine(so_far));
      return !Interrupted();
    });
    if (live) std::cerr << kClearLine;
    text << RunAsText(run) << std::flush;
    return run.total();
  };

  double best_rate = 0;
  for (const int32_t concurrency : flags.concurrencies) {
    if (!Interrupted())
      best_rate = std::max(best_rate, drive(concurrency, 0).requests_per_second());
  }
  for (const double rate : flags.rates) {
    if (!Interrupted()) drive(0, rate);
  }
  if (flags.p99_target_ms == 0) return;
  RateSearch search(best_rate);
  while (best_rate > 0 && search.next() && !Interrupted()) {
    const Figures& total = drive(0, *search.next());
    const double faults = Failed(total) + total.unsent() + total.mismatches();
    if (Interrupted()) break;
    search.Record(total.succeeded() > 0 && faults == 0 &&
                  total.latency_ms().p99() <= flags.p99_target_ms);
  }
  report.mutable_sweep()->set_p99_target_ms(flags.p99_target_ms);
  report.mutable_sweep()->set_highest_rate(search.highest_passed());
  text << '\n'
       << Conclusion(report.sweep()) << (Interrupted() ? " The sweep was cut short.\n" : "\n");
}

absl::Status Write(const std::string& path, std::string_view contents, std::ios::openmode mode) {
  if (path.empty()) return absl::OkStatus();
  if (path == "-") {
    std::cout << contents;
    return absl::OkStatus();
  }
  if (std::ofstream(path, mode) << contents << std::flush) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write " + path);
}

// Returns the exit status.
absl::StatusOr<int> Main(const Flags& flags) {
  absl::StatusOr<Workload> workload = ChooseWorkload(flags);
  if (!workload.ok()) {
    return Invalid(flags.workload_file.empty() ? flags.preset : flags.workload_file, ": ",
                   workload.status().message());
  }
  if (flags.print_workload) {
    std::cout << ToJson(*workload);
    return 0;
  }
  ABSL_RETURN_IF_ERROR(Client(flags.client).status());
  const SourceOptions options = {.client = flags.client,
                                 .call = {.timeout = absl::Seconds(flags.timeout_seconds)},
                                 .seed = flags.run.seed,
                                 .verifiable = flags.run.verified_share > 0};
  // Already now, so that a chat's prompts are deleted again.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, OnSignal);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Stream> streams, OpenStreams(*workload, options));
  // A bad path should not come to light after an hour's run.
  for (const std::string& path : {flags.json_file, flags.html_file}) {
    ABSL_RETURN_IF_ERROR(Write(path, "", std::ios::app));
  }

  Report report;
  report.set_address(absl::CHexEscape(flags.client.address));
  report.set_server(DescribeServer(options));
  *report.mutable_workload() = *std::move(workload);
  std::ostream& text = flags.json_file == "-" || flags.html_file == "-" ? std::cerr : std::cout;
  text << report.address() << (report.server().empty() ? "" : ": ") << report.server() << '\n';
  Measure(flags, streams, text, report);
  ABSL_RETURN_IF_ERROR(Write(flags.json_file, ToJson(report), std::ios::trunc));
  ABSL_RETURN_IF_ERROR(Write(flags.html_file, ReportAsHtml(report), std::ios::trunc));

  const auto any = [&](double (Figures::*count)() const) {
    return std::ranges::any_of(report.runs(),
                               [&](const Run& r) { return (r.total().*count)() > 0; });
  };
  if (any(&Figures::mismatches)) return 2;
  if (!any(&Figures::succeeded)) {
    return absl::UnavailableError("no request that was sent after the warm-up succeeded");
  }
  if (options.verifiable && !any(&Figures::verified)) {
    return absl::UnavailableError("no reply was checked; raise --verify or --seconds");
  }
  return 0;
}

}  // namespace
}  // namespace attnd::load

int main(int argc, char** argv) {
  attnd::load::Flags flags;
  if (const std::optional<int> status = attnd::load::ParseFlags(argc, argv, flags)) return *status;
  const absl::StatusOr<int> status = attnd::load::Main(flags);
  if (!status.ok()) std::cerr << "attnd-load: " << status.status().message() << '\n';
  return status.value_or(1);
}
