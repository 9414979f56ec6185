#include "server/rpc/kserve/service.h"

#include <string_view>

#include "server/rpc/kserve/infer.h"
#include "server/rpc/kserve/models.h"
#include "server/rpc/messages/operations.h"

namespace attnd::rpc {
namespace {

// ModelInfer, or ModelStreamInfer, which reads a request only once the last response is written.
class InferCall final : public GuardedCall {
 public:
  InferCall(const Arrival& arrival, bool is_stream) : GuardedCall(arrival), is_stream_(is_stream) {}

 private:
  void Begin() override { ReadFirst(is_stream_ ? Wait::kNextStep : Wait::kRequest); }

  void OnRead(bool ok) override {
    if (!ok && is_stream_) return Finish(grpc::Status::OK);
    if (!ok) return End(NoRequest());
    if (is_stream_) context().BeginStep();
    v1::Call call;
    AdmitAndSubmit(DecodeRequest(call));
  }

  // The result points into `call`.
  absl::StatusOr<DecodedCall> DecodeRequest(v1::Call& call) {
    constexpr size_t kMaxIdBytes = 256;
    ABSL_RETURN_IF_ERROR(CheckEntryCount(incoming()));
    ABSL_RETURN_IF_ERROR(Parse(request_));
    if (request_.id().size() > kMaxIdBytes) {
      return Invalid("id has ", request_.id().size(), " bytes, but may have ", kMaxIdBytes);
    }
    response().set_id(request_.id());
    ABSL_ASSIGN_OR_RETURN(call, ToCall(request_));
    // No budget counts typed contents, of which the call has a copy.
    request_.mutable_inputs()->DeleteSubrange(0, request_.inputs_size());
    v1::Result unused;
    return Decode(call, backend(), unused);
  }

  void OnOutcome(const absl::StatusOr<Outcome>& outcome) override {
    if (outcome.ok()) {
      response().set_model_name(request_.model_name());
      response().set_model_version(kModelVersion);
      AddOutputs(request_, job()->operation, *outcome, response());
    }
    request_ = {};
    if (!is_stream_) return outcome.ok() ? EndWith(response()) : End(outcome.status());
    if (const absl::Status status = context().Conclude(outcome.status()); !status.ok()) {
      reply_.set_error_message(status.ToString());
    }
    Write(reply_);
  }

  void OnWritten() override {
    SetJob(nullptr);
    reply_ = {};
    Begin();
  }

  void OnPeerGone() override { Finish(grpc::Status::CANCELLED); }

  inference::ModelInferResponse& response() { return *reply_.mutable_infer_response(); }

  const bool is_stream_;
  inference::ModelInferRequest request_;
  inference::ModelStreamInferResponse reply_;
};

constexpr std::string_view kPlatform = "attnd";
constexpr int64_t kAnySize = -1;

// The protocol can state only one dtype and rank for a tensor.
void Describe(const Model& model, inference::ModelMetadataResponse& metadata) {
  metadata.set_name(model.name);
  metadata.add_versions(kModelVersion);
  metadata.set_platform(kPlatform);
  const auto describe = [](const Model::Tensor& tensor, auto& stated) {
    stated.set_name(tensor.name);
    stated.set_datatype("FP32");
    stated.mutable_shape()->resize(tensor.rank, kAnySize);
  };
  for (const Model::Tensor& input : model.inputs) describe(input, *metadata.add_inputs());
  for (const Model::Tensor& output : model.outputs) describe(output, *metadata.add_outputs());
}

void Describe(const Model& model, inference::ModelConfigResponse& response) {
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(model.name);
  config.set_platform(kPlatform);
  const auto describe = [](const Model::Tensor& tensor, auto& stated) {
    stated.set_name(tensor.name);
    stated.set_data_type(inference::TYPE_FP32);
    stated.mutable_dims()->resize(tensor.rank, kAnySize);
  };
  for (const Model::Tensor& input : model.inputs) describe(input, *config.add_input());
  for (const Model::Tensor& output : model.outputs) describe(output, *config.add_output());
}

template <typename Request, typename Reply>
void AddDescription(GuardedService& service, std::string_view method) {
  service.AddUnary<Request, Reply>(method, [](UnaryCall& call, const auto& request, auto& reply) {
    const absl::StatusOr<const Model*> model = FindModel(request.name(), request.version());
    if (model.ok()) Describe(**model, reply);
    call.Answer(model.status());
  });
}

}  // namespace

std::unique_ptr<GuardedService> MakeKserveService(Guard& guard) {
  namespace v2 = inference;
  auto service = std::make_unique<GuardedService>(guard, "inference.GRPCInferenceService");
  service->AddUnary<v2::ServerLiveRequest, v2::ServerLiveResponse>(
      "ServerLive", [](UnaryCall& call, const auto& /*request*/, auto& reply) {
        reply.set_live(call.engine().fault().ok());
        call.Answer(absl::OkStatus());
      });
  service->AddUnary<v2::ServerReadyRequest, v2::ServerReadyResponse>(
      "ServerReady", [](UnaryCall& call, const auto& /*request*/, auto& reply) {
        reply.set_ready(call.engine().ready());
        call.Answer(absl::OkStatus());
      });
  service->AddUnary<v2::ServerMetadataRequest, v2::ServerMetadataResponse>(
      "ServerMetadata", [](UnaryCall& call, const auto& /*request*/, auto& reply) {
        reply.set_name("attnd");
        reply.set_version(ATTND_VERSION);
        reply.add_extensions("model_configuration");
        reply.add_extensions("parameters");
        call.Answer(absl::OkStatus());
      });
  service->AddUnary<v2::ModelReadyRequest, v2::ModelReadyResponse>(
      "ModelReady", [](UnaryCall& call, const auto& request, auto& reply) {
        reply.set_ready(call.engine().ready() && FindModel(request.name(), request.version()).ok());
        call.Answer(absl::OkStatus());
      });
  AddDescription<v2::ModelMetadataRequest, v2::ModelMetadataResponse>(*service, "ModelMetadata");
  AddDescription<v2::ModelConfigRequest, v2::ModelConfigResponse>(*service, "ModelConfig");
  service->AddStream("ModelInfer",
                     [](const Arrival& arrival) { return new InferCall(arrival, false); });
  service->AddStream("ModelStreamInfer",
                     [](const Arrival& arrival) { return new InferCall(arrival, true); });
  return service;
}

}  // namespace attnd::rpc
