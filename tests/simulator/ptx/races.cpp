#include "simulator/ptx/races.h"

#include <algorithm>
#include <bit>

#include "simulator/fault.h"

namespace warmfuse::simulator {
namespace {

/// Never freed, since work may still run while the process's statics are being destroyed.
template <class T, int Index>
T& kept() {
  static T& instance = *new T;
  return instance;
}

const char* verb(Use use) {
  switch (use) {
    case Use::Load:
    case Use::VolatileLoad: return "read";
    case Use::ReadOnlyLoad: return "read by ld.global.nc";
    case Use::Store: return "written";
    case Use::Atomic: return "updated atomically";
  }
  return "";
}

}  // namespace

RaceDetector::RaceDetector(int threads) : global_(kept<Shadow, 0>()), shared_(kept<Shadow, 1>()), threads_(threads) {
  ++global_.generation;
  global_.cells.clear();
}

void RaceDetector::start_block() {
  barrier();
  block_start_ = clock_;
  block_starts_.push_back(clock_);
  ++shared_.generation;
  shared_.cells.clear();
  fences_.clear();
  if (!atomics_.empty()) atomics_.clear();
  acquisitions_.clear();
}

void RaceDetector::sync_lanes(int warp, Lanes lanes) {
  lane_syncs_.resize(threads_);
  // Each lane learns what the others knew, so that a chain of partial syncs orders its two ends.
  std::array<uint32_t, warp_size> known{};
  ++clock_;
  for (Lanes rest = lanes; rest; rest &= rest - 1) {
    const auto& row = lane_syncs_[warp * warp_size + std::countr_zero(rest)];
    for (int lane = 0; lane < warp_size; ++lane)
      known[lane] = lanes >> lane & 1 ? clock_ : std::max(known[lane], row[lane]);
  }
  for (Lanes rest = lanes; rest; rest &= rest - 1) lane_syncs_[warp * warp_size + std::countr_zero(rest)] = known;
}

void RaceDetector::fence(int warp, Lanes lanes) {
  Fence fence{block_start_, barrier_, ++clock_, warp, lanes, {}};
  if (!lane_syncs_.empty()) fence.lane_until = lane_syncs_[warp * warp_size + std::countr_zero(lanes)];
  for (Lanes rest = lanes; rest; rest &= rest - 1) fence.lane_until[std::countr_zero(rest)] = clock_;
  fences_.push_back(fence);
}

void RaceDetector::exchange_fences(uint64_t address, Stamp atomic) {
  atomics_[address].push_back(atomic);
  if (const auto found = published_.find(address); found != published_.end()) {
    acquisitions_.push_back({atomic, &found->second});
  }
  const int thread = atomic.thread();
  for (const Fence& fence : fences_) {
    const bool is_own = fence.warp == thread / warp_size && (fence.lanes >> thread % warp_size & 1);
    const Stamp stamp(fence.time, fence.warp * warp_size + std::countr_zero(fence.lanes), Use::Store, 0);
    if (is_own || distance(stamp, thread) == Ordered) published_[address].push_back(fence);
  }
}

bool RaceDetector::was_published(Stamp earlier, int thread, uint64_t address) const {
  // An atomic sees those before it on its address, so the block that draws the last ticket may reset the counter.
  if (const auto own = atomics_.find(address); earlier.use() == Use::Atomic && own != atomics_.end()) {
    for (const Stamp atomic : own->second) {
      if (distance(atomic, thread) == Ordered) return true;
    }
  }
  for (const auto& [stamp, fences] : acquisitions_) {
    if (distance(stamp, thread) != Ordered) continue;
    auto fence = std::partition_point(fences->begin(), fences->end(),
                                      [&](const Fence& other) { return other.block_start <= earlier.time(); });
    if (fence == fences->begin()) continue;
    for (const uint32_t block = fence[-1].block_start; fence != fences->begin() && fence[-1].block_start == block;
         --fence) {
      const bool same_warp = fence[-1].warp == earlier.thread() / warp_size;
      const uint32_t until = same_warp ? fence[-1].lane_until[earlier.thread() % warp_size] : 0;
      if (earlier.time() < std::max(fence[-1].barrier, until)) return true;
    }
  }
  return false;
}

void RaceDetector::check(Stamp earlier, Stamp later, const Region& region, size_t offset) const {
  const bool read_only = earlier.use() == Use::ReadOnlyLoad || later.use() == Use::ReadOnlyLoad;
  const Distance apart = distance(earlier, later.thread());
  if (!read_only) {
    const auto is_strong = [](Use use) { return use == Use::Atomic || use == Use::VolatileLoad; };
    if (apart == Ordered || (is_strong(earlier.use()) && is_strong(later.use()))) return;
    if (apart == OtherBlock && was_published(earlier, later.thread(), region.base + offset)) return;
  }
  constexpr std::array kinds = {"", "race within a warp", "race within a block", "race between blocks"};
  const auto block =
      std::upper_bound(block_starts_.begin(), block_starts_.end(), earlier.time()) - block_starts_.begin() - 1;
  fail(CUDA_ERROR_LAUNCH_FAILED, "{}: offset {} of {} is {} here, and was {} by thread {} of block {} at PTX line {}",
       read_only ? "write to read-only data" : kinds[apart], offset, region.name, verb(later.use()),
       verb(earlier.use()), earlier.thread(), block, earlier.line());
}

/// Cells start as wide as the first access to their page, and are split when a narrower one comes.
void RaceDetector::refine(Shadow& shadow, ShadowPage& page, unsigned cell_bits) {
  const size_t first = shadow.cells.size(), count = page_bytes >> cell_bits;
  shadow.cells.resize(first + count);
  if (page.generation == shadow.generation) {
    for (size_t i = 0; i < count; ++i) {
      shadow.cells[first + i] = shadow.cells[page.first_cell + (i >> (page.cell_bits - cell_bits))];
    }
  }
  page = {shadow.generation, static_cast<uint32_t>(first), cell_bits};
}

}  // namespace warmfuse::simulator
