// Where saved contexts lie. It asks only what both a folder and a bucket can give.
#ifndef ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_
#define ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace attnd::contexts {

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

  // An object appears whole or not at all, after a power cut too.
  virtual absl::Status Put(std::string_view key, Producer producer) = 0;
  // Of several that race, one wins and the others get ALREADY_EXISTS.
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
  virtual absl::Status Mark(std::string_view name) = 0;
  virtual absl::Status Unmark(std::string_view name) = 0;
  // Those of all servers. It also clears away the marks and unfinished puts of any that are gone.
  virtual absl::StatusOr<std::vector<std::string>> ListMarks() = 0;

  // Where an operator finds that object.
  virtual std::string Locate(std::string_view key) const = 0;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_OBJECT_STORE_H_
