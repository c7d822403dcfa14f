#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "warmfuse/device.h"

namespace warmfuse::exec {

class GuardedBlock;
struct PackedCopies;

/// Counts the runs on a GPU from 1, so that a failure found later can say whose results are void. 0 is none.
using RunNumber = std::uint64_t;

/// A GPU's kernels take this for granted of each input's first element.
inline constexpr std::int64_t gpu_input_alignment = 16;

/// What another library may do with a buffer's memory.
enum class Sharing : std::uint8_t {
  None,
  Steady,    ///< It leaves the memory alone while that is in use here.
  Lent,      ///< It may write for as long as it holds what `keep_alive` gave.
  Borrowed,  ///< The memory is its own.
};

/// Uninitialised memory, aligned to 64 bytes, from a thread-safe pool that keeps freed blocks: first-touch page
/// faults cost more than most kernels. A failed allocation is an Error that gives the size.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::int64_t bytes, Device device = {});
  /// Another library's memory, at any address, which `owner` keeps alive.
  Buffer(std::byte* data, std::int64_t bytes, std::shared_ptr<const void> owner, Device device = {});
  /// Memory on the CPU that goes back to the system when it is freed, for what no later call will ask for again.
  static Buffer unpooled(std::int64_t bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  std::byte* data() const { return data_; }
  /// The bytes asked for.
  std::int64_t size() const { return size_; }

  bool overlaps(const Buffer& other) const {
    return device_ == other.device_ && data_ < other.data_ + other.size_ && other.data_ < data_ + size_;
  }

  /// Copies between any two devices. On a GPU the copy is queued, unless the CPU is to read it.
  void copy_from(const Buffer& source, std::int64_t from, std::int64_t to, std::int64_t bytes);
  void zero();

  /// Keeps the memory alive, whichever buffer has it later.
  std::shared_ptr<const void> keep_alive();
  /// Whether another library has been shown the memory.
  bool is_shared() const { return sharing_ != Sharing::None; }
  /// Whether it may write there at any time.
  bool may_change() const {
    if (sharing_ == Sharing::Borrowed) return !is_abandoned_ || !is_abandoned_() || owner_.use_count() > 1;
    return sharing_ == Sharing::Lent && owner_.use_count() > 1;
  }
  /// For borrowed memory: `test` says whether its owner can no longer reach it.
  void set_abandonment_test(std::function<bool()> test) { is_abandoned_ = std::move(test); }
  void set_sharing(Sharing sharing) {
    sharing_ = sharing;
    note_write();
  }

  /// What matmuls keep of the contents, under the tables' lock; see cpu/packed_weights.h.
  std::shared_ptr<PackedCopies>& packed_copies() { return packed_copies_; }
  /// Whoever overwrites memory that a core may have read says so. `copy_from` and `zero` do.
  void note_write() {
    if (packed_copies_) packed_copies_ = nullptr;
  }

  /// Notes the run that computes the contents.
  void set_origin(RunNumber run) { origin_ = run; }
  /// Whether that run, or one that it was queued behind, is known to have failed.
  bool is_void() const;

 private:
  std::byte* data_ = nullptr;
  std::int64_t size_ = 0;
  RunNumber origin_ = 0;
  Device device_;
  Sharing sharing_ = Sharing::None;
  bool is_pooled_ = true;
  /// If set, it frees the memory, and this buffer does not.
  std::shared_ptr<const void> owner_;
  std::function<bool()> is_abandoned_;
  std::shared_ptr<PackedCopies> packed_copies_;
};

/// Memory that only grows, for the thread that made it to reuse from call to call. What it outgrows goes back to the
/// system.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  /// At least `bytes`, aligned to 64. Growing loses the contents.
  std::byte* reserve(std::int64_t bytes) {
    if (bytes > capacity_) grow(bytes);
    return data_;
  }
  void release() noexcept;
  /// Releases every one that the calling thread has made.
  static void release_all() noexcept;

 private:
  void grow(std::int64_t bytes);

  std::byte* data_ = nullptr;
  std::int64_t capacity_ = 0;
  /// Under WARMFUSE_GUARD_PAGES this has the memory. The capacity is then 0, so each new size gets a block of its own.
  std::unique_ptr<GuardedBlock> guarded_;
  Scratch* older_;
};

// The pool behind the CPU's buffers.
std::byte* acquire_block(std::int64_t bytes);
void recycle_block(std::byte* block, std::int64_t bytes);

struct MemoryUsage {
  std::int64_t in_use = 0;  ///< In live buffers and scratch memory.
  std::int64_t idle = 0;    ///< Kept by the pool.
};
MemoryUsage memory_usage();

/// Returns the pool's idle blocks to the system.
void release_idle_memory();

}  // namespace warmfuse::exec
