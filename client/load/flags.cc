#include "client/load/flags.h"

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/load/presets.h"

namespace attnd::load {
namespace {

// CLI::Range would let NaN pass.
CLI::Validator Between(double min, double max) {
  return {[=](const std::string& text) {
            double value = 0;
            if (absl::SimpleAtod(text, &value) && min <= value && value <= max) {
              return std::string();
            }
            return absl::StrCat("is ", text, ", but must be from ", min, " to ", max);
          },
          ""};
}

void AddServerFlags(CLI::App& app, Flags& flags) {
  ClientOptions& client = flags.client;
  app.option_defaults()->group("Where to send");
  app.add_option("--address", client.address, "The server, or its replicas with commas between.")
      ->envname("ATTND_ADDRESS")
      ->type_name("HOST:PORT");
  app.add_option("--connections", client.connections, "The most for each kind of request.")
      ->check(Between(1, 256));
  app.add_option("--timeout", flags.timeout_seconds, "Seconds after which a request fails.")
      ->check(Between(0.001, 1e6));
  app.add_option("--attempts", client.attempts,
                 "How often a request may be sent while the server is full or unavailable.")
      ->check(Between(1, 1e6))
      ->default_str("1");
  app.add_option("--shared-memory", client.shared_memory,
                 "The server's --shared-memory-socket. Requests then go that way.")
      ->type_name("PATH");
  // There is no flag for the token itself, which would show in the list of processes.
  app.add_option("--token-file", client.token_file, "Holds the bearer token.")->type_name("FILE");

  const auto tls = [&client]() -> TlsOptions& {
    return client.tls ? *client.tls : client.tls.emplace();
  };
  app.add_flag_callback("--tls", [tls] { tls(); }, "Uses TLS, as each of the next flags does too.");
  const auto add = [&](const char* name, const char* type, std::string TlsOptions::* field,
                       const char* help) {
    app.add_option_function<std::string>(
           name, [tls, field](const std::string& value) { tls().*field = value; }, help)
        ->type_name(type);
  };
  add("--tls-ca", "FILE", &TlsOptions::ca_file, "The authorities to trust, in PEM.");
  add("--tls-cert", "FILE", &TlsOptions::cert_file, "This client's certificate, for mutual TLS.");
  add("--tls-key", "FILE", &TlsOptions::key_file, "Its private key.");
  add("--tls-server-name", "NAME", &TlsOptions::server_name,
      "What the servers' certificates must be valid for, if not their hosts.");
}

void AddTrafficFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("What to send");
  std::vector<std::string> presets;
  presets.reserve(std::size(kPresets));
  for (const Preset& preset : kPresets) presets.emplace_back(preset.name);
  auto* preset = app.add_option("--preset", flags.preset, "A built-in workload.")
                     ->check(CLI::IsMember(presets))
                     ->type_name("NAME");
  app.add_option("--workload", flags.workload_file, "A workload in JSON.")
      ->check(CLI::ExistingFile.description(""))
      ->type_name("FILE")
      ->excludes(preset);
  app.add_option("--length", flags.length,
                 "Replaces every kind's length: N; MIN,MAX (uniform); or MIN,MEDIAN,MAX "
                 "(log-normal).")
      ->delimiter(',')
      ->expected(1, 3)
      ->default_str("");
  app.add_option("--dtype", flags.dtype, "Replaces every kind's: float32, float16 or bfloat16.");
  app.add_option("--seed", flags.run.seed, "Of the tensors, lengths and arrivals.");
  app.add_flag("--print-workload", flags.print_workload,
               "Prints the workload as a file for --workload, and sends nothing.");
}

void AddLoadFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("How much");
  auto* concurrency =
      app.add_option("--concurrency", flags.concurrencies,
                     "Closed loop: callers that each send when their last request has ended. A "
                     "list such as 1,8,64 makes a run of each.")
          ->delimiter(',')
          ->check(Between(1, 65536))
          ->default_str("8");
  auto* rate = app.add_option("--rate", flags.rates,
                              "Open loop: requests a second, due at random times from which their "
                              "latency counts. May be a list.")
                   ->delimiter(',')
                   ->check(Between(0.001, 1e6))
                   ->default_str("")
                   ->excludes(concurrency);
  app.add_option("--sweep", flags.p99_target_ms,
                 "Finds the highest rate with no failure and a p99 within this, starting from what "
                 "--concurrency reaches.")
      ->check(Between(0.001, 1e6))
      ->type_name("MS")
      ->default_str("")
      ->excludes(rate);
  app.add_option("--seconds", flags.run.seconds, "How long each run is measured.")
      ->check(Between(0.001, 1e6));
  app.add_option("--warm-up", flags.run.warm_up_seconds, "Seconds of load before that.")
      ->check(Between(0, 1e6));
  app.add_option("--max-in-flight", flags.run.max_in_flight,
                 "At a rate, a request that is due while this many are under way is not sent.")
      ->check(Between(1, 1e6));
}

void AddResultFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->group("Results");
  app.add_option("--verify", flags.run.verified_share,
                 "Checks this share of the replies, or all, against the float64 reference.")
      ->expected(0, 1)
      ->default_str("1")
      ->check(Between(1e-6, 1))
      ->type_name("[SHARE]");
  app.add_option("--json", flags.json_file, "Writes the figures there, or to standard output.")
      ->expected(0, 1)
      ->default_str("-")
      ->type_name("[FILE]");
  app.add_option("--html", flags.html_file, "Writes a report with plots.")->type_name("FILE");
}

}  // namespace

std::optional<int> ParseFlags(int argc, char** argv, Flags& flags) {
  CLI::App app("Sends load to an attnd server, and reports how it answered.", "attnd-load");
  app.set_version_flag("--version", "attnd-load " ATTND_VERSION);
  app.footer("Exit status: 0; 2 if a checked reply was wrong; 1 if nothing could be measured.");
  app.option_defaults()->always_capture_default();
  AddServerFlags(app, flags);
  AddTrafficFlags(app, flags);
  AddLoadFlags(app, flags);
  AddResultFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }
  if (!flags.rates.empty()) flags.concurrencies.clear();
  return std::nullopt;
}

}  // namespace attnd::load
