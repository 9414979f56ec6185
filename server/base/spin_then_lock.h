#ifndef ATTND_SERVER_BASE_SPIN_THEN_LOCK_H_
#define ATTND_SERVER_BASE_SPIN_THEN_LOCK_H_

#include <mutex>

namespace attnd {

// For a lock that every request takes, and that is held for a few microseconds. A sleep takes
// longer than that, and costs the holder a system call too.
inline std::unique_lock<std::mutex> SpinThenLock(std::mutex& mutex) {
  constexpr int kMaxTries = 100;
  // Each try takes the lock's cache line from its holder.
  constexpr int kPausesBetween = 4;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
    for (int i = 0; i < kPausesBetween; ++i) __builtin_ia32_pause();
  }
  return std::unique_lock(mutex);
}

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_SPIN_THEN_LOCK_H_
