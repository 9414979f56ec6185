// The retry protocol of cache.proto: changes are numbered, and the last one can be asked for again.
#ifndef ATTND_SERVER_STORE_RETRIES_H_
#define ATTND_SERVER_STORE_RETRIES_H_

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/base/side_effect.h"
#include "server/store/digest.h"
#include "server/store/host_budget.h"

namespace attnd::store {

// What is needed to recognise and answer a repeat. All the caches of one call share it.
struct Change {
  Digest header{};
  // That of a large payload may come after the change is made.
  std::shared_future<Digest> payload;
  std::vector<PayloadPart> inputs;
  std::vector<PayloadPart> outputs;
  // Unset if it was too large to keep.
  std::optional<Outcome> reply;
  HostBudget::Lease lease;

  // Only a repeat needs the digest, so a long hash is left as a task for which nothing waits.
  SideEffect::Task HashPayload(const absl::Cord& bytes);
  absl::Status CheckSamePayload(const absl::Cord& bytes) const;
};

// Where one cache stands. Not thread-safe.
class ChangeLog {
 public:
  uint64_t number() const { return number_; }
  // Null before the first.
  const std::shared_ptr<const Change>& last() const { return last_; }
  // Whether a change is under way.
  bool busy() const { return busy_; }

  // The change that `number` asks for again, or null if it asks for a new one. An error calls the
  // cache caches[index].
  absl::StatusOr<std::shared_ptr<const Change>> FindRepeated(uint64_t number, const Digest& header,
                                                             int64_t index) const;
  void Begin() { busy_ = true; }
  // `made` is null if the change failed.
  void End(uint64_t number, std::shared_ptr<const Change> made);

 private:
  uint64_t number_ = 0;
  std::shared_ptr<const Change> last_;
  bool busy_ = false;
};

absl::Status RefuseChange(uint64_t number, int64_t index, std::string_view why);

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_RETRIES_H_
