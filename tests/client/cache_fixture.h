#ifndef ATTND_TESTS_CLIENT_CACHE_FIXTURE_H_
#define ATTND_TESTS_CLIENT_CACHE_FIXTURE_H_

#include <future>
#include <utility>

#include "tests/support/host_layer.h"
#include "tests/support/test_server.h"

namespace attnd::testing {

inline Pending Send(Cache& cache, const Request& step, const CallOptions& options = {}) {
  std::promise<Answer> promise;
  Pending pending{.answer = promise.get_future()};
  pending.handle = cache.AttentionAsync(
      0, step,
      [promise = std::move(promise)](Answer answer) mutable {
        promise.set_value(std::move(answer));
      },
      options);
  return pending;
}

// Blocking and asynchronous calls have streams of different kinds, so these tests run on each.
class CacheFixture : public ::testing::TestWithParam<bool> {
 protected:
  static Answer Attend(Cache& cache, const Request& step, const CallOptions& options = {}) {
    return GetParam() ? Send(cache, step, options).answer.get() : cache.Attention(0, step, options);
  }

  // Appends the step to `host`, and checks its answer against that.
  ::testing::AssertionResult Follows(const Request& step, const Answer& answer) {
    host.Append(step);
    return MatchesReference(OneShot(step, {&host}), answer);
  }
  ::testing::AssertionResult StepIsRight(Cache& cache, const Request& step) {
    return Follows(step, Attend(cache, step));
  }

  HostLayer host;
};

#define ATTND_INSTANTIATE_BLOCKING_AND_ASYNC(Suite)                    \
  INSTANTIATE_TEST_SUITE_P(Blocking, Suite, ::testing::Values(false)); \
  INSTANTIATE_TEST_SUITE_P(Async, Suite, ::testing::Values(true))

}  // namespace attnd::testing

#endif  // ATTND_TESTS_CLIENT_CACHE_FIXTURE_H_
