#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace warmfuse::cache {

/// An XXH3-128 digest of content.
struct Key {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  friend bool operator==(const Key&, const Key&) = default;
};

struct KeyHash {
  std::size_t operator()(const Key& key) const { return key.low; }
};

Key hash_bytes(std::string_view bytes);
/// 32 hexadecimal digits.
std::string to_string(const Key& key);

/// Collects fields and hashes them in one go, which is several times faster than streaming small pieces.
class Hasher {
 public:
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  Hasher& add(T value) {
    *room_for(1) = static_cast<std::uint64_t>(value);
    keep(1);
    return *this;
  }
  Hasher& add(const Key& key) { return add(key.low).add(key.high); }
  Hasher& add(std::string_view text) { return add(hash_bytes(text)); }
  /// Adds the length too, so that neighbouring lists cannot trade items.
  template <class Range>
  Hasher& add_all(const Range& items) {
    add(items.size());
    for (const auto& item : items) add(item);
    return *this;
  }

  /// Where the next `count` words go, for a caller that writes them itself and then says how many to keep.
  std::uint64_t* room_for(std::size_t count) {
    if (size_ + count > words_.size()) words_.resize(2 * size_ + count + 32);
    return words_.data() + size_;
  }
  void keep(std::size_t count) { size_ += count; }

  Key finish() const;
  /// Starts again, keeping the memory.
  void clear() { size_ = 0; }

 private:
  std::vector<std::uint64_t> words_;
  std::size_t size_ = 0;
};

}  // namespace warmfuse::cache
