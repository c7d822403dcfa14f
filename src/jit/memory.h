#pragma once

#include <cstddef>
#include <cstdint>

namespace warmfuse::exec {

/// Uninitialised memory, aligned to 64 bytes, from a thread-safe pool that keeps freed blocks: first-touch page
/// faults cost more than most kernels. A failed allocation is an Error that gives the size.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::int64_t bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  std::byte* data() const { return data_; }
  /// The bytes asked for.
  std::int64_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::int64_t size_ = 0;
};

/// Memory that only grows, for a thread to reuse from call to call. What it outgrows goes back to the system.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { release(); }

  /// At least `bytes`, aligned to 64. Growing loses the contents.
  std::byte* reserve(std::int64_t bytes) {
    if (bytes > capacity_) grow(bytes);
    return data_;
  }
  void release() noexcept;

 private:
  void grow(std::int64_t bytes);

  std::byte* data_ = nullptr;
  std::int64_t capacity_ = 0;
};

struct MemoryUsage {
  std::int64_t in_use = 0;  ///< In live buffers and scratch memory.
  std::int64_t idle = 0;    ///< Kept by the pool.
};
MemoryUsage memory_usage();

/// Returns the pool's idle blocks to the system.
void release_idle_memory();

}  // namespace warmfuse::exec
