// Plans attention over pages of codes for a kernel that reads only floats.
//
// The keys that some query sees are decoded into pages in the workspace. To bound that, the work
// goes in rounds, each over some key/value heads of some sequences. No result depends on the
// rounds.
#ifndef ATTND_KERNELS_EXPANDER_H_
#define ATTND_KERNELS_EXPANDER_H_

#include <cstdint>
#include <vector>

#include "kernels/attention_kernel.h"
#include "kernels/expansion.h"
#include "kernels/planner.h"

namespace attnd {

class Expander {
 public:
  Expander(const AttentionBatch& coded, const AttentionTraits& traits, Planning planning);

  // Those with which to split a request, so that each of its rounds fills the device.
  AttentionTraits TraitsFor(const AttentionExtent& extent) const;

  // Each sequence in turn, before it is planned. It loses the keys before its queries' windows.
  void Add(AttentionSequence& sequence);

  // In place of planner.Finish. `batch` has the Expanded shape.
  absl::StatusOr<KernelPlan> Finish(TilePlanner<AttentionSequence, AttentionTile> planner,
                                    const Kernels& owner, const AttentionKernel& kernel,
                                    const AttentionBatch& batch) &&;

 private:
  struct Rounds;

  // Of one head of one page, decoded.
  int64_t head_bytes() const { return int64_t{kPageTokens} * layout_.token_bytes(); }

  KvViews coded_;
  PageLayout layout_;
  AttentionTraits traits_;
  bool full_;
  int64_t page_count_ = 0;
  int64_t max_pages_ = 0;
  // Only for a full plan: all pages, and where each sequence's start among them, and then their
  // end.
  std::vector<Expansion::Page> pages_;
  std::vector<int32_t> starts_ = {0};
};

}  // namespace attnd

#endif  // ATTND_KERNELS_EXPANDER_H_
