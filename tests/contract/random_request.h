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

// Any rank, axis and mix of options, with at most so many elements.
v1::SoftmaxRequest RandomSoftmax(v1::DType dtype, int64_t elements, uint32_t seed);

// Any grouping of heads and mix of options, with lengths mostly at the edges of 64-token chunks. It
// updates about `work` elements of state at most.
v1::GatedDeltaRequest RandomGatedDelta(v1::DType dtype, double work, uint32_t seed);

// The same with the shape and lengths of `like`.
v1::GatedDeltaRequest RandomGatedDeltaLike(const GatedDeltaSpec& like, uint32_t seed);

// All of a request but its tensors' elements, on one line.
std::string Describe(const google::protobuf::Message& request);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CONTRACT_RANDOM_REQUEST_H_
