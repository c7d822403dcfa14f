#pragma once

#include <span>

#include "jit/instruction.h"
#include "jit/memory.h"
#include "support/element.h"

namespace warmfuse::exec {

/// Where runs get their workspace.
class Allocator {
 public:
  /// At least `bytes`, aligned as the device's plans assume. It is the run's own until the run's work has been done or
  /// queued.
  virtual Address workspace(std::int64_t bytes) = 0;

 protected:
  ~Allocator() = default;
};

/// What a run takes from its surroundings. A back end has one of its own, and a caller may bring another.
struct RunContext {
  /// Where the work is queued, as a CUstream. The CPU has none.
  void* stream = nullptr;
  Allocator* allocator = nullptr;
  /// Where queued work notes a failed check. While that is set, no update is stored. The CPU has none, and throws.
  Address error_word = 0;
};

/// A program's instructions, in order. Many threads may run it at once.
class Executable {
 public:
  Executable() = default;
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  /// A whole run: fills the entries of `frame` that come before the inputs, and then executes or replays.
  virtual RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const = 0;

  /// Only runs or queues the instructions, untraced, so an instruction of a run that is under way may call it. `frame`
  /// is complete: it has that run's scalar table, and the start of a workspace of the size that the report gives.
  virtual void execute(Frame frame, const RunContext& context) const = 0;

  /// What tuning has added to the workspace of a whole run since the report was made.
  virtual std::int64_t added_workspace_bytes() const { return 0; }
};

}  // namespace warmfuse::exec
