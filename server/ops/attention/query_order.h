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
    if (AnySharePages()) {
      std::ranges::stable_sort(by_row_, [](const Step* a, const Step* b) {
        if (a->group != b->group) return a->group < b->group;
        return std::ranges::lexicographical_compare(a->pages, b->pages);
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
  bool AnySharePages() const {
    if (steps_.size() < 2) return false;
    std::vector<int32_t> first_pages;
    for (const Step& step : steps_) {
      if (!step.pages.empty()) first_pages.push_back(step.pages.front());
    }
    std::ranges::sort(first_pages);
    return std::ranges::adjacent_find(first_pages) != first_pages.end();
  }

  std::vector<Step> steps_;
  std::vector<Step*> by_row_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_ATTENTION_QUERY_ORDER_H_
