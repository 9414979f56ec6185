#ifndef ATTND_SERVER_STORE_PAGE_FORMAT_H_
#define ATTND_SERVER_STORE_PAGE_FORMAT_H_

#include <cstdint>
#include <string>
#include <variant>

#include "absl/strings/str_cat.h"
#include "kernels/pages.h"

namespace attnd::store {

// kPageTokens keys and values.
struct KeyFormat {
  // In which callers send and get them.
  DType dtype = DType::kFloat32;
  int32_t heads = 1;
  int32_t key_size = 1;
  int32_t value_size = 1;
  // Each value is the first elements of its key, and so is coded if that is.
  bool latent = false;
  bool coded_keys = false;
  bool coded_values = false;

  bool operator==(const KeyFormat&) const = default;
  PageLayout layout() const {
    const auto stored = [&](bool coded) { return coded ? DType::kCodes : dtype; };
    return {{stored(coded_keys), stored(coded_values), latent}, heads, key_size, value_size};
  }
  int64_t bytes() const { return layout().bytes(); }
};

// A whole recurrent state, in float32.
struct StateFormat {
  int32_t heads = 1;
  int32_t key_size = 1;
  int32_t value_size = 1;

  bool operator==(const StateFormat&) const = default;
  int64_t bytes() const {
    return ByteCount(DType::kFloat32, int64_t{heads} * key_size * value_size);
  }
};

using PageFormat = std::variant<KeyFormat, StateFormat>;

inline int64_t BytesOf(const PageFormat& format) {
  return std::visit([](const auto& of) { return of.bytes(); }, format);
}

// Such as "float16 keys and values with 8 heads of sizes 128 and 128".
inline std::string Describe(const PageFormat& format) {
  const auto* keys = std::get_if<KeyFormat>(&format);
  const auto sizes = [](const auto& of) {
    return absl::StrCat(" with ", of.heads, " heads of sizes ", of.key_size, " and ",
                        of.value_size);
  };
  if (keys == nullptr) return "a gated delta state" + std::visit(sizes, format);
  return absl::StrCat(DTypeName(keys->dtype), keys->latent ? " latent" : "", " keys and values",
                      sizes(*keys));
}

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGE_FORMAT_H_
