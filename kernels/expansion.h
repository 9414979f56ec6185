// One launch that decodes pages of codes into pages of floats, for a kernel that reads only those.
#ifndef ATTND_KERNELS_EXPANSION_H_
#define ATTND_KERNELS_EXPANSION_H_

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "kernels/attention.h"
#include "kernels/store.h"

namespace attnd {

// With q's dtype in place of codes.
inline AttentionShape Expanded(AttentionShape shape) {
  for (DType* dtype : {&shape.format.key_dtype, &shape.format.value_dtype}) {
    if (*dtype == DType::kCodes) *dtype = shape.dtype;
  }
  return shape;
}

struct Expansion {
  struct Page {
    // Its entry in its sequence's table.
    const int32_t* entry;
    // The slots that hold keys.
    KeyRange rows;
  };

  // For one of the pages, one of the heads, and the keys (0) or the values (1).
  ATTND_HOST_DEVICE StoreTile TileOf(int32_t index, int32_t head, int32_t half) const {
    const KvView& source = half == 0 ? from.keys : from.values;
    const KvView& target = half == 0 ? to.keys : to.values;
    const KeyRange rows = pages[index].rows;
    const auto side = [&](const KvView& view, int32_t page) {
      const KeyPlace place = {page, (first_head + head) * kPageTokens + rows.begin};
      const std::byte* first = HeadRows{view.pages, view.head_bytes}.From(place).first;
      return StoreTile::Side{const_cast<std::byte*>(first), 0, view.head_bytes};
    };
    const int32_t page = *pages[index].entry;
    return {side(source, page), side(target, index * page_units),
            rows.size(),        1,
            target.size,        source.dtype,
            target.dtype,       side(source.scales(), page)};
  }

  KvViews from;
  // Page i of these lies `i * page_units` into the pool, and has only the launch's heads.
  KvViews to;
  int32_t page_units = 0;
  const Page* pages = nullptr;
  int32_t page_count = 0;
  int32_t first_head = 0;
  int32_t heads = 0;
  // 1 if values alias keys, or else 2.
  int32_t halves = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_EXPANSION_H_
