#include "server/rpc/health.h"

#include <chrono>
#include <future>
#include <memory>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/security/credentials.h"
#include "server/rpc/net/address.h"

namespace attnd {

absl::Status CheckHealth(const std::string& address) {
  // gRPC installs no headers for these messages. The request is empty, and this is the reply.
  constexpr std::string_view kServing = "\x08\x01";
  ABSL_RETURN_IF_ERROR(rpc::HostOf(address, "--check-health", 1).status());
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStubCallback stub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(3));
  const grpc::Slice nothing;
  const grpc::ByteBuffer request(&nothing, 1);
  grpc::ByteBuffer reply;
  const auto ended = std::make_shared<std::promise<grpc::Status>>();
  stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &reply,
                 [ended](const grpc::Status& status) { ended->set_value(status); });
  if (const grpc::Status status = ended->get_future().get(); !status.ok()) {
    return absl::UnavailableError(
        absl::StrCat("no answer from ", address, " in plaintext: ", status.error_message()));
  }
  grpc::Slice bytes;
  if (reply.DumpToSingleSlice(&bytes).ok() && std::string(bytes.begin(), bytes.end()) == kServing) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(absl::StrCat(address, " is NOT_SERVING"));
}

}  // namespace attnd
