#include "client/load/prompts.h"

#include <random>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/load/requests.h"

namespace attnd::load {

Prompts::~Prompts() {
  for (const Prompt& prompt : prompts_) {
    const absl::Status status = client_.DeleteContext(prompt.name, options_);
    if (!status.ok() && !absl::IsNotFound(status)) break;
  }
}

absl::Status Prompts::Save(const Kind& kind, Noise& noise) {
  // Not from the seed, so that runs at the same time leave each other's contexts alone.
  const std::string run = absl::StrCat("attnd-load/", absl::Hex(std::random_device()()));
  Kind shape = kind;
  shape.set_length(kind.prompt_length());
  for (int32_t i = 0; i < kind.prompts(); ++i) {
    Prompt& prompt = prompts_.emplace_back();
    prompt.name = absl::StrCat(run, "/", i);
    prompt.contents = DrawContext(shape, noise);
    prompt.query.set_model(run);
    for (int32_t token = 0; token < kind.prompt_length(); ++token) prompt.query.add_tokens(i);

    v1::SaveContextRequest request;
    request.set_name(prompt.name);
    request.set_model(run);
    *request.mutable_tokens() = prompt.query.tokens();
    ABSL_ASSIGN_OR_RETURN(Cache cache, client_.OpenCache({}, options_));
    ABSL_RETURN_IF_ERROR(cache.Append(0, prompt.contents, options_));
    ABSL_RETURN_IF_ERROR(cache.Save(request, options_).status());
  }
  return absl::OkStatus();
}

}  // namespace attnd::load
