// HTTP, TLS and signatures, by the AWS Common Runtime. Its chain of credentials is left out, as it
// may call an instance's metadata service unasked. The C++ SDK's S3 client would add libcurl, ICU
// and Kerberos to the image, about 45 MB.
#ifndef ATTND_SERVER_CONTEXTS_S3_HTTP_H_
#define ATTND_SERVER_CONTEXTS_S3_HTTP_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/s3/settings.h"

struct aws_http_connection_manager;

namespace attnd::contexts::s3 {

using Fields = std::vector<std::pair<std::string_view, std::string>>;

// As a query or a form: a=1&b=2.
std::string EncodeFields(const Fields& fields);

struct HttpRequest {
  std::string_view method;
  // After the endpoint's own.
  std::string path;
  Fields query;
  Fields headers;
  std::span<const std::byte> body;
  // If this is not empty, a successful reply's body goes here, as far as it fits.
  std::span<std::byte> into;
};

struct HttpReply {
  int status = 0;
  // By their names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;
  // Of the body, wherever it went.
  int64_t bytes = 0;
  // Only a refusal may be.
  bool is_cut_short = false;
};

// Signs a request for S3.
struct Signer {
  Credentials credentials;
  std::string_view region;
};

// Connections to one endpoint, and to no other: it follows no redirect. Thread-safe.
class HttpClient {
 public:
  // An exchange fails once it has stood still for about `patience`. Nothing is sent yet.
  static absl::StatusOr<std::unique_ptr<HttpClient>> Create(const Endpoint& endpoint,
                                                            const std::string& ca_bundle,
                                                            absl::Duration patience);
  explicit HttpClient(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}
  ~HttpClient();

  // One attempt. Without a reply, FAILED_PRECONDITION if the peer's certificate is refused, and
  // otherwise UNAVAILABLE.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request, const Signer* signer = nullptr);

 private:
  struct Events;

  const Endpoint endpoint_;
  aws_http_connection_manager* manager_ = nullptr;
  std::shared_ptr<Events> events_;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_HTTP_H_
