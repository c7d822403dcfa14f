#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace warmfuse::passes::batch {

/// Numbers lists of words from 0 on, in the order in which they are first seen. It is asked once or twice for each
/// recorded node, so it allocates only to grow.
class Numbering {
 public:
  /// The list's number, and whether it is new.
  [[gnu::always_inline]] std::pair<int, bool> operator()(std::span<const std::uint64_t> words) {
    const std::uint64_t hash = hash_of(words);
    const std::size_t mask = slots_.size() - 1;
    std::size_t slot = hash & mask;
    for (; slots_[slot] >= 0; slot = (slot + 1) & mask) {
      const Entry& entry = entries_[slots_[slot]];
      if (entry.hash == hash && holds(entry, words)) return {slots_[slot], false};
    }
    return {add(slot, hash, words), true};
  }
  template <class... Fields>
  std::pair<int, bool> of(Fields... fields) {
    const std::initializer_list<std::uint64_t> words{static_cast<std::uint64_t>(fields)...};
    return (*this)(std::span(words));
  }

  int size() const { return static_cast<int>(entries_.size()); }

 private:
  struct Entry {
    std::uint64_t hash;
    std::size_t first;
    std::size_t count;
  };

  static std::uint64_t hash_of(std::span<const std::uint64_t> words) {
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    std::uint64_t hash = 0;
    for (const std::uint64_t word : words) hash = std::rotl(hash, 23) + word * golden_ratio;
    return hash ^ (hash >> 32);
  }

  bool holds(const Entry& entry, std::span<const std::uint64_t> words) const {
    if (entry.count != words.size()) return false;
    std::size_t same = 0;  // A loop, as std::equal would call memcmp for a few words.
    while (same < words.size() && words_[entry.first + same] == words[same]) ++same;
    return same == words.size();
  }

  [[gnu::noinline]] int add(std::size_t slot, std::uint64_t hash, std::span<const std::uint64_t> words) {
    slots_[slot] = size();
    entries_.push_back({.hash = hash, .first = words_.size(), .count = words.size()});
    words_.insert(words_.end(), words.begin(), words.end());
    if (2 * entries_.size() > slots_.size()) grow();
    return size() - 1;
  }

  void grow() {
    slots_.assign(4 * slots_.size(), -1);
    const std::size_t mask = slots_.size() - 1;
    for (int number = 0; number < size(); ++number) {
      std::size_t slot = entries_[number].hash & mask;
      while (slots_[slot] >= 0) slot = (slot + 1) & mask;
      slots_[slot] = number;
    }
  }

  std::vector<int> slots_ = std::vector<int>(256, -1);
  std::vector<Entry> entries_;
  std::vector<std::uint64_t> words_;
};

}  // namespace warmfuse::passes::batch
