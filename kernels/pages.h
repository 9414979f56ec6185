// The format in which keys and values are stored, how they lie in a device's pool, and the view of
// them that kernels read.
#ifndef ATTND_KERNELS_PAGES_H_
#define ATTND_KERNELS_PAGES_H_

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace attnd {

// Pages start on multiples of this many bytes and are named by that multiple, so that 32 bits reach
// 512 GiB and one pool holds pages of any size.
inline constexpr int64_t kPoolUnit = 256;
inline constexpr int64_t kMaxPoolBytes = kPoolUnit * INT32_MAX;
inline constexpr int32_t kPageTokens = 64;
inline constexpr int32_t kNoPage = -1;

// Chosen apart from q's dtype.
struct KvFormat {
  DType key_dtype = DType::kFloat32;
  DType value_dtype = key_dtype;
  // A value is the first elements of its key, in the same dtype, and takes no memory.
  bool values_alias_keys = false;

  bool operator==(const KvFormat&) const = default;
};

// The keys, or the values, of a launch. Each sequence has its own in `rows` or in pages.
struct KvView {
  // [rows, heads, head_bytes]
  const std::byte* rows = nullptr;
  // [heads, kPageTokens, head_bytes], in the page that would start the pool.
  const std::byte* pages = nullptr;
  int32_t heads = 0;
  int32_t head_bytes = 0;
  // The elements that count, from the start of each head.
  int32_t size = 0;
  DType dtype = DType::kFloat32;
};

struct KvViews {
  KvView keys;
  KvView values;
};

// A page is K as [heads, kPageTokens, key pitch], and then V likewise. So what one block of threads
// reads of it is contiguous, and starts on a multiple of kPoolUnit.
struct PageLayout {
  KvFormat format;
  int32_t heads = 0;
  int32_t key_size = 0;
  int32_t value_size = 0;

  // Of one head of one token.
  int32_t key_bytes() const { return HeadBytes(format.key_dtype, key_size); }
  int32_t value_bytes() const {
    return format.values_alias_keys ? 0 : HeadBytes(format.value_dtype, value_size);
  }
  int32_t token_bytes() const { return key_bytes() + value_bytes(); }
  int64_t bytes() const { return int64_t{heads} * kPageTokens * token_bytes(); }

  // Any of the three may be null.
  KvViews Views(const void* k, const void* v, const std::byte* pool) const {
    const auto* rows = static_cast<const std::byte*>(k);
    const KvView keys = {rows, pool, heads, key_bytes(), key_size, format.key_dtype};
    const KvView aliases = {rows, pool, heads, key_bytes(), value_size, format.key_dtype};
    if (format.values_alias_keys) return {keys, aliases};
    if (pool != nullptr) pool += int64_t{heads} * kPageTokens * key_bytes();
    rows = static_cast<const std::byte*>(v);
    return {keys, {rows, pool, heads, value_bytes(), value_size, format.value_dtype}};
  }
};

// Where a key lies in any head: so many rows into a page, or into a sequence that has none.
struct KeyPlace {
  int32_t page;
  int32_t row;
};

// One head of consecutive keys or values, as far as the next multiple of kPageTokens.
struct HeadRows {
  const std::byte* first;
  int32_t stride;

  // If these are a sequence's HeadOrigin.
  ATTND_HOST_DEVICE HeadRows From(KeyPlace place) const {
    return {first + place.page * kPoolUnit + int64_t{place.row} * stride, stride};
  }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_PAGES_H_
