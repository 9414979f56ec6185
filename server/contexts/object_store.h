// Where saved contexts lie. It asks only what both a folder and a bucket can give.
#ifndef ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_
#define ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace attnd::contexts {

// While a live server shows this mark, no hold is let go, not even one of a server that is gone.
inline constexpr std::string_view kSweepMark = "sweep";

// Of attempts to reach a remote store.
struct RequestCounts {
  std::atomic<int64_t> answered = 0;
  // With no reply, or refused.
  std::atomic<int64_t> failed = 0;
};

// Keys are FOLDER/NAME. Several servers may use one store, and each sees another's change as soon
// as that has returned. Calls block. Thread-safe.
//
// NOT_FOUND is for a missing object, RESOURCE_EXHAUSTED for a full store, FAILED_PRECONDITION for
// one that cannot be written, and UNAVAILABLE for what may pass.
class ObjectStore {
 public:
  // Gives an object's next piece, which is valid until the next call, and at the end an empty one.
  using Producer = absl::FunctionRef<absl::StatusOr<std::span<const std::byte>>()>;

  struct Object {
    std::string name;
    // Differs whenever the contents do. Empty if that cannot be promised yet.
    std::string version;
  };

  virtual ~ObjectStore() = default;

  // An object appears whole or not at all, after a power cut too. A manifest can appear only in the
  // Term in which its producer was first called. After an error it may have appeared, or do so
  // until ListMarks next succeeds.
  virtual absl::Status Put(std::string_view key, Producer producer) = 0;
  // Of several that race with different bytes, one wins and the others get ALREADY_EXISTS.
  virtual absl::Status PutIfAbsent(std::string_view key, Producer producer) = 0;
  virtual absl::Status Delete(std::string_view key) = 0;
  // The puts and deletes in `folder` so far, whoever made them, then survive a power cut.
  virtual absl::Status Sync(std::string_view folder) = 0;

  // Fills `to` as far as the object reaches, from one version of it. Returns the object's size.
  virtual absl::StatusOr<int64_t> Get(std::string_view key, int64_t offset,
                                      std::span<std::byte> to) = 0;
  // Has every object that was there, unchanged, throughout the call.
  virtual absl::StatusOr<std::vector<Object>> List(std::string_view folder) = 0;
  // Like an object's version, for a whole folder. It spares a listing where that is cheaper.
  virtual std::string Version(std::string_view folder) = 0;

  // A mark is a name that this server shows to all, until it takes it back or is gone. It needs no
  // space, so a full store can still be read and swept.
  // This returns the Term in which they were shown.
  virtual absl::StatusOr<int64_t> MarkAll(std::span<const std::string> names) = 0;
  virtual absl::Status UnmarkAll(std::span<const std::string> names) = 0;
  absl::Status Mark(std::string_view name) { return MarkAll({{std::string(name)}}).status(); }
  absl::Status Unmark(std::string_view name) { return UnmarkAll({{std::string(name)}}); }
  // Those of all servers. It also clears away the marks and unfinished puts of any that are gone.
  virtual absl::StatusOr<std::vector<std::string>> ListMarks() = 0;
  // Grows when this server learns that the others took it for dead, which any change to its marks
  // can reveal. It then shows them again, but they protected nothing in between.
  virtual int64_t Term() const { return 0; }

  // Whether each call is a request over a network, which takes time and may cost money.
  virtual bool IsRemote() const { return false; }
  // Null unless it is.
  virtual const RequestCounts* request_counts() const { return nullptr; }
  // How often to look for what other servers leave behind when they die.
  virtual absl::Duration SweepPeriod() const { return absl::Minutes(1); }
  // Where an operator finds that object.
  virtual std::string Locate(std::string_view key) const = 0;
};

// For work that had to be done within one Term.
inline absl::Status LostTerm() {
  return absl::UnavailableError(
      "this server was out of touch with --data for so long that the others took it for gone");
}

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_
