#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <unordered_map>

#include "cache/key.h"
#include "support/process_mutex.h"

namespace warmfuse::cache {

/// A thread-safe table, bounded in bytes, that evicts the least recently used entry. Eviction drops only the
/// table's own reference, so a value outlives it while anyone uses it.
template <class T>
class Table {
 public:
  struct Usage {
    std::int64_t entries = 0;
    std::int64_t bytes = 0;
    std::int64_t limit = 0;
    std::int64_t evictions = 0;
  };

  explicit Table(std::int64_t limit) { usage_.limit = limit; }

  std::shared_ptr<const T> find(const Key& key) {
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  /// Returns the value to use: the earlier one if two threads raced.
  std::shared_ptr<const T> insert(const Key& key, std::shared_ptr<const T> value, std::int64_t bytes) {
    Entries evicted;  // Destroyed after the lock is released: freeing machine code is slow.
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    if (const auto found = index_.find(key); found != index_.end()) return found->second->value;
    entries_.push_front({key, value, bytes});
    index_.emplace(key, entries_.begin());
    ++usage_.entries;
    usage_.bytes += bytes;
    shrink(usage_.limit, evicted);
    return value;
  }

  void erase(const Key& key) {
    Entries erased;
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    if (const auto found = index_.find(key); found != index_.end()) remove(found->second, erased);
  }

  void set_limit(std::int64_t limit) {
    Entries evicted;
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    usage_.limit = limit;
    shrink(limit, evicted);
  }

  void clear() {
    Entries evicted;
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    shrink(-1, evicted);
  }

  Usage usage() const {
    const std::scoped_lock lock(process_mutex(Lock::Tables));
    return usage_;
  }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const T> value;
    std::int64_t bytes;
  };
  using Entries = std::list<Entry>;

  void shrink(std::int64_t limit, Entries& evicted) {
    while (!entries_.empty() && usage_.bytes > limit) {
      ++usage_.evictions;
      remove(std::prev(entries_.end()), evicted);
    }
  }

  void remove(typename Entries::iterator entry, Entries& removed) {
    usage_.bytes -= entry->bytes;
    --usage_.entries;
    index_.erase(entry->key);
    removed.splice(removed.end(), entries_, entry);
  }

  Entries entries_;  ///< Most recently used first.
  std::unordered_map<Key, typename Entries::iterator, KeyHash> index_;
  Usage usage_;
};

}  // namespace warmfuse::cache
