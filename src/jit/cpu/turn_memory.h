#pragma once

#include <unordered_map>
#include <utility>

#include "jit/instruction.h"
#include "jit/memory.h"

namespace warmfuse::exec::cpu {

/// What the instructions of a scan's body keep from turn to turn. It lasts for one run of the scan.
class TurnMemory {
 public:
  TurnMemory() : outer_(std::exchange(current, this)) {}
  TurnMemory(const TurnMemory&) = delete;
  TurnMemory& operator=(const TurnMemory&) = delete;
  ~TurnMemory() { current = outer_; }

  /// An instruction's own memory in this thread's innermost scan, and whether this is the first turn.
  static std::pair<Address, bool> of(const Instruction& owner, std::int64_t bytes) {
    const auto [entry, is_new] = current->buffers_.try_emplace(&owner, bytes);
    return {address_of(entry->second.data()), is_new};
  }

 private:
  static constinit inline thread_local TurnMemory* current = nullptr;
  TurnMemory* outer_;
  std::unordered_map<const Instruction*, Buffer> buffers_;
};

}  // namespace warmfuse::exec::cpu
