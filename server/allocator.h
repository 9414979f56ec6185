// The server's allocator is tcmalloc. One thread takes a request's memory and another frees it, and
// with glibc's allocator the two then spend a fifth of the server's time on it.
#ifndef ATTND_SERVER_ALLOCATOR_H_
#define ATTND_SERVER_ALLOCATOR_H_

#include <cstddef>
#include <thread>

namespace attnd {

// tcmalloc keeps freed pages, which saves the next request a page fault for every 4 KiB. This
// thread gives back those that have been spare for a second, and all past `max_spare_bytes`.
[[nodiscard]] std::jthread StartReturningMemory(size_t max_spare_bytes);

}  // namespace attnd

#endif  // ATTND_SERVER_ALLOCATOR_H_
