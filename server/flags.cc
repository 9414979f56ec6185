#include "server/flags.h"

#include <cstdint>
#include <cstdlib>
#include <limits>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/pages.h"

namespace attnd {
namespace {

constexpr int kAnyCount = std::numeric_limits<int32_t>::max();

// An unset shell variable must not turn a protection off.
std::string RefuseEmpty(const std::string& text) { return text.empty() ? "is empty" : ""; }

std::string SizeText(int64_t bytes) {
  return bytes < 1 << 20 ? std::to_string(bytes >> 10) + "KiB"
                         : std::to_string(bytes >> 20) + "MiB";
}

// Adds flags of each kind, each with its variable.
class FlagList {
 public:
  explicit FlagList(CLI::App& app) : app_(&app) {}

  void Group(const char* name) { app_->option_defaults()->group(name); }

  void Text(const char* name, std::string& value, const char* type, const char* help) {
    Add(name, value, help)->type_name(type)->check(RefuseEmpty);
  }

  void Bytes(const char* name, int64_t& value, const char* help, int64_t max = int64_t{1} << 44) {
    Add(name, value, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(int64_t{1}, max).description(""))
        ->type_name("SIZE")
        ->default_str(value > 0 ? SizeText(value) : "");
  }

  void BytesOrNone(const char* name, std::optional<int64_t>& value, const char* help) {
    Add(name, value, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(int64_t{0}, int64_t{1} << 46).description(""))
        ->type_name("SIZE");
  }

  void Count(const char* name, auto& value, int max, const char* help) {
    Add(name, value, help)
        ->check(CLI::Range(1, max).description(""))
        ->default_str(value > 0 ? std::to_string(value) : "");
  }

  void Seconds(const char* name, double& value, const char* help, bool may_be_zero = false) {
    Add(name, value, help)->type_name("SECONDS")->check([=](const std::string& text) {
      double seconds = 0;
      if (absl::SimpleAtod(text, &seconds) && (may_be_zero ? seconds >= 0 : seconds > 0)) return "";
      return may_be_zero ? "needs a number, 0 or more" : "needs a positive number";
    });
  }

  void Switch(const char* name, bool& value, const char* help) {
    app_->add_flag(name, value, help)->envname(VariableOf(name));
  }

 private:
  static std::string VariableOf(const char* name) {
    return absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"--", "ATTND_"}, {"-", "_"}}));
  }

  CLI::Option* Add(const char* name, auto& value, const char* help) {
    return app_->add_option(name, value, help)->envname(VariableOf(name));
  }

  CLI::App* app_;
};

void AddNetwork(FlagList& list, ServerOptions& server) {
  list.Group("Ports");
  list.Text("--listen", server.listen, "HOST:PORT",
            "Where to listen. Port 0 takes any free one, and unix:PATH makes a socket.");
  list.Text("--advertise", server.advertise, "HOST:PORT",
            "Where callers reach this very server, for its caches. Needed behind a balancer.");
  list.Text("--health-listen", server.health_listen, "HOST:PORT",
            "Also answers gRPC health checks here, always in plaintext.");
  list.Text("--metrics-listen", server.metrics_listen, "HOST:PORT",
            "Serves Prometheus metrics here, at /metrics over plain HTTP.");

  list.Group("Shared memory");
  list.Text("--shared-memory-socket", server.shared_memory_socket, "PATH",
            "Hands callers on this host shared memory, through a Unix socket that it makes here.");
  list.Bytes("--shared-memory", server.shared_memory_bytes,
             "All open regions together. Default: a tenth of the memory, up to 4GiB.");

  list.Group("Security");
  list.Text("--tls-cert", server.tls.cert, "FILE",
            "The server's certificate and its chain, in PEM. Read again when it changes.");
  list.Text("--tls-key", server.tls.key, "FILE", "Its unencrypted key, likewise.");
  list.Text("--tls-client-ca", server.tls.client_ca, "FILE",
            "Callers need a certificate signed by one in this file, likewise.");
  list.Text("--token-file", server.token_file, "FILE",
            "Callers need one of these bearer tokens, one a line, as TOKEN or \"OWNER: TOKEN\". "
            "Read at start-up.");

  list.Group("Connections");
  ConnectionLimits& limits = server.connections;
  list.Count("--max-connections", limits.connections, kAnyCount,
             "Open connections. More get only health checks, and are soon closed.");
  list.Count("--max-streams", limits.streams, kAnyCount,
             "Open calls on one connection. More wait in the client.");
  list.Seconds("--stall-seconds", limits.stall_seconds,
               "How long a peer may leave an upload unfinished, a reply unread or a ping "
               "unanswered.");
  list.Seconds("--max-connection-age-seconds", limits.age_seconds,
               "Callers then reconnect, and so find new replicas. Open calls and streams go on. "
               "0 is never.",
               /*may_be_zero=*/true);
  list.Seconds("--drain-seconds", server.drain_seconds,
               "After SIGTERM, how long open caches are still served, for callers to export them.",
               /*may_be_zero=*/true);
  list.Seconds("--hand-over-seconds", server.hand_over_seconds,
               "After that, the longest that a server spends on handing its open caches to --data. "
               "0 ends them.",
               /*may_be_zero=*/true);
}

void AddEngine(FlagList& list, Flags& flags) {
  Limits& limits = flags.server.limits;
  list.Group("Devices");
  list.Text("--device", flags.device, "TEXT",
            "auto, cpu or cuda:N[,N...]. auto takes cuda:0 if it is usable, else the CPU.");
  list.Switch("--sm80", flags.devices.sm80,
              "Runs the kernels of sm_80, sm_86 and sm_89 on a newer GPU too.");
  list.Count("--threads", flags.devices.cpu.threads, 4096,
             "Threads of the CPU device. Default: one for each processor, within any CPU quota.");
  list.Count("--slots", flags.devices.slots, 64,
             "Batches under way at once on each device. Default: 4 on a GPU, 3 on the CPU.");
  list.Bytes("--device-memory", flags.devices.memory_bytes,
             "Memory for batches on each device. Default: up to 8GiB; on the CPU 3/16 of the "
             "memory, and on a GPU half of what is free.");
  list.Seconds("--hang-seconds", limits.hang_seconds,
               "The server exits if a batch stands still for this long, plus ten times the "
               "estimated work on its device.");

  list.Group("Batching");
  list.Bytes("--max-batch-bytes", flags.server.batch.bytes,
             "Requests join a batch up to this much device memory.");
  list.Seconds("--max-batch-seconds", flags.server.batch.seconds,
               "Requests join a batch up to this much estimated arithmetic.");

  list.Group("Caches");
  list.Bytes("--cache-memory", flags.devices.cache_bytes,
             "Memory for caches on each device. Default: on the CPU a quarter of the memory, up to "
             "4GiB; on a GPU nine tenths of what --device-memory leaves free.",
             kMaxPoolBytes);
  list.Switch("--share-gpu", flags.devices.share_gpu,
              "Makes that default a quarter, to leave room for other programs on the GPU.");
  list.BytesOrNone("--spill-memory", flags.spill_memory_bytes,
                   "Pinned host memory for pages that do not fit in --cache-memory. 0 is none. "
                   "Default: with a GPU 7/16 of the memory, up to 64GiB; on the CPU 0.");
  list.BytesOrNone(
      "--spill-disk", flags.spill_disk_bytes,
      "Disk space for pages that fit in neither. 0 is none. Default: a quarter of "
      "what is free in --spill-folder, up to 64GiB; 0 if that is read-only or memory.");
  list.Text("--spill-folder", limits.spill_folder, "FOLDER",
            "Where that space is taken, as a file with no name that ends with the server.");
  list.Bytes("--max-cached-bytes-per-caller", limits.cached_bytes_per_caller,
             "The unsaved pages, in all tiers, of one owner or, without tokens, one connection. "
             "Default: with several owners three quarters of the tiers, and otherwise no limit.");
  list.Bytes("--cache-host-memory", limits.cache_host_bytes,
             "Host memory for all caches' records and kept replies. Default: 1/16 of the memory, "
             "up to 2GiB.");
  list.Count("--max-caches-per-caller", limits.caches_per_caller, kAnyCount,
             "Open caches of one owner or, without tokens, of one connection.");
  list.Seconds("--cache-idle-seconds", limits.cache_idle_seconds,
               "A cache that no call names for this long is closed.");
  list.Bytes(
      "--max-kept-reply-bytes", limits.kept_reply_bytes,
      "The largest reply to a change that is kept for a retry. A larger one is computed again.");

  list.Group("Limits");
  list.Bytes("--max-request-bytes", limits.request_bytes, "The tensors of one request.");
  list.Bytes("--max-reply-bytes", limits.reply_bytes, "The tensors of one reply.");
  list.Count("--max-sequences", limits.sequences, kAnyCount, "Sequences in one request.");
  list.Seconds("--max-compute-seconds", limits.compute_seconds,
               "The estimated arithmetic of one request, verification included.");
  list.Count("--max-queued-requests", limits.queued_requests, kAnyCount,
             "Requests that are uploading or waiting for a slot.");
  list.Seconds("--max-queue-seconds", limits.queue_seconds,
               "Their estimated arithmetic, for each device. Keep it below callers' deadlines.");
  list.Bytes("--max-in-flight-bytes", limits.in_flight_bytes,
             "Request and reply bytes held for all callers together. Default: a quarter of the "
             "memory, up to 8GiB.");
}

void AddContexts(FlagList& list, ServerOptions& server) {
  list.Group("Saved contexts");
  list.Text("--data", server.data, "PLACE",
            "Where they lie: a folder, s3://BUCKET/PREFIX or none. Several servers may share it. "
            "Default: attnd in $XDG_DATA_HOME, or else in ~/.local/share.");
  list.Seconds(
      "--s3-timeout-seconds", server.s3_timeout_seconds,
      "For how long a bucket may be silent before the calls that need it get UNAVAILABLE.");
  list.Seconds("--s3-lease-seconds", server.s3_lease_seconds,
               "For how long a server may be out of touch with a bucket before the others take it "
               "for gone. Give all the same.");
  list.Switch("--public-contexts", server.public_contexts,
              "Lets anyone use them, on a server that listens beyond loopback with no tokens.");
  list.Count("--max-contexts-per-caller", server.contexts_per_caller, kAnyCount,
             "Saved contexts of one owner or, without tokens, of all callers.");
  list.Bytes("--max-saved-bytes-per-caller", server.saved_bytes_per_caller,
             "The space that they take. Default: half of the disk, or 1TiB of a bucket.",
             int64_t{1} << 60);
}

// The XDG Base Directory Specification has relative paths ignored.
std::string DefaultData() {
  for (const auto& [variable, folder] :
       {std::pair("XDG_DATA_HOME", "/attnd"), std::pair("HOME", "/.local/share/attnd")}) {
    const char* base = std::getenv(variable);
    if (base != nullptr && *base == '/') return absl::StrCat(base, folder);
  }
  return "none";
}

// CLI11 passes over a variable that fails its flag's checks.
void CheckVariables(const CLI::App& app) {
  for (const CLI::Option* option : app.get_options()) {
    const char* value = std::getenv(option->get_envname().c_str());
    if (value == nullptr || *value == 0 || option->count() > 0) continue;
    throw CLI::ValidationError(option->get_envname(),
                               absl::StrCat("\"", absl::CEscape(value), "\" is not a valid ",
                                            option->get_type_name(), " for ", option->get_name()));
  }
}

}  // namespace

std::optional<int> ParseFlags(int argc, char** argv, Flags& flags) {
  CLI::App app("Runs attention for other programs, over gRPC.", "attnd");
  app.set_version_flag("--version", "attnd " ATTND_VERSION);
  app.add_option("--check-health", flags.check_health,
                 "Starts no server. Exits with 0 if the one at this plaintext port is SERVING.")
      ->type_name("HOST:PORT")
      ->check(RefuseEmpty);
  app.footer(
      "A SIZE is a number of bytes, or has a unit: 512MiB, 2GiB, 100MB. A flag outranks its "
      "variable. The memory is the machine's or, if that is less, the container's.");
  app.option_defaults()->always_capture_default();
  FlagList list(app);
  AddNetwork(list, flags.server);
  AddEngine(list, flags);
  AddContexts(list, flags.server);
  try {
    app.parse(argc, argv);
    CheckVariables(app);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  if (flags.server.data.empty()) flags.server.data = DefaultData();
  return std::nullopt;
}

}  // namespace attnd
