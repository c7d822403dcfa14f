// The simulated device's memory: allocations, their bounds, and which of their bytes hold a value.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace warmfuse::simulator {

enum class ByteState : uint8_t { Unwritten, Written, InFlight };

/// Where the race detector keeps its cells for one page of a region.
struct ShadowPage {
  static constexpr unsigned bits = 10;
  uint64_t generation;
  uint32_t first_cell;
  uint32_t cell_bits;  ///< A cell covers two to this power bytes.
};

/// One allocation or one variable. No access may cross from a region into another.
class Region {
 public:
  /// With `host`, the region is that memory, and counts as written, since the host's stores cannot be seen.
  Region(std::string description, uint64_t address, size_t bytes, void* host = nullptr);

  /// The offset of an access, which must lie inside.
  size_t offset_of(uint64_t address, size_t bytes) const {
    const uint64_t offset = address - base;
    if (offset > size || bytes > size - offset) fail_bounds(address, bytes);
    return offset;
  }

  void require_written(size_t offset, size_t bytes) const {
    if (!is_written(offset, bytes)) fail_unwritten(offset, bytes);
  }
  bool is_written(size_t offset, size_t bytes) const {
    static constexpr uint64_t all[2] = {0x0101010101010101, 0x0101010101010101};
    constexpr size_t step = sizeof all;
    size_t done = 0;
    for (; bytes - done > step; done += step) {
      if (std::memcmp(states + offset + done, all, step) != 0) return false;
    }
    return std::memcmp(states + offset + done, all, bytes - done) == 0;
  }
  void mark(size_t offset, size_t bytes, ByteState state) const {
    std::memset(states + offset, static_cast<int>(state), bytes);
  }

  std::string name;
  uint64_t base;
  size_t size;
  std::byte* data;
  ByteState* states;
  ShadowPage* pages;

 private:
  [[noreturn]] void fail_bounds(uint64_t address, size_t bytes) const;
  [[noreturn]] void fail_unwritten(size_t offset, size_t bytes) const;

  std::unique_ptr<void, void (*)(void*)> storage_{nullptr, std::free};
};

/// Global memory. Each allocation has a window of its own among the addresses that the host cannot dereference, and
/// no window is used twice, so a stale or stray pointer never lands in live data.
class Memory {
 public:
  static bool is_device_address(uint64_t address) { return address >> 62 == 1; }

  Region& allocate(size_t bytes, const std::string& name = "an allocation");
  /// Host memory that kernels and deferred copies may use.
  Region& allocate_pinned(size_t bytes);
  void release(Region& region);

  /// The live region whose window holds the address, or null.
  Region* find(uint64_t address) const;
  /// The same, with a fault that says what else the address is.
  Region& at(uint64_t address) const;

  /// Checked access to a range, for copies and matmuls.
  const std::byte* read(uint64_t address, size_t bytes) const;
  std::byte* write(uint64_t address, size_t bytes, ByteState state = ByteState::Written) const;

 private:
  std::vector<std::unique_ptr<Region>> windows_;
  std::map<uint64_t, std::unique_ptr<Region>> pinned_;
};

}  // namespace warmfuse::simulator
