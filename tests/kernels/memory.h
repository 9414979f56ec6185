#ifndef ATTND_TESTS_KERNELS_MEMORY_H_
#define ATTND_TESTS_KERNELS_MEMORY_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>
#include <vector>

namespace attnd::testing {

// Bytes of all ones are NaN in every float dtype.
inline constexpr std::byte kPoison{0xff};
inline constexpr auto kPoisonFloat = std::bit_cast<float>(0xffffffffU);

inline bool IsPoison(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == kPoison; });
}

// The memory that a kernel under test works in.
class Memory {
 public:
  virtual ~Memory() = default;

  // A copy in an allocation of its own, so that sanitizers see any overrun. It lasts until Clear.
  virtual void* UploadBytes(std::span<const std::byte> bytes) = 0;
  virtual void Overwrite(void* target, std::span<const std::byte> bytes) = 0;
  // Waits for launches first.
  virtual void Download(const void* source, std::span<std::byte> bytes) = 0;
  virtual void Clear() = 0;

  // These return null for nothing.
  template <typename T>
  T* Upload(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    return static_cast<T*>(UploadBytes(std::as_bytes(std::span(values))));
  }
  std::byte* Poisoned(size_t bytes) { return Upload(std::vector(bytes, kPoison)); }
};

class HostMemory final : public Memory {
 public:
  void* UploadBytes(std::span<const std::byte> bytes) override {
    return copies_.emplace_back(bytes.begin(), bytes.end()).data();
  }
  void Overwrite(void* target, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, static_cast<std::byte*>(target));
  }
  void Download(const void* source, std::span<std::byte> bytes) override {
    std::copy_n(static_cast<const std::byte*>(source), bytes.size(), bytes.begin());
  }
  void Clear() override { copies_.clear(); }

 private:
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace attnd::testing

#endif  // ATTND_TESTS_KERNELS_MEMORY_H_
