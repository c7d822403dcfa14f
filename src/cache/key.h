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
  Hasher() { words_.reserve(64); }

  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  Hasher& add(T value) {
    words_.push_back(static_cast<std::uint64_t>(value));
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

  Key finish() const;
  /// Starts again, keeping the memory.
  void clear() { words_.clear(); }

 private:
  std::vector<std::uint64_t> words_;
};

}  // namespace warmfuse::cache
