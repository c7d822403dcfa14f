#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <set>

#include "jit/cuda/libraries.h"
#include "jit/instruction.h"
#include "warmfuse/device.h"

namespace warmfuse::exec::cuda {

/// Keeps a GPU's freed blocks, since the driver is slow to allocate and synchronises to free. Not thread-safe.
class Pool {
 public:
  /// With `exact`, every block is a fresh allocation of just its size. `stream` has the GPU's latest work.
  Pool(Device device, CUcontext context, const std::atomic<CUstream>& stream, bool exact)
      : device_(device), context_(context), stream_(stream), exact_(exact) {}

  /// Running out is an Error, after which the pool is as good as before.
  Address acquire(std::int64_t bytes);
  void recycle(Address block, std::int64_t bytes);
  /// Gives a block back to the driver.
  void discard(Address block, std::int64_t bytes);
  void release_idle();

 private:
  struct Shelf {
    /// The lowest goes out first, whatever the order of return. So each step of a loop gets the same addresses, and
    /// its graph can be launched again.
    std::set<Address> blocks;
    std::uint64_t last_use = 0;
  };

  std::int64_t capacity_for(std::int64_t bytes) const;
  Address allocate(std::int64_t capacity);
  void free(Address block) const;
  void evict_down_to(std::int64_t idle);

  Device device_;
  CUcontext context_;
  const std::atomic<CUstream>& stream_;
  bool exact_;
  std::map<std::int64_t, Shelf> shelves_;
  std::int64_t in_use_ = 0;
  std::int64_t idle_ = 0;
  std::int64_t peak_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace warmfuse::exec::cuda
