#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "jit/cpu/tiles.h"
#include "jit/memory.h"
#include "support/function_ref.h"

// A matmul of a few dozen rows spends much of its time on packing its weight. So a weight that stays as it is keeps a
// packed copy. That belongs to the weight's buffer, which drops it when it is written, lent or freed.
namespace warmfuse::exec::cpu {

/// Until its end, tells this thread's instructions which inputs they may keep packed.
class SteadyInputs {
 public:
  /// `buffer_at` gives the buffer that holds an address, if that is an input's which the run does not write.
  explicit SteadyInputs(FunctionRef<Buffer*(Address)> buffer_at)
      : buffer_at_(buffer_at), outer_(std::exchange(current, this)) {}
  SteadyInputs(const SteadyInputs&) = delete;
  SteadyInputs& operator=(const SteadyInputs&) = delete;
  ~SteadyInputs() { current = outer_; }

  /// Null if there is none.
  static Buffer* find(Address address) { return current != nullptr ? current->buffer_at_(address) : nullptr; }

 private:
  static constinit inline thread_local const SteadyInputs* current = nullptr;
  FunctionRef<Buffer*(Address)> buffer_at_;
  const SteadyInputs* outer_;
};

/// Whether a product would save enough to be worth the memory.
bool is_worth_keeping_packed(std::int64_t rows, std::int64_t columns, std::int64_t depth);

/// All of `weight` in panels. Null for its first uses, if it is no steady input, and if the bound is reached.
std::shared_ptr<const Buffer> packed_weight(const Packer& packer, const Matrix& weight, std::int64_t depth,
                                            std::int64_t columns);

/// What all packed copies take.
std::int64_t packed_weight_bytes();

}  // namespace warmfuse::exec::cpu
