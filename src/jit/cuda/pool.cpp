#include "jit/cuda/pool.h"

#include <algorithm>

#include "jit/size_class.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/trace.h"

namespace warmfuse::exec::cuda {

std::int64_t Pool::capacity_for(std::int64_t bytes) const {
  return exact_ ? std::max<std::int64_t>(bytes, 1) : round_up(class_of(bytes).bytes, 256);
}

Address Pool::acquire(std::int64_t bytes) {
  const std::int64_t capacity = capacity_for(bytes);
  Shelf& shelf = shelves_[capacity];
  shelf.last_use = ++clock_;
  Address block = 0;
  if (shelf.blocks.empty()) {
    block = allocate(capacity);
  } else {
    block = shelf.blocks.extract(shelf.blocks.begin()).value();
    idle_ -= capacity;
  }
  in_use_ += capacity;
  peak_ = std::max(peak_, in_use_);
  if (trace::enabled()) trace::counter(fmt::format("{} bytes in use", device_), in_use_);
  return block;
}

Address Pool::allocate(std::int64_t capacity) {
  evict_down_to(idle_allowance(in_use_ + capacity, peak_));
  const CurrentContext current(context_);
  CUdeviceptr block = 0;
  CUresult result = driver().cuMemAlloc(&block, static_cast<std::size_t>(capacity));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    evict_down_to(0);
    result = driver().cuMemAlloc(&block, static_cast<std::size_t>(capacity));
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail("out of memory: cannot allocate {} bytes on {} with {} in use", capacity, device_, in_use_);
  }
  check(result, "allocating memory");
  return static_cast<Address>(block);
}

void Pool::recycle(Address block, std::int64_t bytes) {
  if (exact_) return discard(block, bytes);
  const std::int64_t capacity = capacity_for(bytes);
  shelves_[capacity].blocks.insert(block);
  in_use_ -= capacity;
  idle_ += capacity;
}

void Pool::discard(Address block, std::int64_t bytes) {
  in_use_ -= capacity_for(bytes);
  free(block);
}

void Pool::free(Address block) const {
  const CurrentContext current(context_);
  driver().cuStreamSynchronize(stream_);                // Queued work may still use the block.
  driver().cuMemFree(static_cast<CUdeviceptr>(block));  // These fail only once the GPU is lost, as at exit.
}

void Pool::release_idle() {
  evict_down_to(0);
  peak_ = in_use_;
}

void Pool::evict_down_to(std::int64_t idle) {
  while (idle_ > idle) {
    auto& [capacity, shelf] = *std::ranges::min_element(
        shelves_, {}, [](const auto& entry) { return std::pair(entry.second.blocks.empty(), entry.second.last_use); });
    free(shelf.blocks.extract(shelf.blocks.begin()).value());
    idle_ -= capacity;
  }
}

}  // namespace warmfuse::exec::cuda
