// Which replica to open a context on: the one that last saved it, or last had to load it. These are
// hints, so a failure to read or write one is no error.
#ifndef ATTND_SERVER_CONTEXTS_HOLDERS_H_
#define ATTND_SERVER_CONTEXTS_HOLDERS_H_

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "server/contexts/catalog.h"
#include "server/contexts/small_objects.h"

namespace attnd::contexts {

class Holders {
 public:
  // A server with no advertised `address` is no replica, and takes no part.
  Holders(ObjectStore& store, std::string address) : store_(&store), address_(std::move(address)) {}

  bool takes_part() const { return !address_.empty(); }

  // Empty if it is unknown, or this server.
  std::string OtherHolderOf(const Key& context) const {
    const auto holder = GetSmall(*store_, context.In(kHolderFolder)).value_or(std::nullopt);
    // It goes in a reply's string, which must be UTF-8 even if the object is damaged.
    return holder && *holder != address_ && std::ranges::all_of(*holder, absl::ascii_isgraph)
               ? *holder
               : "";
  }

  void BecomeHolderOf(const Key& context) const {
    if (!takes_part()) return;
    store_->Put(context.In(kHolderFolder), Pieces({BytesOf(address_)})).IgnoreError();
  }

  // Those of contexts that are gone.
  absl::Status DeleteStale(Catalog& catalog) const {
    ABSL_ASSIGN_OR_RETURN(const auto objects, store_->List(kHolderFolder));
    for (const ObjectStore::Object& object : objects) {
      const std::optional<Key> key = Key::Parse(object.name);
      if (!key || catalog.Of(key->owner).Has(key->id)) continue;
      ABSL_RETURN_IF_ERROR(DeleteIfThere(*store_, key->In(kHolderFolder)));
    }
    return absl::OkStatus();
  }

 private:
  ObjectStore* store_;
  const std::string address_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_HOLDERS_H_
