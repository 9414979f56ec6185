#include "server/ops/attention/options.h"

#include <cmath>
#include <string_view>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"

namespace attnd::ops {
namespace {

absl::Status CheckWindow(std::string_view name, std::optional<int32_t> bound) {
  if (!bound || *bound >= 0) return absl::OkStatus();
  return Invalid(name, " is ", *bound,
                 ", but cannot be negative; for no bound, leave it unset (None in Python)");
}

}  // namespace

absl::Status AttentionOptions::Check(int32_t heads) const {
  ABSL_RETURN_IF_ERROR(CheckScale(scale, "1 / sqrt(head size)"));
  ABSL_RETURN_IF_ERROR(CheckWindow("window_left", window_left));
  ABSL_RETURN_IF_ERROR(CheckWindow("window_right", window_right));
  ABSL_RETURN_IF_ERROR(CheckSwitch("softcap", softcap));
  ABSL_RETURN_IF_ERROR(CheckSwitch("max_bias", max_bias));
  ABSL_RETURN_IF_ERROR(
      CheckPerHead("alibi_slopes", alibi_slopes, "q", heads, /*may_be_off=*/false));
  return CheckPerHead("sinks", sinks, "q", heads, /*may_be_off=*/true);
}

void AttentionOptions::Apply(int32_t index, int32_t key_size, AttentionSequence& sequence) const {
  sequence.q_offset = q_offsets.empty() ? sequence.kv_len - sequence.q_len
                                        : q_offsets[q_offsets.size() == 1 ? 0 : index];
  sequence.window_left = window_left.value_or(kUnbounded);
  sequence.window_right = causal ? 0 : window_right.value_or(kUnbounded);
  sequence.scale = scale.value_or(static_cast<float>(1 / std::sqrt(key_size)));
  sequence.softcap = softcap;
  sequence.max_bias = max_bias;
}

}  // namespace attnd::ops
