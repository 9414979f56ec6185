#include "server/rpc/guard/guarded_service.h"

#include "absl/strings/str_cat.h"
#include "grpcpp/impl/rpc_service_method.h"
#include "grpcpp/impl/server_callback_handlers.h"

namespace attnd::rpc {

// These are the calls that gRPC's generated code makes.
void GuardedService::AddStream(std::string_view method,
                               std::function<GuardedCall*(const Arrival&)> make) {
  using Handler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
  MethodMetrics* metrics = &guard_->metrics().methods.emplace_back(std::string(method));
  const std::string& path = paths_.emplace_back(absl::StrCat("/", name_, "/", method));
  AddMethod(new grpc::internal::RpcServiceMethod(
      path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
  MarkMethodRawCallback(
      static_cast<int>(paths_.size()) - 1,
      new Handler([this, metrics, make = std::move(make)](grpc::CallbackServerContext* context) {
        GuardedCall* call = make({*guard_, *metrics, *context});
        call->Start();
        return call;
      }));
}

}  // namespace attnd::rpc
