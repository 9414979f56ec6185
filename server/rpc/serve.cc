#include "server/rpc/serve.h"

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"

namespace attnd {
namespace {

int Report(const absl::Status& status) {
  if (!status.ok()) std::cerr << "attnd: " << status.message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

absl::Status ServeUntilSignal(const ServerOptions& options, absl::FunctionRef<OpenedDevices()> open,
                              absl::FunctionRef<void(const Server&)> on_ready) {
  // Blocked before any thread starts, so that all inherit it and only sigwait sees the signals.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // Whoever reads the log may go away.
  std::signal(SIGPIPE, SIG_IGN);
  // A write past the limit on file sizes then fails, as it does on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);

  ABSL_ASSIGN_OR_RETURN(auto devices, open());
  ABSL_ASSIGN_OR_RETURN(const auto server, Server::Start(options, std::move(devices)));
  on_ready(*server);

  int signal = 0;
  sigwait(&stop_signals, &signal);
  ABSL_LOG(INFO) << "stopping once the accepted requests are answered";
  server->Shutdown();
  return server->fault();
}

}  // namespace

int Serve(ServerOptions options, absl::FunctionRef<OpenedDevices()> open,
          absl::FunctionRef<void(const Server&)> on_ready) {
  options.self_test = true;
  // Destructors would wait for the device.
  options.on_fault = [](const absl::Status& fault) { std::_Exit(Report(fault)); };
  return Report(ServeUntilSignal(options, open, on_ready));
}

}  // namespace attnd
