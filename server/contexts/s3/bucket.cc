#include "server/contexts/s3/bucket.h"

#include <algorithm>
#include <iterator>
#include <optional>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "server/contexts/parallel.h"
#include "server/contexts/s3/xml.h"
#include "server/contexts/small_objects.h"

namespace attnd::contexts::s3 {
namespace {

// A connection to S3 carries less than 100 MB/s, and a request waits some tens of milliseconds for
// its first byte. At this size the two take about as long.
constexpr size_t kRangeBytes = 4 << 20;
constexpr size_t kRangesAtOnce = 8;
// A page has up to 1,000, so this leaves room for what has been added since.
constexpr size_t kNamesInARange = 900;

// Some stores leave the quotes out in some places.
std::string Unquoted(std::string_view etag) { return absl::StrReplaceAll(etag, {{"\"", ""}}); }

absl::StatusOr<std::string> EtagOf(HttpReply& reply) {
  std::string etag = Unquoted(reply.headers["etag"]);
  if (etag.empty()) return Unsupported("gives no ETag");
  return etag;
}

absl::StatusOr<Xml> RootOf(const HttpReply& reply, std::string_view name,
                           std::initializer_list<std::string_view> parents = {}) {
  std::optional<Xml> root = Xml::Parse(reply.body, parents);
  if (!root || root->name != name) return Unsupported(absl::StrCat("gives no ", name));
  return *std::move(root);
}

absl::Status UnlessMissing(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

Condition IfAbsent() { return {{"If-None-Match", "*"}}; }
Condition IfMatch(std::string_view etag) { return {{"If-Match", absl::StrCat("\"", etag, "\"")}}; }

absl::Status Unsupported(std::string_view what) {
  return absl::FailedPreconditionError(
      absl::StrCat("the server's --data bucket lacks what attnd needs of S3: it ", what));
}

std::string Bucket::PathOf(std::string_view key) const { return absl::StrCat("/", prefix_, key); }

absl::StatusOr<Bucket::Version> Bucket::Head(std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(HttpReply reply, client_->Send({"HEAD", PathOf(key)}));
  Version version;
  if (!absl::SimpleAtoi(reply.headers["content-length"], &version.size)) {
    return Unsupported("gives no size");
  }
  ABSL_ASSIGN_OR_RETURN(version.etag, EtagOf(reply));
  return version;
}

absl::StatusOr<Bucket::Contents> Bucket::Read(std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(HttpReply reply, client_->Send({"GET", PathOf(key)}));
  ABSL_ASSIGN_OR_RETURN(std::string etag, EtagOf(reply));
  return Contents{std::move(reply.body), std::move(etag)};
}

absl::StatusOr<Bucket::Version> Bucket::GetRange(std::string_view key, int64_t offset,
                                                 std::span<std::byte> to) {
  const int64_t end = offset + std::ssize(to);
  absl::StatusOr<HttpReply> reply =
      client_->Send({.method = "GET",
                     .path = PathOf(key),
                     .headers = {{"Range", absl::StrCat("bytes=", offset, "-", end - 1)}},
                     .into = to});
  if (absl::IsOutOfRange(reply.status())) {
    ABSL_ASSIGN_OR_RETURN(Version version, Head(key));
    // It was replaced between the two requests. Without an ETag, Get tries again.
    if (version.size > offset) version.etag.clear();
    return version;
  }
  ABSL_RETURN_IF_ERROR(reply.status());
  Version version = {.size = reply->bytes};
  ABSL_ASSIGN_OR_RETURN(version.etag, EtagOf(*reply));
  // A store may answer a range that covers all of an object as if none had been asked for.
  if (reply->status == 200 && (offset == 0 || version.size == 0) && version.size <= end) {
    return version;
  }
  std::string_view range = reply->headers["content-range"];
  if (!absl::ConsumePrefix(&range,
                           absl::StrCat("bytes ", offset, "-", offset + reply->bytes - 1, "/")) ||
      !absl::SimpleAtoi(range, &version.size) ||
      offset + reply->bytes != std::min(end, version.size)) {
    return Unsupported("does not give the range that is asked for");
  }
  return version;
}

absl::StatusOr<int64_t> Bucket::Get(std::string_view key, int64_t offset, std::span<std::byte> to) {
  if (to.empty()) {
    ABSL_ASSIGN_OR_RETURN(const Version version, Head(key));
    return version.size;
  }
  std::vector<Version> versions((to.size() + kRangeBytes - 1) / kRangeBytes);
  const auto get = [&](size_t i) -> absl::Status {
    const size_t start = i * kRangeBytes;
    ABSL_ASSIGN_OR_RETURN(versions[i],
                          GetRange(key, offset + static_cast<int64_t>(start),
                                   to.subspan(start, std::min(kRangeBytes, to.size() - start))));
    return absl::OkStatus();
  };
  for (int attempt = 0; attempt < 4; ++attempt) {
    ABSL_RETURN_IF_ERROR(InParallel(versions.size(), kRangesAtOnce, get));
    const std::string& etag = versions.front().etag;
    if (!etag.empty() &&
        std::ranges::count(versions, etag, &Version::etag) == std::ssize(versions)) {
      return versions.front().size;
    }
  }
  return absl::UnavailableError("it is being replaced faster than it can be read");
}

absl::StatusOr<std::string> Bucket::Put(std::string_view key, std::string_view bytes,
                                        Condition condition) {
  ABSL_ASSIGN_OR_RETURN(
      HttpReply reply,
      client_->Send({"PUT", PathOf(key), {}, std::move(condition), BytesOf(bytes)}));
  return EtagOf(reply);
}

absl::Status Bucket::Delete(std::string_view key, Condition condition) {
  return UnlessMissing(client_->Send({"DELETE", PathOf(key), {}, std::move(condition)}).status());
}

absl::Status Bucket::ListRange(std::string_view folder, std::string_view after,
                               std::string_view last, std::vector<Listed>& listed) {
  const std::string prefix = absl::StrCat(prefix_, folder, "/");
  Fields query = {{"list-type", "2"}, {"prefix", prefix}};
  if (!after.empty()) query.emplace_back("start-after", absl::StrCat(prefix, after));
  while (true) {
    ABSL_ASSIGN_OR_RETURN(HttpReply reply, client_->Send({"GET", "", query}));
    ABSL_ASSIGN_OR_RETURN(const Xml page, RootOf(reply, "ListBucketResult", {"Contents"}));
    absl::Time now;
    const bool has_date =
        absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", reply.headers["date"], &now, nullptr);
    for (const Xml& entry : page.children) {
      std::string_view name = entry["Key"].text;
      if (entry.name != "Contents" || !absl::ConsumePrefix(&name, prefix)) continue;
      if (!last.empty() && name > last) return absl::OkStatus();
      absl::Time written;
      const bool has_age =
          has_date &&
          absl::ParseTime(absl::RFC3339_full, entry["LastModified"].text, &written, nullptr);
      listed.push_back({std::string(name), Unquoted(entry["ETag"].text),
                        has_age ? std::optional(now - written) : std::nullopt});
    }
    if (page["IsTruncated"].text == "false") return absl::OkStatus();
    const std::string& token = page["NextContinuationToken"].text;
    if (token.empty() || token == query.back().second)
      return Unsupported("does not finish a listing");
    query.resize(2);
    query.emplace_back("continuation-token", token);
  }
}

// Each page names the next, so only an earlier listing tells how to ask for all at once.
absl::StatusOr<std::vector<Bucket::Listed>> Bucket::List(std::string_view folder) {
  constexpr size_t kPagesAtOnce = 16;
  std::unique_lock lock(mutex_);
  std::vector<std::string>& remembered = page_ends_[std::string(folder)];
  std::vector<std::string> ends = remembered;
  lock.unlock();
  ends.emplace_back();
  std::vector<std::vector<Listed>> ranges(ends.size());
  ABSL_RETURN_IF_ERROR(InParallel(ends.size(), kPagesAtOnce, [&](size_t i) {
    return ListRange(folder, i == 0 ? "" : ends[i - 1], ends[i], ranges[i]);
  }));
  std::vector<Listed> listed;
  for (std::vector<Listed>& range : ranges) std::ranges::move(range, std::back_inserter(listed));
  // Else a range may have ended early, and a sweep would delete what the rest name.
  if (!std::ranges::is_sorted(listed, {}, &Listed::name))
    return Unsupported("does not list in order");
  lock.lock();
  remembered.clear();
  for (size_t i = kNamesInARange; i < listed.size(); i += kNamesInARange) {
    remembered.push_back(listed[i - 1].name);
  }
  return listed;
}

absl::StatusOr<Upload> Bucket::Begin(std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(const HttpReply reply,
                        client_->Send({"POST", PathOf(key), {{"uploads", ""}}}));
  ABSL_ASSIGN_OR_RETURN(const Xml root, RootOf(reply, "InitiateMultipartUploadResult"));
  if (root["UploadId"].text.empty()) return Unsupported("gives no UploadId");
  return Upload{std::string(key), root["UploadId"].text};
}

absl::StatusOr<std::string> Bucket::PutPart(const Upload& upload, size_t number,
                                            std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(
      HttpReply reply,
      client_->Send({.method = "PUT",
                     .path = PathOf(upload.key),
                     .query = {{"partNumber", absl::StrCat(number)}, {"uploadId", upload.id}},
                     .body = BytesOf(bytes)}));
  return EtagOf(reply);
}

absl::Status Bucket::Complete(const Upload& upload, std::span<const std::string> etags,
                              Condition condition) {
  std::string body = R"(<CompleteMultipartUpload xmlns="http://s3.amazonaws.com/doc/2006-03-01/">)";
  for (size_t i = 0; i < etags.size(); ++i) {
    absl::StrAppend(&body, "<Part><PartNumber>", i + 1, "</PartNumber><ETag>\"", etags[i],
                    "\"</ETag></Part>");
  }
  body += "</CompleteMultipartUpload>";
  ABSL_ASSIGN_OR_RETURN(const HttpReply reply, client_->Send({"POST",
                                                              PathOf(upload.key),
                                                              {{"uploadId", upload.id}},
                                                              std::move(condition),
                                                              BytesOf(body)}));
  return RootOf(reply, "CompleteMultipartUploadResult").status();
}

absl::Status Bucket::Abort(const Upload& upload) {
  return UnlessMissing(
      client_->Send({"DELETE", PathOf(upload.key), {{"uploadId", upload.id}}}).status());
}

absl::StatusOr<std::vector<Upload>> Bucket::ListUploads() {
  ABSL_ASSIGN_OR_RETURN(const HttpReply reply,
                        client_->Send({"GET", "", {{"prefix", prefix_}, {"uploads", ""}}}));
  ABSL_ASSIGN_OR_RETURN(const Xml page, RootOf(reply, "ListMultipartUploadsResult", {"Upload"}));
  std::vector<Upload> uploads;
  for (const Xml& entry : page.children) {
    std::string_view key = entry["Key"].text;
    if (entry.name != "Upload" || !absl::ConsumePrefix(&key, prefix_)) continue;
    uploads.push_back({std::string(key), entry["UploadId"].text});
  }
  return uploads;
}

}  // namespace attnd::contexts::s3
