#ifndef ATTND_CLIENT_LOAD_PRESETS_H_
#define ATTND_CLIENT_LOAD_PRESETS_H_

#include <array>
#include <string_view>

namespace attnd::load {

// A workload with a name: the "requests" of a workload file.
struct Preset {
  std::string_view name;
  std::string_view requests;
};

inline constexpr auto kPresets = std::to_array<Preset>({
    {"small", R"({"length": 16, "heads": 12, "head_size": 64, "causal": true})"},
    {"encoder", R"({"length": 128, "heads": 12, "head_size": 64, "causal": true})"},
    {"prefill",
     R"({"length": 2048, "heads": 32, "kv_heads": 8, "head_size": 128, "causal": true})"},
    {"ragged", R"({"sequences": 8, "lengths": {"min": 8, "median": 96, "max": 512},
                   "heads": 12, "head_size": 64, "mask": "random"})"},
    {"decode",
     R"({"operation": "decode", "length": 4096, "heads": 32, "kv_heads": 8, "head_size": 128})"},
    {"chat", R"({"operation": "chat", "length": 4096, "prompt_length": 2048, "fill": 1.25,
                 "heads": 32, "kv_heads": 8, "head_size": 128})"},
    {"softmax",
     R"({"operation": "softmax", "heads": 12, "rows": 128, "length": 128, "mask": "keys"})"},
    {"gated-delta",
     R"({"operation": "gated_delta", "length": 256, "heads": 32, "kv_heads": 16,
         "head_size": 128})"},
    {"mix", R"({"preset": "small", "weight": 40}, {"preset": "encoder", "weight": 15},
               {"preset": "prefill", "weight": 1}, {"preset": "ragged", "weight": 4},
               {"preset": "decode", "weight": 30}, {"preset": "softmax", "weight": 8},
               {"preset": "gated-delta", "weight": 2})"},
});

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_PRESETS_H_
