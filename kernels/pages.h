// How cached keys and values lie in a device's pool, and where a kernel finds any sequence's.
#ifndef ATTND_KERNELS_PAGES_H_
#define ATTND_KERNELS_PAGES_H_

#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/host_device.h"

namespace attnd {

// Pages start on multiples of this many bytes and are named by that multiple, so that 32 bits reach
// 512 GiB and one pool holds pages of any size.
inline constexpr int64_t kPoolUnit = 256;
inline constexpr int64_t kMaxPoolBytes = kPoolUnit * INT32_MAX;

// A page is K as [heads, kPageTokens, key pitch], and then V likewise. So what one block of threads
// reads of it is contiguous.
struct PageLayout {
  int32_t heads = 0;
  // Of one head of one token.
  int32_t key_bytes = 0;
  int32_t value_bytes = 0;

  ATTND_HOST_DEVICE static PageLayout Of(const AttentionShape& shape) {
    const int32_t element_bytes = BitsPerElement(shape.dtype) / 8;
    return {shape.kv_heads, shape.key_pitch() * element_bytes, shape.value_pitch() * element_bytes};
  }

  // Each is a multiple of kPoolUnit.
  ATTND_HOST_DEVICE int64_t KeyStart(int64_t head) const { return head * kPageTokens * key_bytes; }
  ATTND_HOST_DEVICE int64_t ValueStart(int64_t head) const {
    return KeyStart(heads) + head * kPageTokens * value_bytes;
  }
  ATTND_HOST_DEVICE int64_t bytes() const { return ValueStart(heads); }
};

// Where a key lies in any head: so many rows into a page, or into a sequence that has none.
struct KeyPlace {
  int32_t page;
  int32_t row;

  // `key` lies in a page that the sequence has, if it has pages.
  ATTND_HOST_DEVICE static KeyPlace Of(const AttentionSequence& sequence, int32_t key) {
    if (sequence.pages == nullptr) return {0, key};
    return {sequence.PageOf(key), key & (kPageTokens - 1)};
  }
};

// One head of consecutive keys or values, as far as the next multiple of kPageTokens.
struct HeadRows {
  const std::byte* first;
  int32_t stride;

  // If these are a HeadOrigin.
  ATTND_HOST_DEVICE HeadRows From(KeyPlace place) const {
    return {first + place.page * kPoolUnit + int64_t{place.row} * stride, stride};
  }
};

enum class KeyOrValue : bool { kKey, kValue };

// From key 0, or for a sequence with pages, from the first slot of a page at the start of the pool.
ATTND_HOST_DEVICE inline HeadRows HeadOrigin(KeyOrValue which, const AttentionBatch& batch,
                                             const AttentionSequence& sequence, int32_t kv_head) {
  const PageLayout layout = PageLayout::Of(batch.shape);
  const bool keys = which == KeyOrValue::kKey;
  const int32_t bytes = keys ? layout.key_bytes : layout.value_bytes;
  if (sequence.pages == nullptr) {
    const int64_t head = int64_t{sequence.kv_row} * layout.heads + kv_head;
    return {static_cast<const std::byte*>(keys ? batch.k : batch.v) + head * bytes,
            layout.heads * bytes};
  }
  return {batch.pool + (keys ? layout.KeyStart(kv_head) : layout.ValueStart(kv_head)), bytes};
}

ATTND_HOST_DEVICE inline HeadRows RowsOf(KeyOrValue which, const AttentionBatch& batch,
                                         const AttentionSequence& sequence, int32_t kv_head,
                                         int32_t key) {
  return HeadOrigin(which, batch, sequence, kv_head).From(KeyPlace::Of(sequence, key));
}

}  // namespace attnd

#endif  // ATTND_KERNELS_PAGES_H_
