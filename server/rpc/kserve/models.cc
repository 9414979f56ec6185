#include "server/rpc/kserve/models.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace attnd::rpc {
namespace {

constexpr std::string_view kPlatform = "attnd";
constexpr int64_t kAnySize = -1;

const std::vector<Model>& Models() {
  static const auto* const models = new std::vector<Model>{
      {"attention", {{"q", 3}, {"k", 3}, {"v", 3}}, {{"out", 3}, {"lse", 2}}},
      {"softmax", {{"x", 2}}, {{"out", 2}}},
      {"gated_delta", {{"q", 3}, {"k", 3}, {"v", 3}}, {{"out", 3}, {"state", 4}}}};
  return *models;
}

}  // namespace

absl::StatusOr<const Model*> FindModel(std::string_view name, std::string_view version) {
  const auto found = std::ranges::find(Models(), name, &Model::name);
  if (found == Models().end()) {
    return absl::NotFoundError(absl::StrCat("there is no model ", Quoted(name),
                                            "; the models are attention, softmax and gated_delta"));
  }
  if (!version.empty() && version != kModelVersion) {
    return absl::NotFoundError(absl::StrCat(name, " has no version ", Quoted(version),
                                            "; its only one is ", kModelVersion));
  }
  return &*found;
}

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

std::string Quoted(std::string_view text) {
  constexpr size_t kMaxBytes = 64;
  return absl::StrCat("\"", absl::CEscape(text.substr(0, kMaxBytes)),
                      text.size() > kMaxBytes ? "...\"" : "\"");
}

}  // namespace attnd::rpc
