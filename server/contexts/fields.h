// Writes and reads the fields of a stored record.
#ifndef ATTND_SERVER_CONTEXTS_FIELDS_H_
#define ATTND_SERVER_CONTEXTS_FIELDS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd::contexts {

class Encoder {
 public:
  void Put(const auto&... values) { (Append(std::as_bytes(std::span(&values, 1))), ...); }
  void PutCount(size_t count) { Put(static_cast<int32_t>(count)); }
  void PutText(std::string_view text) {
    PutCount(text.size());
    Append(std::as_bytes(std::span(text)));
  }
  void PutMap(const std::map<int32_t, int32_t>& map) {
    PutCount(map.size());
    for (const auto& [key, value] : map) Put(key, value);
  }

  std::vector<std::byte>& bytes() { return bytes_; }

 private:
  void Append(std::span<const std::byte> more) {
    bytes_.resize(bytes_.size() + more.size());
    std::ranges::copy(more, bytes_.end() - std::ssize(more));
  }

  std::vector<std::byte> bytes_;
};

// After a fault it gives the least that each field may be, so a caller need look only at the end.
class Decoder {
 public:
  explicit Decoder(std::span<const std::byte> bytes) : rest_(bytes) {}

  bool Require(bool condition, std::string_view field) {
    if (!condition && fault_.empty()) fault_ = field;
    return fault_.empty();
  }

  template <typename Value>
  Value Take() {
    Value value{};
    if (!Require(rest_.size() >= sizeof(value), "size")) return value;
    std::memcpy(&value, rest_.data(), sizeof(value));
    rest_ = rest_.subspan(sizeof(value));
    return value;
  }

  template <typename Number = int32_t>
  Number TakeIn(int64_t min, int64_t max, std::string_view field) {
    const auto value = Take<Number>();
    return Require(min <= value && value <= max, field) ? value : static_cast<Number>(min);
  }

  // Of items that take at least 8 bytes each.
  int32_t TakeCount(std::string_view field) { return TakeIn(0, std::ssize(rest_) / 8, field); }

  std::string TakeText(int64_t min, int64_t max, std::string_view field) {
    const size_t size = TakeIn(min, max, field);
    if (!Require(size <= rest_.size(), field)) return "";
    const auto* start = reinterpret_cast<const char*>(rest_.data());
    rest_ = rest_.subspan(size);
    return {start, size};
  }

  // The next key of a map that is stored in order.
  int32_t TakeKey(const auto& map, std::string_view field) {
    const int32_t key = TakeIn(0, INT32_MAX, field);
    Require(map.empty() || map.rbegin()->first < key, field);
    return key;
  }

  // Neither its keys nor its values are negative.
  std::map<int32_t, int32_t> TakeMap(std::string_view field) {
    std::map<int32_t, int32_t> map;
    for (int32_t left = TakeCount(field); left > 0 && ok(); --left) {
      const int32_t key = TakeKey(map, field);
      map[key] = TakeIn(0, INT32_MAX, field);
    }
    return map;
  }

  bool ok() const { return fault_.empty(); }
  absl::Status Finish() {
    if (Require(rest_.empty(), "size")) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("its manifest has a wrong ", fault_));
  }

 private:
  std::span<const std::byte> rest_;
  std::string_view fault_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_FIELDS_H_
