// What a decode step on a resident cache costs beyond moving its bytes. Times steps from the C++
// client over gRPC, beside an echo of the same messages on a plain synchronous stream, and through
// shared memory, beside the server's own time. Both servers are child processes on loopback.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "attnd/client.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "bench/server/child.h"
#include "bench/server/decoding.h"
#include "client/load/requests.h"
#include "client/load/workload.h"
#include "grpcpp/grpcpp.h"

namespace attnd {
namespace {

using Clock = std::chrono::steady_clock;

// Steps between two truncations, and so the most by which the context outgrows --tokens.
constexpr int kBlockSteps = 100;

struct Flags {
  std::string server;
  std::string device = "auto";
  int32_t tokens = 32768;
  double seconds = 3;
  unsigned give_up = 30;
  bool grpc_only = false;
};

using EchoStream = grpc::ClientReaderWriter<v1::Call, v1::StepReply>;

// In seconds.
struct Samples {
  std::vector<double> step;
  std::vector<double> queue;
  std::vector<double> copy;
  std::vector<double> compute;
};

double Since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

absl::Status TimeSteps(Cache& cache, const v1::AttentionRequest& step, int32_t tokens, bool shared,
                       Clock::time_point end, Samples& samples) {
  ABSL_RETURN_IF_ERROR(cache.Truncate(tokens));
  for (int i = 0; i < kBlockSteps && (i == 0 || Clock::now() < end); ++i) {
    v1::AttentionRequest request = step;
    CallRecord record;
    const Clock::time_point start = Clock::now();
    const absl::StatusOr<v1::AttentionReply> reply =
        cache.Attention(0, std::move(request), {.record = &record});
    samples.step.push_back(Since(start));
    ABSL_RETURN_IF_ERROR(reply.status());
    if (record.shared_memory != shared) {
      return absl::FailedPreconditionError("the server has no mailboxes; see --grpc-only");
    }
    samples.queue.push_back(reply->stats().queue_seconds());
    samples.copy.push_back(reply->stats().copy_seconds());
    samples.compute.push_back(reply->stats().compute_seconds());
  }
  return absl::OkStatus();
}

struct Results {
  Samples grpc;
  Samples shared;
  std::vector<double> echo;
};

// Alternates blocks of each kind, so that a drift in the machine's speed reaches all. `caches` has
// one for gRPC, and maybe one for shared memory.
absl::StatusOr<Results> Measure(std::span<Cache> caches, EchoStream& echo, const v1::Call& echoed,
                                const v1::AttentionRequest& step, int32_t tokens, double seconds) {
  Results results;
  const Clock::time_point end = Clock::now() + absl::ToChronoNanoseconds(absl::Seconds(seconds));
  do {
    for (size_t i = 0; i < caches.size(); ++i) {
      ABSL_RETURN_IF_ERROR(
          TimeSteps(caches[i], step, tokens, i > 0, end, i > 0 ? results.shared : results.grpc));
    }
    while (results.echo.size() < results.grpc.step.size()) {
      v1::StepReply reply;
      const Clock::time_point start = Clock::now();
      const bool ok = echo.Write(echoed) && echo.Read(&reply);
      results.echo.push_back(Since(start));
      if (!ok) return absl::UnavailableError("the echo broke: " + echo.Finish().error_message());
    }
  } while (Clock::now() < end);
  return results;
}

double Milliseconds(std::vector<double> seconds, double quantile = 0.5) {
  std::ranges::sort(seconds);
  return 1e3 * seconds[static_cast<size_t>(quantile * static_cast<double>(seconds.size()))];
}

void Print(const Results& results) {
  absl::PrintF("%d steps of each kind\n%-14s %8s %8s %8s %8s %8s %8s\n", results.echo.size(), "ms",
               "median", "p99", "floor", "queue", "copies", "kernels");
  const double echo = Milliseconds(results.echo);
  const auto row = [](const char* name, const Samples& samples, double carrier) {
    if (samples.step.empty()) return;
    const double copies = Milliseconds(samples.copy);
    const double kernels = Milliseconds(samples.compute);
    absl::PrintF("%-14s %8.3f %8.3f %8.3f %8.3f %8.3f %8.3f\n", name, Milliseconds(samples.step),
                 Milliseconds(samples.step, 0.99), carrier + copies + kernels,
                 Milliseconds(samples.queue), copies, kernels);
  };
  row("gRPC", results.grpc, echo);
  row("shared memory", results.shared, 0);
  absl::PrintF(
      "%-14s %8.3f %8.3f\nThe floor is the copies and kernels, and over gRPC the echo too.\n",
      "echo", echo, Milliseconds(results.echo, 0.99));
}

absl::Status Run(const Flags& flags, const std::filesystem::path& programs) {
  ABSL_ASSIGN_OR_RETURN(const load::Workload decode, load::FindPreset("decode"));
  const load::Kind& kind = decode.requests(0);
  const int64_t token_bytes = 2 * kind.kv_heads() * kind.head_size() * 2;
  // Small pools start quickly, and leave room on a GPU that is shared.
  const int64_t cache_bytes = 2 * flags.tokens * token_bytes + (64 << 20);
  const std::string socket =
      std::filesystem::temp_directory_path() / absl::StrCat("step_latency-", getpid());
  const absl::Cleanup remove_socket = [&] { unlink(socket.c_str()); };
  const Child server({flags.server, "--listen", "127.0.0.1:0", "--device", flags.device,
                      "--device-memory", "1GiB", "--cache-memory", absl::StrCat(cache_bytes),
                      "--shared-memory-socket", socket});
  const Child echo_server({programs / "echo_server"});
  ABSL_ASSIGN_OR_RETURN(const std::string echo_address, echo_server.AwaitAddress());
  ABSL_ASSIGN_OR_RETURN(const std::string address, server.AwaitAddress());
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  v1::Attnd::Stub stub(
      grpc::CreateCustomChannel(echo_address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  const std::unique_ptr<EchoStream> echo = stub.Steps(&context);
  Client client({.address = address, .shared_memory = ""});
  Client neighbour({.address = address, .shared_memory = socket});
  ABSL_ASSIGN_OR_RETURN(const v1::InfoReply info, client.Info());
  absl::PrintF("%s (%s): %d tokens, bfloat16, %d/%d heads of %d\n", info.devices(0).name(),
               info.devices(0).description(), flags.tokens, kind.heads(), kind.kv_heads(),
               kind.head_size());

  load::Noise noise(1);
  const v1::AttentionRequest step = load::DrawStep(kind, noise).request;
  std::vector<Cache> caches;
  // A wrong result fails the run, but its times are still worth having.
  absl::Status verdict;
  for (Client* each : {&client, &neighbour}) {
    ABSL_ASSIGN_OR_RETURN(Cache cache, each->OpenCache());
    ABSL_RETURN_IF_ERROR(Fill(cache, flags.tokens, kind, noise));
    verdict.Update(Verify(cache, step));
    caches.push_back(std::move(cache));
    if (flags.grpc_only) break;
  }

  // What the client puts on the wire for a step.
  v1::Call echoed;
  *echoed.mutable_attention() = step;
  v1::Caches& named = *echoed.mutable_attention()->mutable_caches();
  named.set_ids(std::string(24, 'x'));
  named.add_changes(1);
  named.set_layer(0);

  // A tenth as long again comes first, to warm the streams and the device's clocks.
  ABSL_RETURN_IF_ERROR(
      Measure(caches, *echo, echoed, step, flags.tokens, flags.seconds / 10).status());
  ABSL_ASSIGN_OR_RETURN(const Results results,
                        Measure(caches, *echo, echoed, step, flags.tokens, flags.seconds));
  Print(results);
  return verdict;
}

void GiveUp(int /*signal*/) {
  constexpr std::string_view kMessage = "step_latency: not done within --give-up seconds\n";
  [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  attnd::Flags flags{.server = self.parent_path() / "attnd"};
  CLI::App app("Times decode steps over gRPC and through shared memory, beside their floors.",
               "step_latency");
  app.option_defaults()->always_capture_default();
  app.add_option("--server", flags.server, "The attnd to start.")->check(CLI::ExistingFile);
  app.add_option("--device", flags.device, "The server's --device.");
  app.add_option("--tokens", flags.tokens, "Tokens in the cache.")->check(CLI::Range(1, 1 << 24));
  app.add_option("--seconds", flags.seconds, "How long to measure.")->check(CLI::PositiveNumber);
  app.add_option("--give-up", flags.give_up, "Seconds after which the whole run fails.")
      ->check(CLI::PositiveNumber);
  app.add_flag("--grpc-only", flags.grpc_only, "For a server that has no mailboxes.");
  CLI11_PARSE(app, argc, argv);

  // What was printed before a run gives up is not lost.
  setlinebuf(stdout);
  std::signal(SIGALRM, attnd::GiveUp);
  alarm(flags.give_up);
  const absl::Status status = attnd::Run(flags, self.parent_path());
  if (!status.ok()) std::cerr << "step_latency: " << status << '\n';
  return status.ok() ? 0 : 1;
}
