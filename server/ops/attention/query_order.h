#ifndef ATTND_SERVER_OPS_ATTENTION_QUERY_ORDER_H_
#define ATTND_SERVER_OPS_ATTENTION_QUERY_ORDER_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/shared_keys.h"
#include "server/ops/common/token_tensor.h"

namespace attnd::ops {

// The rows of q and out for a batch's steps on caches. Those that can share pages lie side by side,
// whoever sent them, so that the kernels read those pages once.
class QueryOrder {
 public:
  struct Step {
    int32_t job;
    TokenRange queries;
    // Its SharedPages, or none if it has no group.
    std::span<const int32_t> pages;
    SharingGroup group;
    // Set by Arrange.
    int32_t row = 0;
  };

  // In the order of the jobs.
  void Add(const Step& step) { steps_.push_back(step); }

  void Arrange() {
    for (Step& step : steps_) by_row_.push_back(&step);
    // Otherwise they stay as they came, and a job's rows are one copy.
    if (const size_t common = PagesOfAll(); AnyShareAPage(common)) {
      std::ranges::stable_sort(by_row_, [common](const Step* a, const Step* b) {
        if (a->group != b->group) return a->group < b->group;
        return std::ranges::lexicographical_compare(a->pages.subspan(common),
                                                    b->pages.subspan(common));
      });
    }
    int32_t row = 0;
    for (Step* step : by_row_) {
      step->row = row;
      row += step->queries.count;
    }
  }

  // As they were added.
  std::span<const Step> steps() const { return steps_; }
  std::span<const Step* const> by_row() const { return by_row_; }

 private:
  // How many they all begin with, if they are one group. No order parts them there.
  size_t PagesOfAll() const {
    if (steps_.size() < 2) return 0;
    std::span<const int32_t> common = steps_.front().pages;
    for (const Step& step : steps_) {
      if (step.group != steps_.front().group) return 0;
      common = common.first(CommonPages(common, step.pages));
    }
    return common.size();
  }

  bool AnyShareAPage(size_t index) const {
    if (steps_.size() < 2) return false;
    std::vector<int32_t> pages;
    for (const Step& step : steps_) {
      if (index < step.pages.size()) pages.push_back(step.pages[index]);
    }
    std::ranges::sort(pages);
    return std::ranges::adjacent_find(pages) != pages.end();
  }

  std::vector<Step> steps_;
  std::vector<Step*> by_row_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_QUERY_ORDER_H_
