// The format in which keys and values are stored, how they lie in a device's pool, and the view of
// them that kernels read.
#ifndef ATTND_KERNELS_PAGES_H_
#define ATTND_KERNELS_PAGES_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/coding.h"
#include "kernels/dtype.h"

namespace attnd {

// Pages start on multiples of this many bytes and are named by that multiple, so that 32 bits reach
// 512 GiB and one pool holds pages of any size.
inline constexpr int64_t kPoolUnit = 256;
inline constexpr int64_t kMaxPoolBytes = kPoolUnit * INT32_MAX;
inline constexpr int32_t kPageTokens = 64;
inline constexpr int32_t kNoPage = -1;

// Chosen apart from q's dtype. Only pages can hold DType::kCodes.
struct KvFormat {
  DType key_dtype = DType::kFloat32;
  DType value_dtype = key_dtype;
  // A value is the first elements of its key, in the same dtype, and takes no memory.
  bool values_alias_keys = false;

  bool operator==(const KvFormat&) const = default;
  bool has_codes() const { return key_dtype == DType::kCodes || value_dtype == DType::kCodes; }
};

// The keys, or the values, of a launch. Each sequence has its own in `rows` or in pages.
struct KvView {
  // [rows, heads, head_bytes]
  const std::byte* rows = nullptr;
  // [heads, kPageTokens, head_bytes], in the page that would start the pool.
  const std::byte* pages = nullptr;
  int32_t heads = 0;
  int32_t head_bytes = 0;
  // The elements that count, from the start of each head. Of codes, all that were rotated with
  // them.
  int32_t size = 0;
  DType dtype = DType::kFloat32;

  ATTND_HOST_DEVICE bool coded() const { return dtype == DType::kCodes; }
  // The scales of codes, as float32 heads of a view of their own.
  ATTND_HOST_DEVICE KvView scales() const {
    return {.pages = pages + int64_t{heads} * kPageTokens * head_bytes,
            .heads = heads,
            .head_bytes = ScaleBytes(dtype, head_bytes),
            .size = CodeGroups(size)};
  }
};

struct KvViews {
  KvView keys;
  KvView values;
};

// A page is K as [heads, kPageTokens, key pitch], its scales likewise if it is coded, and then V in
// the same way. So what one block of threads reads of each is contiguous, and starts on a multiple
// of kPoolUnit.
struct PageLayout {
  KvFormat format;
  int32_t heads = 0;
  int32_t key_size = 0;
  int32_t value_size = 0;

  // Of one head of one token, in each of those four planes.
  std::array<int32_t, 4> planes() const {
    const int32_t values = format.values_alias_keys ? 0 : value_size;
    return {HeadBytes(format.key_dtype, key_size), ScaleBytes(format.key_dtype, key_size),
            HeadBytes(format.value_dtype, values), ScaleBytes(format.value_dtype, values)};
  }
  int32_t key_bytes() const { return planes()[0] + planes()[1]; }
  int32_t value_bytes() const { return planes()[2] + planes()[3]; }
  int32_t token_bytes() const { return key_bytes() + value_bytes(); }
  int64_t bytes() const { return int64_t{heads} * kPageTokens * token_bytes(); }

  // Any of the three may be null.
  KvViews Views(const void* k, const void* v, const std::byte* pool) const {
    const auto view = [&](const void* rows, DType dtype, int32_t stored, int32_t size) {
      const int32_t bytes = HeadBytes(dtype, stored);
      if (dtype == DType::kCodes) size = std::min(RoundUp(size, kCodeGroup), bytes);
      return KvView{static_cast<const std::byte*>(rows), pool, heads, bytes, size, dtype};
    };
    const KvView keys = view(k, format.key_dtype, key_size, key_size);
    if (format.values_alias_keys) return {keys, view(k, format.key_dtype, key_size, value_size)};
    if (pool != nullptr) pool += int64_t{heads} * kPageTokens * key_bytes();
    return {keys, view(v, format.value_dtype, value_size, value_size)};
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
