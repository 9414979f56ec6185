// Each operation's RPC, and the size of its reply.
#ifndef ATTND_CLIENT_CPP_OPERATIONS_H_
#define ATTND_CLIENT_CPP_OPERATIONS_H_

#include "attnd/v1/attnd.pb.h"

namespace attnd::client_internal {

// The largest gRPC message, either way.
inline constexpr int kMaxMessageBytes = 64 << 20;

// Sent by its own RPC, or as a member of Call and Result.
template <typename Request, typename Reply>
struct Operation {
  const char* method;
  Request* (v1::Call::*request_in)();
  Reply* (v1::Result::*reply_in)();
};

inline constexpr Operation kAttention = {"/attnd.v1.Attnd/Attention", &v1::Call::mutable_attention,
                                         &v1::Result::mutable_attention};
inline constexpr Operation kSoftmax = {"/attnd.v1.Attnd/Softmax", &v1::Call::mutable_softmax,
                                       &v1::Result::mutable_softmax};
inline constexpr Operation kGatedDelta = {
    "/attnd.v1.Attnd/GatedDelta", &v1::Call::mutable_gated_delta, &v1::Result::mutable_gated_delta};
inline constexpr Operation kWriteCache = {
    "/attnd.v1.Attnd/WriteCache", &v1::Call::mutable_write_cache, &v1::Result::mutable_write_cache};
inline constexpr Operation kReadCache = {"/attnd.v1.Attnd/ReadCache", &v1::Call::mutable_read_cache,
                                         &v1::Result::mutable_read_cache};
inline constexpr Operation kTruncateCache = {"/attnd.v1.Attnd/TruncateCache",
                                             &v1::Call::mutable_truncate_cache,
                                             &v1::Result::mutable_truncate_cache};
inline constexpr Operation kSelectCache = {"/attnd.v1.Attnd/SelectCache",
                                           &v1::Call::mutable_select_cache,
                                           &v1::Result::mutable_select_cache};

inline constexpr char kOpenCacheMethod[] = "/attnd.v1.Attnd/OpenCache";
inline constexpr char kForkCacheMethod[] = "/attnd.v1.Attnd/ForkCache";
inline constexpr char kDescribeCacheMethod[] = "/attnd.v1.Attnd/DescribeCache";
inline constexpr char kCloseCacheMethod[] = "/attnd.v1.Attnd/CloseCache";
inline constexpr char kInfoMethod[] = "/attnd.v1.Attnd/Info";

// The most that the reply's tensors take. It is a double so that no malformed request overflows it.
double ReplyBytes(const v1::Call& call);
// The same, but for a read, whose size only the server knows, what a piece of an export takes.
double LikelyReplyBytes(const v1::Call& call);

// Whether `call` and its reply are each sure to fit in one message. If not, it goes in chunks.
bool FitsInMessages(const v1::Call& call);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_OPERATIONS_H_
