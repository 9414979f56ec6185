// The operations, as KServe's models.
#ifndef ATTND_SERVER_RPC_KSERVE_MODELS_H_
#define ATTND_SERVER_RPC_KSERVE_MODELS_H_

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace attnd::rpc {

inline constexpr std::string_view kModelVersion = "1";

struct Model {
  struct Tensor {
    std::string_view name;
    int rank;
  };

  // Its member of v1::Call and v1::Result.
  std::string_view name;
  // Those that a request must have, at the ranks of the default layout.
  std::vector<Tensor> inputs;
  // In the order of the reply's payload.
  std::vector<Tensor> outputs;
};

// A caller's text, short and plain enough for an error.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kMaxBytes = 64;
  return absl::StrCat("\"", absl::CEscape(text.substr(0, kMaxBytes)),
                      text.size() > kMaxBytes ? "...\"" : "\"");
}

inline absl::StatusOr<const Model*> FindModel(std::string_view name, std::string_view version) {
  static const auto* const models = new std::vector<Model>{
      {"attention", {{"q", 3}, {"k", 3}, {"v", 3}}, {{"out", 3}, {"lse", 2}}},
      {"softmax", {{"x", 2}}, {{"out", 2}}},
      {"gated_delta", {{"q", 3}, {"k", 3}, {"v", 3}}, {{"out", 3}, {"state", 4}}}};
  const auto found = std::ranges::find(*models, name, &Model::name);
  if (found == models->end()) {
    return absl::NotFoundError(absl::StrCat("there is no model ", Quoted(name),
                                            "; the models are attention, softmax and gated_delta"));
  }
  if (!version.empty() && version != kModelVersion) {
    return absl::NotFoundError(absl::StrCat(name, " has no version ", Quoted(version),
                                            "; its only one is ", kModelVersion));
  }
  return &*found;
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KSERVE_MODELS_H_
