#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace warmfuse::exec {

/// Best-fit allocation of offsets in a workspace that grows as needed.
class Offsets {
 public:
  std::int64_t take(std::int64_t bytes);
  void give_back(std::int64_t offset, std::int64_t bytes);

  std::int64_t size() const { return size_; }
  /// From here on nothing is taken.
  std::int64_t end_of_use() const;

 private:
  void insert(std::int64_t offset, std::int64_t bytes);
  std::int64_t remove(std::int64_t offset);

  // The free ranges.
  std::map<std::int64_t, std::int64_t> by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
  std::int64_t size_ = 0;
};

}  // namespace warmfuse::exec
