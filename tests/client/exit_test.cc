// The client's threads, and gRPC's, are still running while a program exits.
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>

#include "attnd/client.h"
#include "gtest/gtest.h"
#include "tests/client/scripted_server.h"
#include "tests/support/temporary_folder.h"

namespace attnd::testing {
namespace {

// Of an authority that has signed nothing.
constexpr char kCertificate[] = R"(-----BEGIN CERTIFICATE-----
MIH0MIGnoAMCAQICFA4bQLfJo8PfC8vBEcYuBDFea3IaMAUGAytlcDAPMQ0wCwYD
VQQDDAR0ZXN0MCAXDTI3MDEwMTExMzc1MFoYDzIxMjYxMjA4MTEzNzUwWjAPMQ0w
CwYDVQQDDAR0ZXN0MCowBQYDK2VwAyEA5pJ3oAPY4gRoBStE25tCq5pq+VMqYQ4A
weHP9qiJhDWjEzARMA8GA1UdEwEB/wQFMAMBAf8wBQYDK2VwA0EAcVTyABy4cMWR
FXiA2KhAobP1l/kr2eG3bQ6O1XNm3FkljO7RWS0B2dsjGpV7SOlBim2x6JcFvvuA
a5jO3SCiCA==
-----END CERTIFICATE-----
)";

Client* client_at_exit = nullptr;

void ShakeHandsAtExit() {
  // The first exit handler runs last, and so after any that a library adds.
  std::atexit([] {
    std::cerr << client_at_exit->Info().status() << '\n';
    std::_Exit(0);
  });
  const ScriptedServer server;
  std::optional<Client> client;
  {
    const TemporaryFolder folder;
    const std::string path = folder.path() / "ca.pem";
    std::ofstream(path) << kCertificate;
    client_at_exit = &client.emplace(
        ClientOptions{.address = server.address(), .tls = TlsOptions{.ca_file = path}});
  }
  std::exit(1);
}

TEST(ExitDeathTest, AHandshakeCanRunAfterTheExitHandlers) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The server has no TLS, and its answer shows that the client's hello was made and sent.
  EXPECT_EXIT(ShakeHandsAtExit(), ::testing::ExitedWithCode(0), "wrong version number");
}

}  // namespace
}  // namespace attnd::testing
