// What a decode step on a resident cache costs beyond moving its bytes. Times steps from the C++
// client against an echo of the same messages over a plain synchronous gRPC stream. The server and
// the echo server are child processes on loopback.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "attnd/client.h"
#include "attnd/v1/attnd.grpc.pb.h"
#include "client/load/requests.h"
#include "client/load/workload.h"
#include "grpcpp/grpcpp.h"

namespace attnd {
namespace {

using Clock = std::chrono::steady_clock;

// Steps between two truncations, and so the most by which the context outgrows --tokens.
constexpr int kBlockSteps = 100;
constexpr std::string_view kReady = "listening on ";

struct Flags {
  std::string server;
  std::string device = "auto";
  int32_t tokens = 32768;
  double seconds = 3;
  unsigned give_up = 30;
};

// A server process, which dies with this object or this process. Start it before any thread.
class Child {
 public:
  explicit Child(std::vector<std::string> command) : program_(command[0]) {
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(), [](std::string& s) { return s.data(); });
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(ends[1], STDOUT_FILENO);
      if (getppid() == parent) execv(arguments[0], arguments.data());
      perror(arguments[0]);
      _exit(1);
    }
    close(ends[1]);
    output_ = ends[0];
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
    close(output_);
  }

  absl::StatusOr<std::string> AwaitAddress() const {
    std::string line;
    for (char next = 0; read(output_, &next, 1) == 1;) {
      if (next != '\n') {
        line += next;
      } else if (const std::string whole = std::exchange(line, ""); whole.starts_with(kReady)) {
        return whole.substr(kReady.size());
      }
    }
    return absl::UnavailableError(absl::StrCat(program_, " ended before it was listening"));
  }

 private:
  std::string program_;
  pid_t pid_ = -1;
  int output_ = -1;
};

using EchoStream = grpc::ClientReaderWriter<v1::Call, v1::StepReply>;

// Each piece starts elsewhere in the noise. No two pages are alike, so `verify` sees a wrong one.
absl::Status Fill(Cache& cache, int32_t tokens, load::Kind kind, load::Noise& noise) {
  constexpr int32_t kPiece = 2048;
  for (int32_t first = 0; first < tokens; first += kPiece) {
    kind.set_length(std::min(kPiece, tokens - first));
    ABSL_RETURN_IF_ERROR(cache.Append(0, load::DrawContext(kind, noise)));
  }
  return absl::OkStatus();
}

absl::Status Verify(Cache& cache, v1::AttentionRequest step) {
  step.set_verify(true);
  ABSL_ASSIGN_OR_RETURN(const v1::AttentionReply reply, cache.Attention(0, std::move(step)));
  const v1::Verification& report = reply.verification();
  absl::PrintF("verify: relative error %.2g, %s %.2g, over %d of %d rows; kernel %s\n",
               report.relative_error(), report.passed() ? "under" : "NOT UNDER", report.tolerance(),
               report.rows_checked(), report.rows_total(), reply.stats().kernel());
  return report.passed() ? absl::OkStatus() : absl::InternalError("the step's result is wrong");
}

// In seconds.
struct Samples {
  std::vector<double> step;
  std::vector<double> echo;
  std::vector<double> queue;
  std::vector<double> copy;
  std::vector<double> compute;
};

double Since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Alternates blocks of steps and of echoes, so that a drift in the machine's speed reaches both.
absl::StatusOr<Samples> Measure(Cache& cache, EchoStream& echo, const v1::Call& echoed,
                                const v1::AttentionRequest& step, int32_t tokens, double seconds) {
  Samples samples;
  const Clock::time_point began = Clock::now();
  do {
    ABSL_RETURN_IF_ERROR(cache.Truncate(tokens));
    for (int i = 0; i < kBlockSteps && (i == 0 || Since(began) < seconds); ++i) {
      v1::AttentionRequest request = step;
      const Clock::time_point start = Clock::now();
      const absl::StatusOr<v1::AttentionReply> reply = cache.Attention(0, std::move(request));
      samples.step.push_back(Since(start));
      ABSL_RETURN_IF_ERROR(reply.status());
      samples.queue.push_back(reply->stats().queue_seconds());
      samples.copy.push_back(reply->stats().copy_seconds());
      samples.compute.push_back(reply->stats().compute_seconds());
    }
    while (samples.echo.size() < samples.step.size()) {
      v1::StepReply reply;
      const Clock::time_point start = Clock::now();
      const bool ok = echo.Write(echoed) && echo.Read(&reply);
      samples.echo.push_back(Since(start));
      if (!ok) return absl::UnavailableError("the echo broke: " + echo.Finish().error_message());
    }
  } while (Since(began) < seconds);
  return samples;
}

double Milliseconds(std::vector<double> seconds, double quantile = 0.5) {
  std::ranges::sort(seconds);
  return 1e3 * seconds[static_cast<size_t>(quantile * static_cast<double>(seconds.size()))];
}

void Print(const Samples& samples) {
  const auto row = [](const char* name, double median, double p99) {
    absl::PrintF("%-12s %9.3f %9.3f\n", name, median, p99);
  };
  const auto& [step, echo, queue, copy, compute] = samples;
  absl::PrintF("%d steps and as many echoes\n%-12s %9s %9s\n", step.size(), "ms", "median", "p99");
  row("step", Milliseconds(step), Milliseconds(step, 0.99));
  row("echo", Milliseconds(echo), Milliseconds(echo, 0.99));
  row("step - echo", Milliseconds(step) - Milliseconds(echo),
      Milliseconds(step, 0.99) - Milliseconds(echo, 0.99));
  absl::PrintF("server medians, ms: queue %.3f, copy %.3f, compute %.3f\n", Milliseconds(queue),
               Milliseconds(copy), Milliseconds(compute));
}

absl::Status Run(const Flags& flags, const std::filesystem::path& programs) {
  ABSL_ASSIGN_OR_RETURN(const load::Workload decode, load::FindPreset("decode"));
  const load::Kind& kind = decode.requests(0);
  const int64_t token_bytes = 2 * kind.kv_heads() * kind.head_size() * 2;
  // Small pools start quickly, and leave room on a GPU that is shared.
  const int64_t cache_bytes = flags.tokens * token_bytes + (64 << 20);
  const Child server({flags.server, "--listen", "127.0.0.1:0", "--device", flags.device,
                      "--device-memory", "1GiB", "--cache-memory", absl::StrCat(cache_bytes)});
  const Child echo_server({programs / "echo_server"});
  ABSL_ASSIGN_OR_RETURN(const std::string echo_address, echo_server.AwaitAddress());
  ABSL_ASSIGN_OR_RETURN(const std::string address, server.AwaitAddress());
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  v1::Attnd::Stub stub(
      grpc::CreateCustomChannel(echo_address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  const std::unique_ptr<EchoStream> echo = stub.Steps(&context);
  Client client({.address = address});
  ABSL_ASSIGN_OR_RETURN(const v1::InfoReply info, client.Info());
  absl::PrintF("%s (%s): %d tokens, bfloat16, %d/%d heads of %d\n", info.devices(0).name(),
               info.devices(0).description(), flags.tokens, kind.heads(), kind.kv_heads(),
               kind.head_size());

  load::Noise noise(1);
  ABSL_ASSIGN_OR_RETURN(Cache cache, client.OpenCache());
  ABSL_RETURN_IF_ERROR(Fill(cache, flags.tokens, kind, noise));
  const v1::AttentionRequest step = load::DrawStep(kind, noise).request;
  // A wrong result fails the run, but its times are still worth having.
  absl::Status verdict = Verify(cache, step);

  // What the client puts on the wire for a step.
  v1::Call echoed;
  *echoed.mutable_attention() = step;
  v1::Caches& caches = *echoed.mutable_attention()->mutable_caches();
  caches.set_ids(std::string(24, 'x'));
  caches.add_changes(1);
  caches.set_layer(0);

  // A tenth as long again comes first, to warm the streams and the device's clocks.
  ABSL_RETURN_IF_ERROR(
      Measure(cache, *echo, echoed, step, flags.tokens, flags.seconds / 10).status());
  ABSL_ASSIGN_OR_RETURN(const Samples samples,
                        Measure(cache, *echo, echoed, step, flags.tokens, flags.seconds));
  Print(samples);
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
  CLI::App app("Times streamed decode steps against an echo of the same bytes.", "step_latency");
  app.option_defaults()->always_capture_default();
  app.add_option("--server", flags.server, "The attnd to start.")->check(CLI::ExistingFile);
  app.add_option("--device", flags.device, "The server's --device.");
  app.add_option("--tokens", flags.tokens, "Tokens in the cache.")->check(CLI::Range(1, 1 << 24));
  app.add_option("--seconds", flags.seconds, "How long to measure.")->check(CLI::PositiveNumber);
  app.add_option("--give-up", flags.give_up, "Seconds after which the whole run fails.")
      ->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  // What was printed before a run gives up is not lost.
  setlinebuf(stdout);
  std::signal(SIGALRM, attnd::GiveUp);
  alarm(flags.give_up);
  const absl::Status status = attnd::Run(flags, self.parent_path());
  if (!status.ok()) std::cerr << "step_latency: " << status << '\n';
  return status.ok() ? 0 : 1;
}
