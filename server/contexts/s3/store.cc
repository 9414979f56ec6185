#include "server/contexts/s3/store.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/contexts/keys.h"
#include "server/contexts/repeat.h"
#include "server/contexts/s3/check.h"
#include "server/contexts/s3/roster.h"
#include "server/contexts/s3/uploader.h"

namespace attnd::contexts::s3 {
namespace {

constexpr int kRenewalsInALease = 6;

// It is the server that is refused, not its caller.
absl::Status OfWriting(const absl::Status& status) {
  return absl::IsPermissionDenied(status) ? absl::FailedPreconditionError(status.message())
                                          : status;
}

// A refusal says nothing about the object, and ends when an operator has mended its cause.
template <typename T>
absl::StatusOr<T> OfReading(absl::StatusOr<T> result) {
  if (result.ok() || absl::IsNotFound(result.status())) return result;
  return absl::UnavailableError(result.status().message());
}

class BucketStore final : public ObjectStore {
 public:
  BucketStore(const Settings& settings, std::unique_ptr<Client> client, const Timing& timing)
      : url_(absl::StrCat(kScheme, settings.bucket, "/", settings.prefix)),
        lifetime_(timing.lease),
        bucket_(std::move(client), settings.prefix),
        uploader_(bucket_, lease_, timing.timeout) {}

  ~BucketStore() override {
    renewing_ = {};
    aborting_ = {};
    // Else the others would keep its marks for as long as the lease lasts.
    if (lease_.End()) roster_.ListMarks(absl::InfiniteDuration()).IgnoreError();
  }

  // Nothing is written before this has passed once.
  absl::Status Check() {
    if (is_checked_) return absl::OkStatus();
    const std::scoped_lock lock(checking_);
    if (!is_checked_) {
      ABSL_RETURN_IF_ERROR(CheckBucket(bucket_));
    }
    is_checked_ = true;
    return absl::OkStatus();
  }

  void StartRenewing() {
    const absl::Duration period = lifetime_ / kRenewalsInALease;
    renewing_ = Repeat("renewing this server's lease", [this] { return Renew(); }, period, period);
    const auto abort = [this] { return is_checked_ ? uploader_.AbortStale() : absl::OkStatus(); };
    aborting_ = Repeat("aborting unfinished uploads", abort, lifetime_, lifetime_);
  }

  absl::Status Put(std::string_view key, Producer producer) override {
    return Writing([&] { return uploader_.Put(key, producer, {}); });
  }

  absl::Status PutIfAbsent(std::string_view key, Producer producer) override {
    return Writing([&] { return uploader_.Put(key, producer, IfAbsent()); });
  }

  absl::Status Delete(std::string_view key) override {
    return Writing([&]() -> absl::Status {
      if (key.starts_with(kBlobFolder)) return bucket_.Delete(key);
      ABSL_RETURN_IF_ERROR(uploader_.Settle());
      // S3 does not say whether there was one. And with the condition, an attempt that arrives late
      // cannot delete a later object of that name.
      ABSL_ASSIGN_OR_RETURN(const Bucket::Version version, bucket_.Head(key));
      const absl::Status deleted = bucket_.Delete(key, IfMatch(version.etag));
      return absl::IsAlreadyExists(deleted) ? absl::OkStatus() : deleted;
    });
  }

  absl::Status Sync(std::string_view /*folder*/) override { return absl::OkStatus(); }

  absl::StatusOr<int64_t> Get(std::string_view key, int64_t offset,
                              std::span<std::byte> to) override {
    return OfReading(bucket_.Get(key, offset, to));
  }

  absl::StatusOr<std::vector<Object>> List(std::string_view folder) override {
    ABSL_ASSIGN_OR_RETURN(std::vector<Bucket::Listed> listed, OfReading(bucket_.List(folder)));
    std::vector<Object> objects;
    objects.reserve(listed.size());
    for (Bucket::Listed& each : listed) {
      objects.push_back({std::move(each.name), std::move(each.etag)});
    }
    return objects;
  }

  std::string Version(std::string_view /*folder*/) override { return ""; }

  absl::StatusOr<int64_t> MarkAll(std::span<const std::string> names) override {
    ABSL_RETURN_IF_ERROR(OfWriting(Check()));
    const absl::StatusOr<int64_t> term = lease_.Write(names);
    return term.ok() ? term : OfWriting(term.status());
  }

  absl::Status UnmarkAll(std::span<const std::string> names) override {
    return lease_.HasAny(names) ? OfWriting(lease_.Write({}, names).status()) : absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> ListMarks() override {
    if (const absl::Status settled = uploader_.Settle(); !settled.ok()) {
      return absl::UnavailableError(settled.message());
    }
    // After the store itself was away, every lease is old. The others get time to renew theirs.
    return OfReading(roster_.ListMarks(
        renewals_ >= kRenewalsInALease / 2 ? lifetime_ : absl::InfiniteDuration()));
  }

  int64_t Term() const override { return lease_.term(); }
  bool IsRemote() const override { return true; }
  absl::Duration SweepPeriod() const override { return lifetime_ / 5; }
  const RequestCounts* request_counts() const override { return &bucket_.counts(); }
  std::string Locate(std::string_view key) const override { return absl::StrCat(url_, key); }

 private:
  absl::Status Writing(absl::FunctionRef<absl::Status()> write) {
    ABSL_RETURN_IF_ERROR(OfWriting(Check()));
    return OfWriting(write());
  }

  absl::Status Renew() {
    absl::Status renewed = Writing([&] { return lease_.Write().status(); });
    renewals_ = renewed.ok() ? renewals_ + 1 : 0;
    return renewed;
  }

  const std::string url_;
  const absl::Duration lifetime_;
  Bucket bucket_;
  Lease lease_{bucket_};
  Roster roster_{bucket_};
  Uploader uploader_;

  std::mutex checking_;
  std::atomic<bool> is_checked_ = false;
  // In a row.
  std::atomic<int64_t> renewals_ = 0;
  std::jthread renewing_;
  std::jthread aborting_;
};

std::string VariableOf(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

absl::StatusOr<std::shared_ptr<ObjectStore>> OpenBucket(std::string_view url,
                                                        const Timing& timing) {
  // A store's clock shows whole seconds.
  if (timing.lease < absl::Seconds(2)) return Invalid("--s3-lease-seconds must be at least 2");
  ABSL_ASSIGN_OR_RETURN(const Settings settings, ReadSettings(url, VariableOf));
  ABSL_ASSIGN_OR_RETURN(auto client, Client::Create(settings, timing.timeout));
  auto store = std::make_shared<BucketStore>(settings, std::move(client), timing);
  absl::Status checked = store->Check();
  if (absl::IsUnavailable(checked)) {
    ABSL_LOG(WARNING) << checked.message() << "; calls on contexts fail until it answers";
  } else if (absl::IsPermissionDenied(checked)) {
    ABSL_LOG(WARNING) << checked.message() << " to a PUT; contexts can be opened, but not saved";
  } else if (!checked.ok()) {
    return checked;
  }
  ABSL_LOG(INFO) << "saved contexts lie in " << store->Locate("") << " at "
                 << settings.endpoint.authority;
  store->StartRenewing();
  return store;
}

}  // namespace attnd::contexts::s3
