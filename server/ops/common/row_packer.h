#ifndef ATTND_SERVER_OPS_COMMON_ROW_PACKER_H_
#define ATTND_SERVER_OPS_COMMON_ROW_PACKER_H_

#include <cstdint>
#include <type_traits>

#include "kernels/problem.h"
#include "server/engine/plan_builder.h"
#include "server/ops/common/token_tensor.h"

namespace attnd::ops {

// Lays rows of the jobs' tensors end to end, as one input or output of a kernel. Nothing else may
// be placed until Finish.
template <typename View>
class RowPacker {
 public:
  RowPacker(engine::PlanBuilder& builder, const TokenTensor& like)
      : builder_(&builder),
        view_{builder.Align(kDeviceAlignment), 0, like.heads, like.size, like.dtype} {}

  // Returns the row at which the job's first will lie.
  int64_t BeginJob(int32_t job, const TokenTensor& tensor) {
    Flush();
    job_ = job;
    tensor_ = &tensor;
    return view_.rows;
  }

  // Rows that are adjacent in the payload are joined here, which is quicker than as strided copies.
  void Add(const TokenRange& range) {
    const int64_t gap = (range.batch - run_.batch) * tensor_->tokens + range.first - run_.first;
    if (gap == run_.count && tensor_->layout != Layout::kBhld && gap + range.count <= INT32_MAX) {
      run_.count += range.count;
    } else {
      Flush();
      run_ = range;
    }
  }

  View Finish() && {
    Flush();
    return view_;
  }

 private:
  void Flush() {
    if (run_.count > 0) {
      const auto copy = std::is_same_v<View, InputView> ? &engine::PlanBuilder::Upload
                                                        : &engine::PlanBuilder::Download;
      (builder_->*copy)(tensor_->Rows(run_, job_, tensor_->device_pitch()));
      view_.rows += run_.count;
    }
    run_ = {};
  }

  engine::PlanBuilder* builder_;
  View view_;
  int32_t job_ = 0;
  const TokenTensor* tensor_ = nullptr;
  TokenRange run_;
};

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_COMMON_ROW_PACKER_H_
