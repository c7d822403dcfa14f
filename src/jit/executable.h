#pragma once

#include <memory>
#include <span>
#include <vector>

#include "jit/memory.h"
#include "jit/memory_plan.h"
#include "support/element.h"

namespace warmfuse::exec {

/// What a core is made of, and what making it took.
struct CoreReport {
  std::int64_t instructions = 0;
  std::int64_t matmuls = 0;
  std::int64_t workspace_bytes = 0;
  /// The memory that the core keeps alive, counting shared machine code in full.
  std::int64_t bytes = 0;
  std::int64_t kernels_compiled = 0;
  std::int64_t kernels_loaded = 0;
};

/// A back end's part of a core: its instructions, in order.
class Executable {
 public:
  Executable() = default;
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  /// Fills the entries of `frame` that come before the inputs, and runs or queues the instructions.
  virtual RunNumber run(std::span<Address> frame, std::span<const Bits> scalars) const = 0;
};

/// What a back end makes of a scheduled program.
struct Built {
  std::unique_ptr<const Executable> executable;
  std::vector<std::int64_t> result_bytes;
  std::vector<OutputView> outputs;
  /// Its `bytes` are those of the machine code alone.
  CoreReport report;
};

}  // namespace warmfuse::exec
