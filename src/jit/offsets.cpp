#include "jit/offsets.h"

#include "support/error.h"

namespace warmfuse::exec {

std::int64_t Offsets::take(std::int64_t bytes) {
  auto fit = by_size_.lower_bound({bytes, 0});
  if (fit == by_size_.end()) {
    const std::int64_t growth = bytes - (size_ - end_of_use());
    // One value takes at most 2^60 bytes, so the sum is stopped before it overflows.
    if (size_ + growth > std::int64_t{1} << 61) fail("out of memory: cannot allocate {} bytes", size_ + growth);
    give_back(size_, growth);
    size_ += growth;
    fit = by_size_.lower_bound({bytes, 0});
  }
  const auto [length, offset] = *fit;
  remove(offset);
  if (length > bytes) insert(offset + bytes, length - bytes);
  return offset;
}

void Offsets::give_back(std::int64_t offset, std::int64_t bytes) {
  if (by_offset_.contains(offset + bytes)) bytes += remove(offset + bytes);
  if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
    const auto [start, length] = *--before;
    if (start + length == offset) {
      offset = start;
      bytes += remove(start);
    }
  }
  insert(offset, bytes);
}

std::int64_t Offsets::end_of_use() const {
  if (by_offset_.empty()) return size_;
  const auto [start, length] = *by_offset_.rbegin();
  return start + length == size_ ? start : size_;
}

void Offsets::insert(std::int64_t offset, std::int64_t bytes) {
  by_offset_.emplace(offset, bytes);
  by_size_.emplace(bytes, offset);
}

std::int64_t Offsets::remove(std::int64_t offset) {
  const std::int64_t bytes = by_offset_.extract(offset).mapped();
  by_size_.erase({bytes, offset});
  return bytes;
}

}  // namespace warmfuse::exec
