#ifndef ATTND_TESTS_CONTEXTS_INTERRUPTED_STORE_H_
#define ATTND_TESTS_CONTEXTS_INTERRUPTED_STORE_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "tests/contexts/node.h"

namespace attnd::contexts {

// A folder between whose calls a test does other things, and of which one can fail. For one thread.
class InterruptedStore final : public ObjectStore {
 public:
  explicit InterruptedStore(const Path& folder)
      : store_(OpenFolder(folder, std::make_shared<QuickFiles>())) {}

  absl::Status Put(std::string_view key, Producer from) override {
    return Call([&] { return store_->Put(key, from); });
  }
  absl::Status PutIfAbsent(std::string_view key, Producer from) override {
    return Call([&] { return store_->PutIfAbsent(key, from); });
  }
  absl::Status Delete(std::string_view key) override {
    return Call([&] { return store_->Delete(key); });
  }
  absl::Status Sync(std::string_view folder) override {
    return Call([&] { return store_->Sync(folder); });
  }
  absl::StatusOr<int64_t> Get(std::string_view key, int64_t at, std::span<std::byte> to) override {
    return Call([&] { return store_->Get(key, at, to); });
  }
  absl::StatusOr<std::vector<Object>> List(std::string_view folder) override {
    ABSL_ASSIGN_OR_RETURN(std::vector<Object> objects, Call([&] { return store_->List(folder); }));
    // A folder gives none for two seconds.
    for (Object& object : objects) object.version = ReadFile(Path(Locate(folder)) / object.name);
    return objects;
  }
  std::string Version(std::string_view folder) override { return store_->Version(folder); }
  int64_t Term() const override { return term; }
  absl::StatusOr<int64_t> MarkAll(std::span<const std::string> names) override {
    ABSL_RETURN_IF_ERROR(Call([&] { return store_->MarkAll(names).status(); }));
    return term;
  }
  absl::Status UnmarkAll(std::span<const std::string> names) override {
    return Call([&] { return store_->UnmarkAll(names); });
  }
  absl::StatusOr<std::vector<std::string>> ListMarks() override {
    return Call([&] { return store_->ListMarks(); });
  }
  std::string Locate(std::string_view key) const override { return store_->Locate(key); }

  // The call after so many more gets UNAVAILABLE, or none if that is negative.
  void FailCall(int after, bool takes_effect) {
    fails_after_ = after;
    takes_effect_ = takes_effect;
  }

  std::function<void()> before_each;
  int64_t term = 0;

 private:
  template <typename Work>
  std::invoke_result_t<Work> Call(const Work& work) {
    if (before_each) before_each();
    if (fails_after_-- != 0) return work();
    if (takes_effect_) work().IgnoreError();
    return absl::UnavailableError("as planned");
  }

  std::shared_ptr<ObjectStore> store_;
  int fails_after_ = -1;
  bool takes_effect_ = false;
};

}  // namespace attnd::contexts

#endif  // ATTND_TESTS_CONTEXTS_INTERRUPTED_STORE_H_
