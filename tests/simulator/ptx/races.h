// Finds two accesses to one byte, at least one a write, that nothing orders. It needs no unlucky schedule: each cell
// of memory remembers its last write and two reads, with the logical time of each.
//
// Accesses are ordered by being in one thread, by a barrier, by bar.warp.sync (a shuffle orders nothing), or across
// blocks by a fence and then an atomic in the one, and an atomic on the same address in the other.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "simulator/ptx/kernel.h"

namespace warmfuse::simulator {

enum class Use : uint8_t { Load, VolatileLoad, ReadOnlyLoad, Store, Atomic };

class RaceDetector {
 public:
  explicit RaceDetector(int threads);

  void start_block();
  void barrier() { barrier_ = ++clock_; }
  void sync_lanes(int warp, Lanes lanes);
  void fence(int warp, Lanes lanes);

  /// `bytes` is a power of two and the access is aligned to it. A store that `changes` nothing may meet another
  /// store, since either order gives the same result.
  void access(Region& region, bool is_shared, size_t offset, size_t bytes, Use use, int thread, int line,
              bool changes = true);

 private:
  static constexpr size_t page_bytes = size_t{1} << ShadowPage::bits;

  class Stamp {
   public:
    Stamp() = default;
    Stamp(uint32_t time, int thread, Use use, int line)
        : bits_(uint64_t{time} << 32 | static_cast<uint32_t>(line) << 13 | static_cast<int>(use) << 10 | thread) {}
    uint32_t time() const { return bits_ >> 32; }  ///< 0 for no access.
    int line() const { return static_cast<int>(static_cast<uint32_t>(bits_) >> 13); }
    Use use() const { return static_cast<Use>(bits_ >> 10 & 7); }
    int thread() const { return static_cast<int>(bits_ & 1023); }

   private:
    uint64_t bits_ = 0;
  };

  struct Cell {
    Stamp write;
    Stamp last_read;
    Stamp farthest_read;  ///< Of the earlier reads, the one that takes the most to order.
  };

  struct Shadow {
    uint64_t generation = 0;
    std::vector<Cell> cells;
  };

  /// The accesses of a block that came before a fence.
  struct Fence {
    uint32_t block_start;
    uint32_t barrier;
    uint32_t time;
    int warp;
    Lanes lanes;
    std::array<uint32_t, warp_size> lane_until;
  };

  struct Acquisition {
    Stamp stamp;
    const std::vector<Fence>* fences;
  };

  /// What lies between an earlier access and a thread.
  enum Distance : uint8_t { Ordered, OtherLane, OtherWarp, OtherBlock };

  Distance distance(Stamp earlier, int thread) const;
  bool was_published(Stamp earlier, int thread, uint64_t address) const;
  void exchange_fences(uint64_t address, Stamp atomic);
  void check(Stamp earlier, Stamp later, const Region& region, size_t offset) const;
  static void refine(Shadow& shadow, ShadowPage& page, unsigned cell_bits);

  // Their storage is kept from launch to launch, which run one at a time.
  Shadow& global_;
  Shadow& shared_;

  int threads_;
  uint32_t clock_ = 0;
  uint32_t barrier_ = 0;
  std::vector<uint32_t> block_starts_;
  uint32_t block_start_ = 0;
  std::vector<std::array<uint32_t, warp_size>> lane_syncs_;  ///< When each thread last met each lane of its warp.
  std::vector<Fence> fences_;
  std::unordered_map<uint64_t, std::vector<Fence>> published_;
  std::unordered_map<uint64_t, std::vector<Stamp>> atomics_;  ///< This block's, by address.
  std::vector<Acquisition> acquisitions_;
};

// These two run for every access.

inline RaceDetector::Distance RaceDetector::distance(Stamp earlier, int thread) const {
  if (earlier.time() < block_start_) return earlier.time() == 0 ? Ordered : OtherBlock;
  if (earlier.time() < barrier_ || earlier.thread() == thread) return Ordered;
  if (earlier.thread() / warp_size != thread / warp_size) return OtherWarp;
  return !lane_syncs_.empty() && earlier.time() < lane_syncs_[thread][earlier.thread() % warp_size] ? Ordered
                                                                                                    : OtherLane;
}

[[gnu::always_inline]] inline void RaceDetector::access(Region& region, bool is_shared, size_t offset, size_t bytes,
                                                        Use use, int thread, int line, bool changes) {
  Shadow& shadow = is_shared ? shared_ : global_;
  const Stamp stamp(clock_, thread, use, line);
  // A variable may start at any multiple of its alignment, so cells are counted from an aligned address before it.
  const size_t position = offset + region.base % 16;
  ShadowPage& page = region.pages[position / page_bytes];
  const unsigned size_bits = std::countr_zero(bytes);
  if (page.generation != shadow.generation || page.cell_bits > size_bits) refine(shadow, page, size_bits);

  Cell* cell = &shadow.cells[page.first_cell + (position % page_bytes >> page.cell_bits)];
  for (const Cell* end = cell + (bytes >> page.cell_bits); cell != end; ++cell) {
    const bool repeats = !changes && cell->write.use() == Use::Store;
    if (cell->write.time() != 0 && !repeats && (use == Use::ReadOnlyLoad || distance(cell->write, thread) != Ordered)) {
      check(cell->write, stamp, region, offset);
    }
    if (use == Use::Store || use == Use::Atomic) {
      if (cell->last_read.time() != 0) check(cell->last_read, stamp, region, offset);
      if (cell->farthest_read.time() != 0) check(cell->farthest_read, stamp, region, offset);
      cell->write = stamp;
    } else if (cell->last_read.use() != Use::ReadOnlyLoad) {
      if (distance(cell->last_read, thread) > distance(cell->farthest_read, thread))
        cell->farthest_read = cell->last_read;
      cell->last_read = stamp;
    }
  }
  if (use == Use::Atomic && !is_shared) exchange_fences(region.base + offset, stamp);
}

}  // namespace warmfuse::simulator
