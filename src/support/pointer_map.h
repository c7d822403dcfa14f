#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace warmfuse {

/// A map from addresses that keeps its memory, and is emptied in the time of its entries. So small uses after a large
/// one neither allocate nor sweep, which no standard container offers.
template <class Value>
class PointerMap {
 public:
  /// The value, valid until the next call, and whether it is new.
  std::pair<Value&, bool> try_emplace(const void* key) {
    if (2 * entries_.size() >= slots_.size()) grow();
    const std::size_t slot = slot_of(key);
    const bool is_new = slots_[slot] == 0;
    if (is_new) {
      entries_.push_back({.key = key, .slot = slot, .value = {}});
      slots_[slot] = static_cast<std::uint32_t>(entries_.size());
    }
    return {entries_[slots_[slot] - 1].value, is_new};
  }

  /// The key must be there.
  const Value& at(const void* key) const { return entries_.at(slots_.at(slot_of(key)) - std::size_t{1}).value; }

  bool contains(const void* key) const { return !slots_.empty() && slots_[slot_of(key)] != 0; }

  void clear() {
    for (const Entry& entry : entries_) slots_[entry.slot] = 0;
    entries_.clear();
  }

 private:
  struct Entry {
    const void* key;
    std::size_t slot;
    Value value;
  };

  /// The key's slot, or the free one where it belongs.
  std::size_t slot_of(const void* key) const {
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    const std::size_t mask = slots_.size() - 1;
    std::size_t slot = (reinterpret_cast<std::uintptr_t>(key) * golden_ratio >> 32) & mask;
    while (slots_[slot] != 0 && entries_[slots_[slot] - 1].key != key) slot = (slot + 1) & mask;
    return slot;
  }

  void grow() {
    slots_.assign(std::max<std::size_t>(64, 2 * slots_.size()), 0);
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      entries_[i].slot = slot_of(entries_[i].key);
      slots_[entries_[i].slot] = static_cast<std::uint32_t>(i + 1);
    }
  }

  std::vector<Entry> entries_;
  std::vector<std::uint32_t> slots_;  ///< A power of two of them. Each is 0, or counts entries from 1.
};

}  // namespace warmfuse
