// Attention's options, from the request's fields to the kernels'. attention.proto defines each.
#ifndef ATTND_SERVER_OPS_ATTENTION_OPTIONS_H_
#define ATTND_SERVER_OPS_ATTENTION_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "kernels/attention.h"
#include "server/ops/common/token_tensor.h"

namespace attnd::ops {

struct AttentionOptions {
  Layout layout = Layout::kPacked;
  std::vector<int32_t> q_lens;
  std::vector<int32_t> kv_lens;
  bool causal = false;
  std::vector<int32_t> q_offsets;
  std::optional<int32_t> window_left;
  std::optional<int32_t> window_right;
  std::optional<float> scale;
  float softcap = 0;
  std::vector<float> alibi_slopes;
  float max_bias = 0;
  std::vector<float> sinks;
  bool return_lse = false;
  bool verify = false;
  std::optional<int32_t> value_size;

  // From an AttentionRequest. A template, so that only server/rpc needs protobuf.
  static AttentionOptions Of(const auto& request, Layout layout) {
    const auto list = [](const auto& field) { return std::vector(field.begin(), field.end()); };
    const auto maybe = [](bool set, auto value) {
      return set ? std::optional(value) : std::nullopt;
    };
    return {.layout = layout,
            .q_lens = list(request.q_lens()),
            .kv_lens = list(request.kv_lens()),
            .causal = request.causal(),
            .q_offsets = list(request.q_offsets()),
            .window_left = maybe(request.has_window_left(), request.window_left()),
            .window_right = maybe(request.has_window_right(), request.window_right()),
            .scale = maybe(request.has_scale(), request.scale()),
            .softcap = request.softcap(),
            .alibi_slopes = list(request.alibi_slopes()),
            .max_bias = request.max_bias(),
            .sinks = list(request.sinks()),
            .return_lse = request.return_lse(),
            .verify = request.verify(),
            .value_size = maybe(request.has_value_size(), request.value_size())};
  }

  // All but the lengths and offsets, for a q with so many heads.
  absl::Status Check(int32_t heads) const;
  // Sets those of sequence `index`, which has its lengths. Lists stay with the caller.
  void Apply(int32_t index, int32_t key_size, AttentionSequence& sequence) const;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_OPTIONS_H_
