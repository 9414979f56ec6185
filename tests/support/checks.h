// Assertions on replies. A failure prints one line, never a tensor.
#ifndef ATTND_TESTS_SUPPORT_CHECKS_H_
#define ATTND_TESTS_SUPPORT_CHECKS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "tests/support/requests.h"

namespace attnd::testing {

using Answer = absl::StatusOr<v1::AttentionReply>;
using SoftmaxAnswer = absl::StatusOr<v1::SoftmaxReply>;
using GatedDeltaAnswer = absl::StatusOr<v1::GatedDeltaReply>;

// The relative error that attnd promises to stay under on unit-normal inputs.
double Tolerance(v1::DType dtype);

// The answer has the right dtypes and shapes, and keeps the accuracy promise. So that one bad row
// cannot hide among many, each element and each lse must be close too, and rows that see no key
// must be exactly 0. Looks at every `step`th head of the output.
::testing::AssertionResult MatchesReference(const Request& request, const Answer& answer,
                                            int64_t step = 1);

// The same for the other operations. Whatever is 0 in the reference must be exactly 0.
::testing::AssertionResult MatchesReference(const v1::SoftmaxRequest& request,
                                            const SoftmaxAnswer& answer);
::testing::AssertionResult MatchesReference(const v1::GatedDeltaRequest& request,
                                            const GatedDeltaAnswer& answer);

// A gated delta result keeps its promise, for inputs of `dtype`, of closeness to `expected`.
::testing::AssertionResult IsCloseTo(const char* name, const v1::Tensor& result,
                                     const std::vector<double>& expected, v1::DType dtype);

// Both succeeded, with the same bytes in every tensor.
::testing::AssertionResult SameBits(const Answer& a, const Answer& b);
::testing::AssertionResult SameBits(const SoftmaxAnswer& a, const SoftmaxAnswer& b);
::testing::AssertionResult SameBits(const GatedDeltaAnswer& a, const GatedDeltaAnswer& b);

// `status` has this code, and its message has each of these words.
::testing::AssertionResult FailsWith(const absl::Status& status, absl::StatusCode code,
                                     const std::vector<std::string>& words = {});

inline ::testing::AssertionResult IsInvalid(const absl::Status& status,
                                            const std::vector<std::string>& words) {
  return FailsWith(status, absl::StatusCode::kInvalidArgument, words);
}

template <typename Reply>
::testing::AssertionResult IsInvalid(const absl::StatusOr<Reply>& answer,
                                     const std::vector<std::string>& words) {
  return IsInvalid(answer.status(), words);
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_CHECKS_H_
