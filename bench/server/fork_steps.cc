// How many more steps a second a server makes when its callers share a context. Each caller has a
// client and a connection of its own, and takes one step at a time: on a cache opened from one
// saved context, or on a cache that shares nothing. The server is a child process on loopback.
// Over gRPC, the same callers also step against an echo, which shows what carrying the bytes costs.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <filesystem>
#include <format>
#include <fstream>
#include <future>
#include <iostream>
#include <latch>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "bench/server/child.h"
#include "bench/server/decoding.h"
#include "client/load/workload.h"

namespace attnd {
namespace {

using Clock = std::chrono::steady_clock;

// A round ends when a caller has added so many tokens of its own.
constexpr int kMaxSteps = 256;

struct Flags {
  std::string server;
  std::string device = "auto";
  int32_t tokens = 32768;
  int callers = 64;
  int rounds = 3;
  bool shared_memory = false;
};

struct Caller {
  Caller(const ClientOptions& options, const std::string& echo_address)
      : client(options), echo_client({.address = echo_address, .connections = 1}) {}

  Client client;
  Client echo_client;
  std::optional<Cache> fork;
  std::optional<Cache> unshared;
  std::optional<Cache> echoed;
  v1::AttentionRequest step;
};

// Of a process so far, in seconds.
struct ProcessorTime {
  explicit ProcessorTime(pid_t process) {
    std::ifstream stat(absl::StrCat("/proc/", process, "/stat"));
    // The two are the 12th and 13th fields after the name.
    stat.ignore(std::numeric_limits<int>::max(), ')');
    std::string skipped;
    for (int i = 0; i < 11; ++i) stat >> skipped;
    stat >> user >> kernel;
    user /= static_cast<double>(sysconf(_SC_CLK_TCK));
    kernel /= static_cast<double>(sysconf(_SC_CLK_TCK));
  }

  double user = 0;
  double kernel = 0;
};

// Calls `task(caller, index)` for all at once.
absl::Status ForAll(std::deque<Caller>& callers, auto task) {
  std::vector<std::future<absl::Status>> results;
  results.reserve(callers.size());
  for (Caller& caller : callers) {
    results.push_back(std::async(std::launch::async, task, std::ref(caller), results.size()));
  }
  absl::Status status;
  for (auto& result : results) status.Update(result.get());
  return status;
}

// Over the steps of a round.
struct Sums {
  void Add(const Sums& more) {
    steps += more.steps;
    batch_size += more.batch_size;
    queue += more.queue;
    copy += more.copy;
    compute += more.compute;
  }

  double steps = 0;
  double batch_size = 0;
  double queue = 0;
  double copy = 0;
  double compute = 0;
};

// Counts the steps that end while all callers are still stepping.
class Round {
 public:
  Round(const Flags& flags, pid_t server)
      : shared_memory_(flags.shared_memory), server_(server), ready_(flags.callers) {}

  absl::Status Join(Cache& cache, const v1::AttentionRequest& step) {
    ready_.arrive_and_wait();
    if (!begun_.exchange(true)) start_ = Clock::now();
    Sums own;
    const absl::Status status =
        shared_memory_ ? StepInMailbox(cache, step, own) : StepOverGrpc(cache, step, own);
    const std::scoped_lock lock(mutex_);
    sums_.Add(own);
    return status;
  }

  double rate() const { return sums_.steps / std::chrono::duration<double>(end_ - start_).count(); }
  void Print(const char* name) const {
    const double steps = sums_.steps;
    absl::PrintF(
        "%-9s %8.0f steps/s; for the mean step, a batch of %.1f, and in ms: queue %.3f, "
        "copies %.3f, kernels %.3f\n",
        name, rate(), sums_.batch_size / steps, 1e3 * sums_.queue / steps, 1e3 * sums_.copy / steps,
        1e3 * sums_.compute / steps);
    const auto used = [&](const ProcessorTime& before, const ProcessorTime& after) {
      const double kernel = 1e6 * (after.kernel - before.kernel) / steps;
      return std::format("{:.0f} ({:.0f} in Linux)",
                         1e6 * (after.user - before.user) / steps + kernel, kernel);
    };
    absl::PrintF("%9s processor time for a step, in us: callers %s, server %s\n", "",
                 used(callers_before_, ProcessorTime(getpid())),
                 used(server_before_, ProcessorTime(server_)));
  }

 private:
  // Only a call that waits takes a mailbox.
  absl::Status StepInMailbox(Cache& cache, const v1::AttentionRequest& step, Sums& own) {
    for (;;) {
      CallRecord record;
      const auto reply = cache.Attention(0, step, {.record = &record});
      if (!Count(reply, own)) return reply.status();
      if (!record.shared_memory) return absl::UnavailableError("a step found no mailbox");
    }
  }

  absl::Status StepOverGrpc(Cache& cache, const v1::AttentionRequest& step, Sums& own) {
    std::promise<absl::Status> ended;
    std::future<absl::Status> status = ended.get_future();
    StepOn(cache, step, own, std::move(ended));
    return status.get();
  }

  void StepOn(Cache& cache, const v1::AttentionRequest& step, Sums& own,
              std::promise<absl::Status> ended) {
    cache.AttentionAsync(0, step,
                         [this, &cache, &step, &own, ended = std::move(ended)](
                             const absl::StatusOr<v1::AttentionReply>& reply) mutable {
                           if (!Count(reply, own)) return ended.set_value(reply.status());
                           StepOn(cache, step, own, std::move(ended));
                         });
  }

  // Whether to go on.
  bool Count(const absl::StatusOr<v1::AttentionReply>& reply, Sums& own) {
    if (over_) return false;
    if (reply.ok()) {
      const v1::Stats& stats = reply->stats();
      own.Add({1, static_cast<double>(stats.batch_size()), stats.queue_seconds(),
               stats.copy_seconds(), stats.compute_seconds()});
    }
    if (reply.ok() && own.steps < kMaxSteps) return true;
    if (!over_.exchange(true)) end_ = Clock::now();
    return false;
  }

  const bool shared_memory_;
  const pid_t server_;
  const ProcessorTime callers_before_{getpid()};
  const ProcessorTime server_before_{server_};
  std::latch ready_;
  std::atomic<bool> begun_ = false;
  std::atomic<bool> over_ = false;
  Clock::time_point start_;
  Clock::time_point end_;
  std::mutex mutex_;
  Sums sums_;
};

absl::Status OpenCaches(std::deque<Caller>& callers, int32_t tokens, const load::Kind& kind) {
  ABSL_RETURN_IF_ERROR(ForAll(callers, [&](Caller& caller, size_t index) -> absl::Status {
    load::Noise noise(index);
    caller.step = load::DrawStep(kind, noise).request;
    ABSL_ASSIGN_OR_RETURN(caller.unshared, caller.client.OpenCache());
    return Fill(*caller.unshared, tokens, kind, noise);
  }));
  v1::SaveContextRequest save;
  save.set_name("shared");
  ABSL_RETURN_IF_ERROR(callers.front().unshared->Save(save).status());
  for (Caller& caller : callers) {
    ABSL_ASSIGN_OR_RETURN(OpenedContext opened, caller.client.OpenContext(save.name()));
    caller.fork = std::move(opened.cache);
    ABSL_ASSIGN_OR_RETURN(caller.echoed, caller.echo_client.OpenCache());
  }
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags, const std::filesystem::path& programs) {
  ABSL_ASSIGN_OR_RETURN(const load::Workload decode, load::FindPreset("decode"));
  const load::Kind& kind = decode.requests(0);
  const int64_t token_bytes = 2 * kind.kv_heads() * kind.head_size() * 2;
  const int64_t cache_bytes = (flags.callers + 8) * token_bytes * (flags.tokens + 4 * kMaxSteps);
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / absl::StrCat("fork_steps-", getpid());
  std::filesystem::create_directory(folder);
  const absl::Cleanup remove_folder = [&] { std::filesystem::remove_all(folder); };
  const std::string socket = folder / "regions";
  const Child server({flags.server, "--listen", "127.0.0.1:0", "--device", flags.device,
                      "--device-memory", "1GiB", "--cache-memory", absl::StrCat(cache_bytes),
                      "--data", folder / "data", "--shared-memory-socket", socket});
  const Child echo({programs / "echo_server"});
  ABSL_ASSIGN_OR_RETURN(const std::string echo_address, echo.AwaitAddress());
  ABSL_ASSIGN_OR_RETURN(const std::string address, server.AwaitAddress());
  std::deque<Caller> callers;
  for (int i = 0; i < flags.callers; ++i) {
    callers.emplace_back(ClientOptions{.address = address,
                                       .connections = 1,
                                       .shared_memory = flags.shared_memory ? socket : ""},
                         echo_address);
  }
  ABSL_RETURN_IF_ERROR(OpenCaches(callers, flags.tokens, kind));

  const auto measure = [&](const char* name, auto which) -> absl::StatusOr<double> {
    const bool is_echo = which == &Caller::echoed;
    Round round(flags, is_echo ? echo.pid() : server.pid());
    ABSL_RETURN_IF_ERROR(ForAll(callers, [&](Caller& caller, size_t /*index*/) {
      Cache& cache = *(caller.*which);
      const absl::Status status = round.Join(cache, caller.step);
      return status.ok() && !is_echo ? cache.Truncate(flags.tokens) : status;
    }));
    round.Print(name);
    return round.rate();
  };
  ABSL_RETURN_IF_ERROR(measure("warm-up", &Caller::fork).status());
  std::vector<double> ratios;
  for (int round = 0; round < flags.rounds; ++round) {
    ABSL_ASSIGN_OR_RETURN(const double unshared, measure("unshared", &Caller::unshared));
    ABSL_ASSIGN_OR_RETURN(const double forks, measure("forks", &Caller::fork));
    ratios.push_back(forks / unshared);
    if (flags.shared_memory) continue;
    ABSL_RETURN_IF_ERROR(measure("echo", &Caller::echoed).status());
  }
  std::ranges::sort(ratios);
  absl::PrintF("%d forks of %d tokens make %.2fx the steps, in the median round\n", flags.callers,
               flags.tokens, ratios[(ratios.size() - 1) / 2]);
  return Verify(*callers.back().fork, callers.back().step);
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  attnd::Flags flags{.server = programs / "attnd"};
  CLI::App app("Times many callers' steps on one shared context, and on their own.", "fork_steps");
  app.option_defaults()->always_capture_default();
  app.add_option("--server", flags.server, "The attnd to start.")->check(CLI::ExistingFile);
  app.add_option("--device", flags.device, "The server's --device.");
  app.add_option("--tokens", flags.tokens, "Tokens in a context.")->check(CLI::Range(1, 1 << 24));
  app.add_option("--callers", flags.callers, "Each is a connection.")->check(CLI::Range(1, 1024));
  app.add_option("--rounds", flags.rounds, "Of each kind.")->check(CLI::PositiveNumber);
  app.add_flag("--shared-memory", flags.shared_memory, "Step through mailboxes, and not gRPC.");
  CLI11_PARSE(app, argc, argv);

  setlinebuf(stdout);
  const absl::Status status = attnd::Run(flags, programs);
  if (!status.ok()) std::cerr << "fork_steps: " << status << '\n';
  return status.ok() ? 0 : 1;
}
