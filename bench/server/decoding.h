// What the benchmarks of decode steps share.
#ifndef ATTND_BENCH_SERVER_DECODING_H_
#define ATTND_BENCH_SERVER_DECODING_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "attnd/client.h"
#include "client/load/requests.h"

namespace attnd {

// Each piece starts elsewhere in the noise. No two pages are alike, so `verify` sees a wrong one.
inline absl::Status Fill(Cache& cache, int32_t tokens, load::Kind kind, load::Noise& noise) {
  constexpr int32_t kPiece = 2048;
  for (int32_t first = 0; first < tokens; first += kPiece) {
    kind.set_length(std::min(kPiece, tokens - first));
    ABSL_RETURN_IF_ERROR(cache.Append(0, load::DrawContext(kind, noise)));
  }
  return absl::OkStatus();
}

inline absl::Status Verify(Cache& cache, v1::AttentionRequest step) {
  step.set_verify(true);
  ABSL_ASSIGN_OR_RETURN(const v1::AttentionReply reply, cache.Attention(0, std::move(step)));
  const v1::Verification& report = reply.verification();
  absl::PrintF("verify: relative error %.2g, %s %.2g, over %d of %d rows; kernel %s\n",
               report.relative_error(), report.passed() ? "under" : "NOT UNDER", report.tolerance(),
               report.rows_checked(), report.rows_total(), reply.stats().kernel());
  return report.passed() ? absl::OkStatus() : absl::InternalError("the step's result is wrong");
}

}  // namespace attnd

#endif  // ATTND_BENCH_SERVER_DECODING_H_
