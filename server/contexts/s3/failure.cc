#include "server/contexts/s3/failure.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/s3/xml.h"

namespace attnd::contexts::s3 {
namespace {

std::string ErrorCodeOf(std::string_view body) {
  constexpr size_t kMaxCodeBytes = 40;
  const std::optional<Xml> root = Xml::Parse(body, {"Error"});
  if (!root) return "";
  const std::string& code = (root->name == "Error" ? *root : (*root)["Error"])["Code"].text;
  return code.size() <= kMaxCodeBytes && std::ranges::all_of(code, absl::ascii_isalnum) ? code : "";
}

absl::StatusCode KindOf(int status, std::string_view code, bool has_body) {
  using enum absl::StatusCode;
  const auto is_any = [&](std::initializer_list<std::string_view> codes) {
    return std::ranges::count(codes, code) > 0;
  };
  if (is_any({"NoSuchKey", "NoSuchUpload"}) || (status == 404 && !has_body)) return kNotFound;
  if (is_any({"ExpiredToken", "TokenRefreshRequired"})) return kUnauthenticated;
  if (is_any({"RequestTimeout", "IncompleteBody", "XAmzContentSHA256Mismatch", "BadDigest",
              "Throttling", "IDPCommunicationError"})) {
    return kUnavailable;
  }
  if (status == 507 || code == "QuotaExceeded") return kResourceExhausted;
  if (status == 412) return kAlreadyExists;
  if (status == 416) return kOutOfRange;
  if (status == 409) return kAborted;
  if (status == 401 || status == 403) return kPermissionDenied;
  if (status == 408 || status == 429 || (status >= 500 && status != 501)) return kUnavailable;
  return kFailedPrecondition;
}

}  // namespace

absl::Status FailureOf(const HttpReply& reply) {
  if (reply.status / 100 == 2) return absl::OkStatus();
  const std::string code = ErrorCodeOf(reply.body);
  const bool is_elsewhere = reply.status / 100 == 3 || code == "AuthorizationHeaderMalformed";
  // Without its code, a 404 could be for the bucket and not for the object.
  return {reply.is_cut_short && code.empty() ? absl::StatusCode::kUnavailable
                                             : KindOf(reply.status, code, !reply.body.empty()),
          absl::StrCat("answered ", reply.status, code.empty() ? "" : " ", code,
                       is_elsewhere ? "; is AWS_REGION the bucket's?" : "")};
}

}  // namespace attnd::contexts::s3
