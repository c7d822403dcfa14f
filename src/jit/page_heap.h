#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace warmfuse::exec {

/// Packs blocks of any size into transparent huge pages, which save page faults and TLB misses. A huge page goes
/// back to the system when its last block does. Not thread-safe.
class PageHeap {
 public:
  PageHeap() = default;
  PageHeap(const PageHeap&) = delete;
  PageHeap& operator=(const PageHeap&) = delete;

  /// Aligned to 64 bytes; null if the system refuses.
  std::byte* allocate(std::int64_t bytes);
  /// `bytes` is what was passed to `allocate`.
  void deallocate(std::byte* block, std::int64_t bytes);

 private:
  std::byte* take_pages(std::int64_t length);

  /// Mapped ranges that hold no block, as begin to end.
  std::map<std::byte*, std::byte*> gaps_;
  std::int64_t colour_ = 0;
};

}  // namespace warmfuse::exec
