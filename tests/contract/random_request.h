#ifndef ATTND_TESTS_CONTRACT_RANDOM_REQUEST_H_
#define ATTND_TESTS_CONTRACT_RANDOM_REQUEST_H_

#include <cstdint>
#include <string>

#include "tests/support/requests.h"

namespace attnd::testing {

// A valid request with a random shape and mix of options, of at most `work` multiply-adds.
Request RandomRequest(v1::DType dtype, double work, uint32_t seed);

// The same with the dtype, heads and head sizes of `like`, so that the two can share a batch.
Request RandomRequestLike(const RequestSpec& like, double work, uint32_t seed);

// All of a request but its tensors' elements, on one line.
std::string Describe(Request request);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CONTRACT_RANDOM_REQUEST_H_
