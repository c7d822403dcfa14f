#pragma once

#include <cstddef>
#include <cstdint>

#include "support/settings.h"

namespace warmfuse::exec {

/// Memory between two pages that nothing may touch, with one end right against its page. It starts out with every bit
/// set, so a read of what was never written gives NaN.
class GuardedBlock {
 public:
  /// The block is aligned to whatever power of two divides `bytes`, up to a page.
  GuardedBlock(std::int64_t bytes, GuardedEnd end);
  GuardedBlock(const GuardedBlock&) = delete;
  GuardedBlock& operator=(const GuardedBlock&) = delete;
  ~GuardedBlock();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  void make_read_only() const;

 private:
  bool allow(int protection) const;

  std::size_t size_;
  std::size_t length_;  ///< Of the mapping, with both guards.
  std::byte* mapping_;
  std::byte* data_ = nullptr;
};

}  // namespace warmfuse::exec
