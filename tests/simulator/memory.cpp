#include "simulator/memory.h"

#include <sys/mman.h>

#include "simulator/fault.h"

namespace warmfuse::simulator {
namespace {

constexpr uint64_t first_window = uint64_t{1} << 62;
constexpr int window_bits = 37;
// Leaves room for underruns, and aligns an allocation to the 256 bytes that are promised and no further.
constexpr uint64_t offset_in_window = (uint64_t{1} << 32) + 256;

}  // namespace

Region::Region(std::string description, uint64_t address, size_t bytes, void* host)
    : name(std::move(description)), base(address), size(bytes) {
  // calloc leaves large blocks untouched, so an arena costs only as much as is used of it.
  const size_t page_count = (size >> ShadowPage::bits) + 2;
  storage_.reset(std::calloc(page_count * sizeof(ShadowPage) + (host ? size : 2 * size), 1));
  if (!storage_) fail(CUDA_ERROR_OUT_OF_MEMORY, "the host has no room for {} bytes", size);
  pages = static_cast<ShadowPage*>(storage_.get());
  data = host ? static_cast<std::byte*>(host) : reinterpret_cast<std::byte*>(pages + page_count);
  states = reinterpret_cast<ByteState*>(pages + page_count) + (host ? 0 : size);
  if (host) mark(0, size, ByteState::Written);
}

void Region::fail_bounds(uint64_t address, size_t bytes) const {
  fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds: {} bytes at offset {} of {} of {} bytes", bytes,
       static_cast<int64_t>(address - base), name, size);
}

void Region::fail_unwritten(size_t offset, size_t bytes) const {
  size_t first = offset;
  while (states[first] == ByteState::Written) ++first;
  fail(CUDA_ERROR_LAUNCH_FAILED, "uninitialised read: {} bytes at offset {} of {} of {} bytes; byte {} {}", bytes,
       offset, name, size, first,
       states[first] == ByteState::InFlight ? "belongs to a cp.async that was not awaited" : "was never written");
}

Region& Memory::allocate(size_t bytes, const std::string& name) {
  if (bytes >> (window_bits - 1)) fail(CUDA_ERROR_OUT_OF_MEMORY, "{} bytes do not fit in one allocation", bytes);
  const uint64_t base = first_window + (uint64_t{windows_.size()} << window_bits) + offset_in_window;
  return *windows_.emplace_back(std::make_unique<Region>(name, base, bytes));
}

Region& Memory::allocate_pinned(size_t bytes) {
  void* host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY, "the host has no room for {} bytes", bytes);
  std::memset(host, 0xFF, bytes);  // So that reading a download too early gives NaNs.
  const auto base = reinterpret_cast<uint64_t>(host);
  return *(pinned_[base] = std::make_unique<Region>("a pinned allocation", base, bytes, host));
}

void Memory::release(Region& region) {
  const uint64_t base = region.base;
  if (is_device_address(base)) {
    windows_[(base - first_window) >> window_bits].reset();
  } else {
    munmap(region.data, region.size);
    pinned_.erase(base);
  }
}

Region* Memory::find(uint64_t address) const {
  if (is_device_address(address)) {
    const uint64_t window = (address - first_window) >> window_bits;
    return window < windows_.size() ? windows_[window].get() : nullptr;
  }
  const auto after = pinned_.upper_bound(address);
  if (after == pinned_.begin()) return nullptr;
  Region* region = std::prev(after)->second.get();
  return address - region->base < region->size ? region : nullptr;
}

Region& Memory::at(uint64_t address) const {
  if (Region* region = find(address)) return *region;
  if (is_device_address(address) && (address - first_window) >> window_bits < windows_.size()) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "use after free: {:#x} is in an allocation that was freed", address);
  }
  const char* kind = address < 0x10000 ? "null pointer" : address >> 57 == 0 ? "host pointer" : "wild pointer";
  fail(CUDA_ERROR_ILLEGAL_ADDRESS, "{}: {:#x} is neither device memory nor pinned", kind, address);
}

const std::byte* Memory::read(uint64_t address, size_t bytes) const {
  const Region& region = at(address);
  const size_t offset = region.offset_of(address, bytes);
  region.require_written(offset, bytes);
  return region.data + offset;
}

std::byte* Memory::write(uint64_t address, size_t bytes, ByteState state) const {
  const Region& region = at(address);
  const size_t offset = region.offset_of(address, bytes);
  if (is_device_address(address)) region.mark(offset, bytes, state);
  return region.data + offset;
}

}  // namespace warmfuse::simulator
