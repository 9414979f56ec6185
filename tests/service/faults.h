#ifndef ATTND_TESTS_SERVICE_FAULTS_H_
#define ATTND_TESTS_SERVICE_FAULTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/test_server.h"

namespace attnd::testing {

template <typename AnyRequest>
struct Fault {
  const char* name;
  void (*spoil)(AnyRequest&);
  // What the message must hold.
  std::vector<std::string> words;
};

inline void Reshape(v1::Tensor* tensor, const std::vector<int64_t>& shape) {
  Assign(tensor->mutable_shape(), shape);
}

inline void Resize(v1::Tensor* tensor, size_t bytes) { tensor->set_data(std::string(bytes, '\0')); }

inline v1::Tensor Half(Shape shape) { return NormalTensor(v1::DTYPE_FLOAT16, shape, 1); }

// No spoiled request reaches the device, and `good` still works afterwards.
template <typename AnyRequest>
void ExpectEachRefused(const AnyRequest& good, const std::vector<Fault<AnyRequest>>& faults) {
  FakeServer server;
  for (const Fault<AnyRequest>& fault : faults) {
    AnyRequest request = good;
    fault.spoil(request);
    EXPECT_TRUE(IsInvalid(server.Call(request), fault.words)) << fault.name;
  }
  EXPECT_EQ(server.device().uploads(), 0);
  EXPECT_TRUE(MatchesReference(good, server.Call(good)));
  EXPECT_TRUE(server.WaitUntilIdle());
}

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SERVICE_FAULTS_H_
