#include "server/rpc/open_store.h"

#include "absl/strings/match.h"
#include "server/base/errors.h"
#include "server/contexts/folder.h"
#include "server/contexts/s3/settings.h"

namespace attnd {
namespace {

using contexts::ObjectStore;

class NoStore final : public ObjectStore {
 public:
  absl::Status Put(std::string_view, Producer) override { return Refusal(); }
  absl::Status PutIfAbsent(std::string_view, Producer) override { return Refusal(); }
  absl::Status Delete(std::string_view) override { return absl::NotFoundError(""); }
  absl::Status Sync(std::string_view) override { return Refusal(); }
  absl::StatusOr<int64_t> Get(std::string_view, int64_t, std::span<std::byte>) override {
    return absl::NotFoundError("");
  }
  absl::StatusOr<std::vector<Object>> List(std::string_view) override {
    return std::vector<Object>();
  }
  std::string Version(std::string_view) override { return "empty"; }
  absl::StatusOr<int64_t> MarkAll(std::span<const std::string>) override { return Refusal(); }
  absl::Status UnmarkAll(std::span<const std::string>) override { return Refusal(); }
  absl::StatusOr<std::vector<std::string>> ListMarks() override {
    return std::vector<std::string>();
  }
  std::string Locate(std::string_view key) const override { return std::string(key); }

 private:
  static absl::Status Refusal() {
    return absl::FailedPreconditionError(
        "this server has nowhere to save contexts; start it with --data s3://BUCKET/PREFIX, or "
        "--data FOLDER, which in a container should be a volume");
  }
};

}  // namespace

absl::StatusOr<std::shared_ptr<ObjectStore>> OpenStore(const std::string& data,
                                                       const contexts::s3::Timing& timing) {
  if (data == "none") return std::make_shared<NoStore>();
  if (data.starts_with(contexts::s3::kScheme)) return contexts::s3::OpenBucket(data, timing);
  // It is not quoted, since a URL may hold a password.
  if (data.empty() || absl::StrContains(data, "://")) {
    return Invalid("--data must be a folder, s3://BUCKET/PREFIX or none");
  }
  return contexts::OpenFolder(data);
}

}  // namespace attnd
