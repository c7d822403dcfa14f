#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "jit/cuda/libraries.h"
#include "jit/instruction.h"

namespace warmfuse::exec::cuda {

/// A ring of pinned memory through which the host's data passes, so that a copy neither waits for the stream nor
/// depends on the caller's memory. Its GPU must be in use.
class Staging {
 public:
  explicit Staging(const std::atomic<CUstream>& stream) : stream_(stream) {}

  /// Waits only if the stream is a whole ring behind.
  void upload(Address to, const std::byte* from, std::int64_t bytes);

  struct Download {
    std::byte* to;
    Address from;
    std::int64_t bytes;
  };
  /// Makes both copies, of which the second is small, and leaves the stream idle.
  void download(const Download& data, const Download& extra);

 private:
  static constexpr std::int64_t slot_bytes = std::int64_t{4} << 20;
  struct Slot {
    std::byte* memory = nullptr;
    CUevent drained = nullptr;
  };

  std::byte* take(std::int64_t bytes);

  const std::atomic<CUstream>& stream_;
  std::array<Slot, 4> slots_;
  std::size_t current_ = 0;
  std::int64_t used_ = 0;
};

}  // namespace warmfuse::exec::cuda
