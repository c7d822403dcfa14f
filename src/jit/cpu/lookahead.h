#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "jit/instruction.h"

// A matmul tile leaves the memory system idle, and the packs and loops around it would wait for memory. So the tile
// kernel fetches, a few lines at a time, what is about to be used.
namespace warmfuse::exec::cpu {

/// Rows of memory.
struct Region {
  Address address;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t bytes;  ///< Of each row.
  /// If set, the numbers of its rows, which need not be neighbours.
  const std::int64_t* picks;

  Address address_of_row(std::int64_t row) const { return address + (picks != nullptr ? picks[row] : row) * stride; }
  /// Part `index` of `parts`, cut along the rows, or within them if they are too few.
  Region part(std::int64_t index, std::int64_t parts) const;
};

/// A short list. As it only steers prefetching, what does not fit is dropped.
class Regions {  // NOLINT(cppcoreguidelines-pro-type-member-init): only `size_` items are ever read.
 public:
  void add(const Region& region) {
    if (size_ < items_.size()) items_[size_++] = region;
  }
  const Region* begin() const { return items_.data(); }
  const Region* end() const { return items_.data() + size_; }

 private:
  std::array<Region, 24> items_;
  std::size_t size_ = 0;
};

/// The pieces of memory that tile kernels are yet to fetch, the most urgent first.
class Lookahead {  // NOLINT(cppcoreguidelines-pro-type-member-init): as above.
 public:
  void clear() { begin_ = end_ = 0; }
  void add(const Region& region);
  std::span<const Address> all() const { return {pieces_.data() + begin_, pieces_.data() + end_}; }
  /// Removes the first `share` of `of` of the pieces.
  std::span<const Address> take(std::int64_t share, std::int64_t of);

 private:
  std::array<Address, 2048> pieces_;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
};

}  // namespace warmfuse::exec::cpu
