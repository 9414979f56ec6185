#ifndef ATTND_TESTS_SUPPORT_ORACLE_H_
#define ATTND_TESTS_SUPPORT_ORACLE_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/attention.h"
#include "tests/support/requests.h"

namespace attnd::testing {

// What a valid request asks for, in float64. It reads the request as attention.proto describes it
// and shares no decoding or packing with the server, so that it cannot share a mistake in them.
class Oracle {
 public:
  // `request` must outlive the oracle.
  explicit Oracle(const Request& request);
  Oracle(const Oracle&) = delete;
  Oracle& operator=(const Oracle&) = delete;

  // Computes one head of one row of q, as Axes counts rows, and returns its lse. Thread-safe.
  double Attend(int64_t row, int32_t head, std::span<double> out) const;

 private:
  void AddSequences(const Request& request);
  void AddMasks(const Request& request);

  std::string q_;
  std::string k_;
  std::string v_;
  std::string mask_data_;
  AttentionBatch batch_;
  std::vector<AttentionSequence> sequences_;
  // For each row of q; -1 for padding.
  std::vector<int32_t> sequence_of_row_;
};

// The elements of each tensor of the reply, found in the same way.
std::vector<double> ExpectedOut(const v1::SoftmaxRequest& request);

struct GatedDeltaResult {
  std::vector<int64_t> out_shape;
  std::vector<double> out;
  std::vector<int64_t> state_shape;
  std::vector<double> state;
};

GatedDeltaResult ExpectedResult(const v1::GatedDeltaRequest& request);

}  // namespace attnd::testing

#endif  // ATTND_TESTS_SUPPORT_ORACLE_H_
