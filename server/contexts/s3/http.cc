#include "server/contexts/s3/http.h"

#include <aws/auth/credentials.h>
#include <aws/auth/signable.h>
#include <aws/auth/signing.h>
#include <aws/auth/signing_result.h>
#include <aws/common/uri.h>
#include <aws/http/connection.h>
#include <aws/http/connection_manager.h>
#include <aws/http/request_response.h>
#include <aws/io/channel.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/event_loop.h>
#include <aws/io/socket.h>
#include <aws/io/stream.h>
#include <aws/io/tls_channel_handler.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "server/base/errors.h"

namespace attnd::contexts::s3 {
namespace {

constexpr size_t kMaxBodyBytes = 64 << 20;
constexpr uint64_t kMinBytesPerSecond = 16 << 10;

template <typename T, auto kRelease>
using Owned = std::unique_ptr<T, decltype([](T* owned) { kRelease(owned); })>;

aws_byte_cursor CursorOf(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

std::string_view TextOf(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

// The runtime's threads start at the first use, and last as long as the process.
aws_client_bootstrap* Bootstrap() {
  static aws_client_bootstrap* const bootstrap = [] {
    aws_allocator* allocator = aws_default_allocator();
    aws_auth_library_init(allocator);
    // The default makes a system call and a turn of the event loop for every 16 KiB.
    g_aws_channel_max_fragment_size = 256 << 10;
    const aws_event_loop_group_options loop_options = {
        .loop_count =
            static_cast<uint16_t>(std::clamp(std::thread::hardware_concurrency(), 1U, 8U))};
    aws_event_loop_group* loops = aws_event_loop_group_new(allocator, &loop_options);
    ABSL_CHECK(loops != nullptr);
    const aws_host_resolver_default_options resolving = {.max_entries = 8, .el_group = loops};
    const aws_client_bootstrap_options options = {
        .event_loop_group = loops,
        .host_resolver = aws_host_resolver_new_default(allocator, &resolving)};
    return aws_client_bootstrap_new(allocator, &options);
  }();
  return bootstrap;
}

absl::Status NoReply(int error) {
  return absl::UnavailableError(absl::StrCat("did not answer (", aws_error_str(error), ")"));
}

absl::Status InitTls(const std::string& host, const std::string& ca_bundle,
                     aws_tls_connection_options& connection) {
  aws_tls_ctx_options options;
  aws_tls_ctx_options_init_default_client(&options, aws_default_allocator());
  const absl::Cleanup cleaning = [&] { aws_tls_ctx_options_clean_up(&options); };
  const bool is_read =
      ca_bundle.empty() || aws_tls_ctx_options_override_default_trust_store_from_path(
                               &options, nullptr, ca_bundle.c_str()) == 0;
  const Owned<aws_tls_ctx, aws_tls_ctx_release> context(
      is_read ? aws_tls_client_ctx_new(aws_default_allocator(), &options) : nullptr);
  if (context == nullptr) {
    return Invalid("cannot read the certificates in ",
                   ca_bundle.empty() ? "the system's store, for which AWS_CA_BUNDLE can stand"
                                     : "AWS_CA_BUNDLE",
                   ": ", aws_error_str(aws_last_error()));
  }
  aws_tls_connection_options_init_from_ctx(&connection, context.get());
  const aws_byte_cursor name = CursorOf(host);
  aws_tls_connection_options_set_server_name(&connection, aws_default_allocator(), &name);
  return absl::OkStatus();
}

// The body is signed too, so the store refuses one that was changed on its way.
void Sign(aws_http_message* message, std::span<const std::byte> body, const Signer& signer) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(body.data()), body.size(), digest.data());
  const std::string hash =
      absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
  const Credentials& keys = signer.credentials;
  const Owned<aws_credentials, aws_credentials_release> credentials(
      aws_credentials_new(aws_default_allocator(), CursorOf(keys.key_id), CursorOf(keys.secret),
                          CursorOf(keys.session_token), UINT64_MAX));
  aws_signing_config_aws config = {.config_type = AWS_SIGNING_CONFIG_AWS,
                                   .algorithm = AWS_SIGNING_ALGORITHM_V4,
                                   .signature_type = AWS_ST_HTTP_REQUEST_HEADERS,
                                   .region = CursorOf(signer.region),
                                   .service = CursorOf("s3"),
                                   .signed_body_value = CursorOf(hash),
                                   .signed_body_header = AWS_SBHT_X_AMZ_CONTENT_SHA256,
                                   .credentials = credentials.get()};
  aws_date_time_init_now(&config.date);
  const Owned<aws_signable, aws_signable_destroy> signable(
      aws_signable_new_http_request(aws_default_allocator(), message));
  // With the credentials at hand, it calls back before it returns. If it fails, the store refuses.
  aws_sign_request_aws(
      aws_default_allocator(), signable.get(), reinterpret_cast<aws_signing_config_base*>(&config),
      [](aws_signing_result* result, int error, void* to) {
        if (error != 0) return;
        aws_apply_signing_result_to_http_request(static_cast<aws_http_message*>(to),
                                                 aws_default_allocator(), result);
      },
      message);
}

// What the runtime's threads fill in while the caller waits.
struct Exchange {
  static void OnConnection(aws_http_connection* connection, int error, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    exchange.connection = connection;
    exchange.error = error;
    exchange.connected.Notify();
  }

  static int OnHeaders(aws_http_stream* stream, aws_http_header_block block,
                       const aws_http_header* headers, size_t count, void* self) {
    if (block != AWS_HTTP_HEADER_BLOCK_MAIN) return AWS_OP_SUCCESS;
    HttpReply& reply = static_cast<Exchange*>(self)->reply;
    for (const aws_http_header& header : std::span(headers, count)) {
      reply.headers[absl::AsciiStrToLower(TextOf(header.name))] = TextOf(header.value);
    }
    return aws_http_stream_get_incoming_response_status(stream, &reply.status);
  }

  static int OnBody(aws_http_stream* /*stream*/, const aws_byte_cursor* data, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    HttpReply& reply = exchange.reply;
    const auto before = static_cast<size_t>(reply.bytes);
    reply.bytes += static_cast<int64_t>(data->len);
    if (before + data->len > kMaxBodyBytes) return aws_raise_error(AWS_ERROR_SHORT_BUFFER);
    if (exchange.into.empty() || reply.status >= 300) {
      reply.body += TextOf(*data);
    } else if (before < exchange.into.size()) {
      std::memcpy(&exchange.into[before], data->ptr,
                  std::min(data->len, exchange.into.size() - before));
    }
    return AWS_OP_SUCCESS;
  }

  static void OnComplete(aws_http_stream* /*stream*/, int error, void* self) {
    auto& exchange = *static_cast<Exchange*>(self);
    exchange.error = error;
    exchange.completed.Notify();
  }

  std::span<std::byte> into;
  aws_http_connection* connection = nullptr;
  int error = 0;
  HttpReply reply;
  absl::Notification connected;
  absl::Notification completed;
};

absl::StatusOr<HttpReply> Transmit(aws_http_connection_manager* manager, aws_http_message* message,
                                   std::span<std::byte> into) {
  Exchange exchange = {.into = into};
  aws_http_connection_manager_acquire_connection(manager, Exchange::OnConnection, &exchange);
  exchange.connected.WaitForNotification();
  if (exchange.error != 0) return NoReply(exchange.error);
  const absl::Cleanup returning = [&] {
    aws_http_connection_manager_release_connection(manager, exchange.connection);
  };
  const aws_http_make_request_options options = {.self_size = sizeof(options),
                                                 .request = message,
                                                 .user_data = &exchange,
                                                 .on_response_headers = Exchange::OnHeaders,
                                                 .on_response_body = Exchange::OnBody,
                                                 .on_complete = Exchange::OnComplete};
  const Owned<aws_http_stream, aws_http_stream_release> stream(
      aws_http_connection_make_request(exchange.connection, &options));
  if (stream == nullptr || aws_http_stream_activate(stream.get()) != 0) {
    return NoReply(aws_last_error());
  }
  exchange.completed.WaitForNotification();
  // A store may refuse a request and hang up before it has read all of it.
  if (exchange.error != 0 && exchange.reply.status < 400) return NoReply(exchange.error);
  exchange.reply.is_cut_short = exchange.error != 0;
  return std::move(exchange.reply);
}

}  // namespace

// What the runtime reports, which it may do after the client is gone.
struct HttpClient::Events {
  // TLS hides a failed handshake for up to 30 s, against timing attacks. This hears of it at once.
  static void OnHandshake(aws_channel_handler* /*handler*/, aws_channel_slot* /*slot*/, int error,
                          void* self) {
    if (error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE) {
      ++static_cast<Events*>(self)->failed_handshakes;
    }
  }

  static void OnClosed(void* self) {
    const std::shared_ptr<Events> events = std::move(static_cast<Events*>(self)->until_closed);
    events->closed.Notify();
  }

  std::atomic<int64_t> failed_handshakes = 0;
  absl::Notification closed;
  std::shared_ptr<Events> until_closed;
};

std::string EncodeFields(const Fields& fields) {
  std::string text;
  for (const auto& [name, value] : fields) {
    aws_byte_buf encoded;
    aws_byte_buf_init(&encoded, aws_default_allocator(), 3 * value.size() + 1);
    const aws_byte_cursor cursor = CursorOf(value);
    aws_byte_buf_append_encoding_uri_param(&encoded, &cursor);
    absl::StrAppend(&text, text.empty() ? "" : "&", name, "=",
                    TextOf(aws_byte_cursor_from_buf(&encoded)));
    aws_byte_buf_clean_up(&encoded);
  }
  return text;
}

absl::StatusOr<std::unique_ptr<HttpClient>> HttpClient::Create(const Endpoint& endpoint,
                                                               const std::string& ca_bundle,
                                                               absl::Duration patience) {
  aws_client_bootstrap* bootstrap = Bootstrap();
  aws_tls_connection_options tls = {};
  const absl::Cleanup cleaning = [&] { aws_tls_connection_options_clean_up(&tls); };
  if (endpoint.tls) {
    ABSL_RETURN_IF_ERROR(InitTls(endpoint.host, ca_bundle, tls));
  }

  // The runtime looks at a connection once a second.
  const auto seconds =
      static_cast<uint32_t>(std::clamp<int64_t>(absl::ToInt64Seconds(patience), 1, 3600));
  const aws_http_connection_monitoring_options monitoring = {kMinBytesPerSecond, seconds};
  const aws_socket_options socket = {.type = AWS_SOCKET_STREAM,
                                     .domain = AWS_SOCKET_IPV4,
                                     .connect_timeout_ms = 1000 * ((seconds + 3) / 4)};
  auto client = std::make_unique<HttpClient>(endpoint);
  client->events_ = std::make_shared<Events>();
  Events* events = client->events_.get();
  aws_tls_connection_options_set_callbacks(&tls, Events::OnHandshake, nullptr, nullptr, events);
  const aws_http_connection_manager_options options = {
      .bootstrap = bootstrap,
      .initial_window_size = SIZE_MAX,
      .socket_options = &socket,
      .tls_connection_options = endpoint.tls ? &tls : nullptr,
      .monitoring_options = &monitoring,
      .host = CursorOf(endpoint.host),
      .port = endpoint.port,
      .max_connections = kMaxConnections,
      .shutdown_complete_user_data = events,
      .shutdown_complete_callback = Events::OnClosed,
      // S3 closes one after about 20 s.
      .max_connection_idle_in_milliseconds = 15'000,
      .connection_acquisition_timeout_ms = 1000 * (uint64_t{seconds} + 1)};
  client->manager_ = aws_http_connection_manager_new(aws_default_allocator(), &options);
  if (client->manager_ == nullptr) return absl::InternalError(aws_error_str(aws_last_error()));
  events->until_closed = client->events_;
  return client;
}

HttpClient::~HttpClient() {
  if (manager_ == nullptr) return;
  aws_http_connection_manager_release(manager_);
  events_->closed.WaitForNotificationWithTimeout(absl::Seconds(1));
}

absl::StatusOr<HttpReply> HttpClient::Send(const HttpRequest& request, const Signer* signer) {
  const Owned<aws_http_message, aws_http_message_release> message(
      aws_http_message_new_request(aws_default_allocator()));
  std::string target = endpoint_.path + request.path;
  if (target.empty()) target = "/";
  if (!request.query.empty()) absl::StrAppend(&target, "?", EncodeFields(request.query));
  aws_http_message_set_request_method(message.get(), CursorOf(request.method));
  aws_http_message_set_request_path(message.get(), CursorOf(target));

  Fields headers = request.headers;
  headers.emplace_back("Host", endpoint_.authority);
  headers.emplace_back("User-Agent", "attnd");
  if (request.method == "PUT" || request.method == "POST") {
    headers.emplace_back("Content-Length", absl::StrCat(request.body.size()));
  }
  for (const auto& [name, value] : headers) {
    aws_http_message_add_header(message.get(), {CursorOf(name), CursorOf(value)});
  }
  if (!request.body.empty()) {
    const aws_byte_cursor body =
        aws_byte_cursor_from_array(request.body.data(), request.body.size());
    const Owned<aws_input_stream, aws_input_stream_release> stream(
        aws_input_stream_new_from_cursor(aws_default_allocator(), &body));
    aws_http_message_set_body_stream(message.get(), stream.get());
  }
  if (signer != nullptr) Sign(message.get(), request.body, *signer);
  const int64_t failed_before = events_->failed_handshakes;
  absl::StatusOr<HttpReply> reply = Transmit(manager_, message.get(), request.into);
  if (reply.ok() || events_->failed_handshakes == failed_before) return reply;
  return absl::FailedPreconditionError(
      "failed the TLS handshake; is its certificate for that name, and does it need "
      "AWS_CA_BUNDLE?");
}

}  // namespace attnd::contexts::s3
