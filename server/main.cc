#include <csignal>
#include <cstdint>
#include <iostream>
#include <limits>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/log/absl_log.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "kernels/pages.h"
#include "server/device/open_devices.h"
#include "server/rpc/server.h"

namespace attnd {
namespace {

struct Flags {
  std::string device = "auto";
  DeviceOptions devices;
  ServerOptions server;
};

void AddFlags(CLI::App& app, Flags& flags) {
  const auto add_bytes = [&](const char* name, int64_t& value, const char* help,
                             int64_t most = int64_t{1} << 44) {
    app.add_option(name, value, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(int64_t{1}, most).description(""))
        ->type_name("SIZE")
        ->default_str(value > 0 ? std::to_string(value >> 20) + "MiB" : "");
  };
  const auto add_count = [&](const char* name, auto& value, int most, const char* help) {
    app.add_option(name, value, help)
        ->check(CLI::Range(1, most).description(""))
        ->default_str(value > 0 ? std::to_string(value) : "");
  };
  const auto add_seconds = [&](const char* name, double& value, const char* help) {
    app.add_option(name, value, help)
        ->check([&](const std::string& text) {
          double seconds = 0;
          return absl::SimpleAtod(text, &seconds) && seconds > 0 ? "" : "needs a positive number";
        })
        ->type_name("SECONDS");
  };
  constexpr int kAnyCount = std::numeric_limits<int32_t>::max();

  app.set_version_flag("--version", "attnd " ATTND_VERSION);
  app.footer("A SIZE is a number of bytes, or has a unit: 512MiB, 2GiB, 100MB.");
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", flags.server.listen, "Where to listen. Port 0 takes any free one.")
      ->type_name("HOST:PORT");

  app.option_defaults()->group("Devices");
  app.add_option("--device", flags.device,
                 "auto, cpu or cuda:N[,N...]. auto takes cuda:0 if it is usable, else the CPU.");
  add_count("--threads", flags.devices.threads, 4096,
            "Threads of the CPU device. Default: one for each usable processor.");
  add_count("--slots", flags.devices.slots, 64,
            "Batches under way at once on each device. Default: 4 on a GPU, 3 on the CPU.");
  add_bytes("--device-memory", flags.devices.memory_bytes,
            "Memory for batches on each device. Default: 8GiB, or on a GPU half of what is free "
            "if that is less.");

  app.option_defaults()->group("Batching");
  add_bytes("--max-batch-bytes", flags.server.batch.bytes,
            "Requests join a batch up to this much device memory.");
  add_seconds("--max-batch-seconds", flags.server.batch.seconds,
              "Requests join a batch up to this much estimated arithmetic.");

  app.option_defaults()->group("Caches");
  Limits& limits = flags.server.limits;
  add_bytes("--cache-memory", flags.devices.cache_bytes,
            "Memory for caches on each device. Default: 4GiB, or on a GPU a quarter of what "
            "--device-memory leaves free.",
            kMostPoolBytes);
  add_bytes("--cache-host-memory", limits.cache_host_bytes,
            "Host memory for all caches' records and kept replies.");
  add_seconds("--cache-idle-seconds", limits.cache_idle_seconds,
              "A cache that no call names for this long is closed.");
  add_bytes("--max-kept-reply-bytes", limits.kept_reply_bytes,
            "The largest reply to a change that is kept for a retry.");
  app.add_option("--advertise", flags.server.advertise,
                 "Where callers reach this very server, for its caches. Needed behind a balancer.")
      ->type_name("HOST:PORT");

  app.option_defaults()->group("Limits");
  add_bytes("--max-request-bytes", limits.request_bytes, "The tensors of one request.");
  add_bytes("--max-reply-bytes", limits.reply_bytes, "The tensors of one reply.");
  add_count("--max-sequences", limits.sequences, kAnyCount, "Sequences in one request.");
  add_seconds("--max-compute-seconds", limits.compute_seconds,
              "The estimated arithmetic of one request, verification included.");
  add_count("--max-queued-requests", limits.queued_requests, kAnyCount,
            "Requests that are uploading or waiting for a slot.");
  add_bytes("--max-in-flight-bytes", limits.in_flight_bytes,
            "Request and reply bytes held for all callers together.");
}

absl::Status Serve(const Flags& flags) {
  // Blocked before any thread starts, so that all inherit it and only sigwait sees the signals.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);

  ABSL_ASSIGN_OR_RETURN(auto devices, OpenDevices(flags.device, flags.devices));
  ABSL_ASSIGN_OR_RETURN(const auto server, Server::Start(flags.server, std::move(devices)));
  std::cout << "listening on " << server->address() << '\n' << std::flush;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  ABSL_LOG(INFO) << "stopping once the accepted requests are answered";
  server->Shutdown();
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  attnd::Flags flags;
  CLI::App app("Runs attention for other programs, over gRPC.", "attnd");
  attnd::AddFlags(app, flags);
  CLI11_PARSE(app, argc, argv);

  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  const absl::Status status = attnd::Serve(flags);
  if (!status.ok()) std::cerr << "attnd: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
