// The start of a region that has a mailbox, as shared_memory.proto lays it out.
#ifndef ATTND_PROTO_ATTND_V1_MAILBOX_H_
#define ATTND_PROTO_ATTND_V1_MAILBOX_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace attnd::v1 {

struct Mailbox {
  static constexpr size_t kMinRegionBytes = 8192;
  static constexpr size_t kMaxCallBytes = 16 << 20;

  // The caller's.
  std::atomic<uint32_t> posted;
  std::atomic<uint32_t> call_bytes;
  std::atomic<uint32_t> asleep;
  std::atomic<uint32_t> announced;

  // The server's, on a cache line of their own.
  alignas(64) std::atomic<uint32_t> answered;
  std::atomic<uint32_t> reply_bytes;
  std::atomic<uint32_t> polling;
  std::atomic<uint32_t> heard;
  alignas(64) std::array<char, 3968> reply;

  // The call follows.
};

static_assert(offsetof(Mailbox, reply) == 128 && sizeof(Mailbox) == 4096);

}  // namespace attnd::v1

#endif  // ATTND_PROTO_ATTND_V1_MAILBOX_H_
