#include "server/contexts/s3/check.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/keys.h"
#include "server/contexts/s3/lease.h"

namespace attnd::contexts::s3 {
namespace {

absl::Status Expect(const absl::Status& status, absl::StatusCode code, std::string_view request) {
  if (status.code() == code) return absl::OkStatus();
  if (absl::IsUnavailable(status)) return status;
  if (status.ok()) return Unsupported(absl::StrCat("allows ", request));
  return absl::FailedPreconditionError(absl::StrCat(status.message(), ", to ", request));
}

absl::Status ExpectOk(const absl::Status& status, std::string_view request) {
  return Expect(status, absl::StatusCode::kOk, request);
}

absl::Status CheckReading(Bucket& bucket, const std::string& key, std::string_view bytes) {
  std::array<std::byte, 1> second{};
  ABSL_RETURN_IF_ERROR(ExpectOk(bucket.Get(key, 1, second).status(), "a ranged GET"));
  if (second[0] != static_cast<std::byte>(bytes[1])) return Unsupported("gives wrong bytes");
  const absl::StatusOr<std::vector<Bucket::Listed>> listed = bucket.List(kRunFolder);
  ABSL_RETURN_IF_ERROR(ExpectOk(listed.status(), "a listing"));
  const auto found =
      std::ranges::find(*listed, key.substr(kRunFolder.size() + 1), &Bucket::Listed::name);
  if (found == listed->end()) return Unsupported("does not list a new object at once");
  return found->age ? absl::OkStatus() : Unsupported("gives no Date or no LastModified");
}

absl::Status CheckUploads(Bucket& bucket, const std::string& key, std::string_view bytes) {
  using enum absl::StatusCode;
  const absl::StatusOr<Upload> upload = bucket.Begin(key);
  ABSL_RETURN_IF_ERROR(ExpectOk(upload.status(), "the start of a multipart upload"));
  const absl::StatusOr<std::string> etag = bucket.PutPart(*upload, 1, bytes);
  absl::Status status = ExpectOk(etag.status(), "the upload of a part");
  if (status.ok()) {
    status = Expect(bucket.Complete(*upload, {&*etag, 1}, IfAbsent()), kAlreadyExists,
                    "a multipart upload with If-None-Match over an object");
  }
  if (absl::IsUnavailable(status)) return status;
  status.Update(ExpectOk(bucket.Abort(*upload), "aborting an upload"));
  ABSL_RETURN_IF_ERROR(status);
  ABSL_RETURN_IF_ERROR(Expect(bucket.Complete(*upload, {&*etag, 1}), kNotFound,
                              "completing an upload that was aborted"));
  return ExpectOk(bucket.ListUploads().status(), "a listing of uploads");
}

}  // namespace

// A request may be sent twice, so none of these has a condition that must hold.
absl::Status CheckBucket(Bucket& bucket) {
  using enum absl::StatusCode;
  ABSL_RETURN_IF_ERROR(ExpectOk(bucket.List(kRunFolder).status(), "a listing"));
  // It is a lease without marks, so it is cleared away if this server dies here.
  const std::string key = NewLeaseKey();
  const std::string bytes = LeaseRecord{.number = 12}.Encode();
  const absl::StatusOr<std::string> etag = bucket.Put(key, bytes);
  if (absl::IsPermissionDenied(etag.status())) return etag.status();
  ABSL_RETURN_IF_ERROR(ExpectOk(etag.status(), "a PUT"));

  absl::Status status = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Expect(bucket.Put(key, bytes, IfAbsent()).status(), kAlreadyExists,
                                "a PUT with If-None-Match over an object"));
    ABSL_RETURN_IF_ERROR(Expect(bucket.Put(key, bytes, IfMatch(Hex(Id{}))).status(), kAlreadyExists,
                                "a PUT with If-Match of another ETag"));
    ABSL_RETURN_IF_ERROR(CheckReading(bucket, key, bytes));
    ABSL_RETURN_IF_ERROR(CheckUploads(bucket, key, bytes));
    return Expect(bucket.Delete(key, IfMatch(Hex(Id{}))), kAlreadyExists,
                  "a DELETE with If-Match of another ETag");
  }();
  if (absl::IsUnavailable(status)) return status;
  status.Update(ExpectOk(bucket.Delete(key), "a DELETE"));
  ABSL_RETURN_IF_ERROR(status);
  return Expect(bucket.Head(key).status(), kNotFound, "a HEAD of a deleted object");
}

}  // namespace attnd::contexts::s3
