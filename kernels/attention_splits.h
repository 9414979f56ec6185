// Chooses where keys are split, so that a request with few queries can fill a device.
#ifndef ATTND_KERNELS_ATTENTION_SPLITS_H_
#define ATTND_KERNELS_ATTENTION_SPLITS_H_

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/attention_kernel.h"
#include "kernels/problem.h"

namespace attnd {

double CountUnsplitTiles(const AttentionShape& shape, const AttentionExtent& extent,
                         TileShape tile);

// For a request that runs alone, with the splits that it gets. The kernel fits_splits.
double PredictSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                      const AttentionExtent& extent);

// For the sequences of one request.
class Splitter {
 public:
  Splitter(const AttentionShape& shape, const AttentionTraits& traits,
           const AttentionExtent& extent);

  // Splits a sequence, or marks it as not split.
  void Split(AttentionSequence& sequence) const;

 private:
  // 0 if none is split.
  int32_t length_ = 0;
  int32_t max_queries_ = INT32_MAX;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_SPLITS_H_
