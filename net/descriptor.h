#ifndef ATTND_NET_DESCRIPTOR_H_
#define ATTND_NET_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace attnd {

// Owns a file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (ok()) close(number_);
  }

  bool ok() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace attnd

#endif  // ATTND_NET_DESCRIPTOR_H_
