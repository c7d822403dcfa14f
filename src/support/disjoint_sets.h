#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace warmfuse {

/// Union-find over 0 .. size - 1.
class DisjointSets {
 public:
  explicit DisjointSets(std::int32_t size) : parents_(static_cast<std::size_t>(size)) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  std::int32_t find(std::int32_t item) {
    while (parent(item) != item) item = parent(item) = parent(parent(item));
    return item;
  }

  /// The set keeps the representative that `keeper` had.
  void merge(std::int32_t keeper, std::int32_t other) { parent(find(other)) = find(keeper); }

 private:
  std::int32_t& parent(std::int32_t item) { return parents_[static_cast<std::size_t>(item)]; }

  std::vector<std::int32_t> parents_;
};

}  // namespace warmfuse
