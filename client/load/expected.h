#ifndef ATTND_CLIENT_LOAD_EXPECTED_H_
#define ATTND_CLIENT_LOAD_EXPECTED_H_

#include <cstdint>
#include <random>
#include <vector>

#include "attnd/v1/attnd.pb.h"

namespace attnd::load {

struct Verdict {
  // Infinite for a reply of the wrong size or with a NaN.
  double relative_error = 0;
  bool passed = false;
};

// Random rows of the right answer to one request of requests.h, from the float64 reference. They
// are computed here and before the run, so that a check costs the server nothing and the generator
// little, and sees a reply that went wrong anywhere on its way.
class Expected {
 public:
  Expected(const v1::AttentionRequest& request, std::mt19937_64& random);
  Expected(const v1::SoftmaxRequest& request, std::mt19937_64& random);
  Expected(const v1::GatedDeltaRequest& request, std::mt19937_64& random);
  // For a step that is made again and again on a cache that starts as `context`.
  Expected(const v1::AttentionRequest& step, const v1::WriteCacheRequest& context,
           std::mt19937_64& random);

  // `steps` counts the one that `reply` answers.
  template <typename Reply>
  Verdict Check(const Reply& reply, int32_t steps = 0) const {
    return Check(reply.out(), v1::Tensor::default_instance(), steps);
  }
  Verdict Check(const v1::GatedDeltaReply& reply) const {
    return Check(reply.out(), reply.state(), 0);
  }

 private:
  struct Row {
    // In elements.
    int64_t start = 0;
    std::vector<double> values;
    // The value that each step appends, and its weight where the context's is 1.
    std::vector<double> appended;
    double weight = 0;
  };

  struct Rows {
    v1::DType dtype = v1::DTYPE_UNSPECIFIED;
    int64_t bytes = 0;
    std::vector<Row> rows;
  };

  Verdict Check(const v1::Tensor& out, const v1::Tensor& state, int32_t steps) const;
  static Verdict Check(const Rows& rows, const v1::Tensor& tensor, int32_t steps, double tolerance);

  Rows out_;
  Rows state_;
};

}  // namespace attnd::load

#endif  // ATTND_CLIENT_LOAD_EXPECTED_H_
