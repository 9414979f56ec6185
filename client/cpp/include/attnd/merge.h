#ifndef ATTND_MERGE_H_
#define ATTND_MERGE_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/attention.pb.h"

namespace attnd {

// The out and lse of attention over the union of disjoint sets of keys, from those of the same
// queries over each set. Give sinks to one part only. A row whose lse is -inf or +inf is empty,
// whatever its out holds. One that is empty in every part has out 0 and lse -inf. Runs in this
// process.
absl::StatusOr<v1::AttentionReply> Merge(absl::Span<const v1::AttentionReply> parts);

}  // namespace attnd

#endif  // ATTND_MERGE_H_
