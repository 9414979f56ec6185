// How many more steps a second a server makes when its callers share a context. Each caller has a
// client and a connection of its own, and takes one step at a time: on a cache opened from one
// saved context, or on a cache that shares nothing. The server is a child process on loopback.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <filesystem>
#include <future>
#include <iostream>
#include <latch>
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
  explicit Caller(const ClientOptions& options) : client(options) {}

  Client client;
  std::optional<Cache> fork;
  std::optional<Cache> unshared;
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

// Counts the steps that end while all callers are still stepping.
class Round {
 public:
  Round(v1::AttentionRequest step, const Flags& flags)
      : step_(std::move(step)), shared_memory_(flags.shared_memory), ready_(flags.callers) {}

  absl::Status Join(Cache& cache) {
    ready_.arrive_and_wait();
    if (!begun_.exchange(true)) start_ = Clock::now();
    if (!shared_memory_) {
      std::promise<absl::Status> ended;
      std::future<absl::Status> status = ended.get_future();
      StepFrom(1, cache, std::move(ended));
      return status.get();
    }
    // Only a call that waits takes a mailbox.
    for (int number = 1;; ++number) {
      CallRecord record;
      const auto reply = cache.Attention(0, step_, {.record = &record});
      if (!Count(number, reply)) return reply.status();
      if (!record.shared_memory) return absl::UnavailableError("a step found no mailbox");
    }
  }

  double rate() const { return steps_ / std::chrono::duration<double>(end_ - start_).count(); }
  void Print(const char* name) const {
    absl::PrintF(
        "%-9s %8.0f steps/s; for the mean step, a batch of %.1f, and in ms: queue %.3f, "
        "copies %.3f, kernels %.3f\n",
        name, rate(), batch_sizes_ / steps_, 1e3 * queue_ / steps_, 1e3 * copy_ / steps_,
        1e3 * compute_ / steps_);
  }

 private:
  void StepFrom(int number, Cache& cache, std::promise<absl::Status> ended) {
    cache.AttentionAsync(0, step_,
                         [this, number, &cache, ended = std::move(ended)](
                             const absl::StatusOr<v1::AttentionReply>& reply) mutable {
                           if (!Count(number, reply)) return ended.set_value(reply.status());
                           StepFrom(number + 1, cache, std::move(ended));
                         });
  }

  // Whether to go on.
  bool Count(int number, const absl::StatusOr<v1::AttentionReply>& reply) {
    if (over_) return false;
    if (reply.ok()) {
      ++steps_;
      batch_sizes_ += reply->stats().batch_size();
      queue_ += reply->stats().queue_seconds();
      copy_ += reply->stats().copy_seconds();
      compute_ += reply->stats().compute_seconds();
    }
    if (reply.ok() && number < kMaxSteps) return true;
    if (!over_.exchange(true)) end_ = Clock::now();
    return false;
  }

  const v1::AttentionRequest step_;
  const bool shared_memory_;
  std::latch ready_;
  std::atomic<bool> begun_ = false;
  std::atomic<bool> over_ = false;
  Clock::time_point start_;
  Clock::time_point end_;
  std::atomic<int> steps_ = 0;
  // Sums over the steps.
  std::atomic<double> batch_sizes_ = 0;
  std::atomic<double> queue_ = 0;
  std::atomic<double> copy_ = 0;
  std::atomic<double> compute_ = 0;
};

absl::Status OpenCaches(std::deque<Caller>& callers, int32_t tokens, const load::Kind& kind) {
  ABSL_RETURN_IF_ERROR(ForAll(callers, [&](Caller& caller, size_t index) -> absl::Status {
    load::Noise noise(index);
    ABSL_ASSIGN_OR_RETURN(caller.unshared, caller.client.OpenCache());
    return Fill(*caller.unshared, tokens, kind, noise);
  }));
  v1::SaveContextRequest save;
  save.set_name("shared");
  ABSL_RETURN_IF_ERROR(callers.front().unshared->Save(save).status());
  for (Caller& caller : callers) {
    ABSL_ASSIGN_OR_RETURN(OpenedContext opened, caller.client.OpenContext(save.name()));
    caller.fork = std::move(opened.cache);
  }
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags) {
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
  ABSL_ASSIGN_OR_RETURN(const std::string address, server.AwaitAddress());
  std::deque<Caller> callers;
  for (int i = 0; i < flags.callers; ++i) {
    callers.emplace_back(ClientOptions{
        .address = address, .connections = 1, .shared_memory = flags.shared_memory ? socket : ""});
  }
  ABSL_RETURN_IF_ERROR(OpenCaches(callers, flags.tokens, kind));

  load::Noise noise(1);
  const v1::AttentionRequest step = load::DrawStep(kind, noise).request;
  const auto measure = [&](const char* name, auto which) -> absl::StatusOr<double> {
    Round round(step, flags);
    ABSL_RETURN_IF_ERROR(ForAll(callers, [&](Caller& caller, size_t /*index*/) {
      Cache& cache = *(caller.*which);
      const absl::Status status = round.Join(cache);
      return status.ok() ? cache.Truncate(flags.tokens) : status;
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
  }
  std::ranges::sort(ratios);
  absl::PrintF("%d forks of %d tokens make %.2fx the steps, in the median round\n", flags.callers,
               flags.tokens, ratios[(ratios.size() - 1) / 2]);
  return Verify(*callers.back().fork, step);
}

}  // namespace
}  // namespace attnd

int main(int argc, char** argv) {
  attnd::Flags flags{.server =
                         std::filesystem::read_symlink("/proc/self/exe").parent_path() / "attnd"};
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
  const absl::Status status = attnd::Run(flags);
  if (!status.ok()) std::cerr << "fork_steps: " << status << '\n';
  return status.ok() ? 0 : 1;
}
