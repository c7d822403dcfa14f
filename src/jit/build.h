#pragma once

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "jit/backend.h"
#include "jit/executable.h"
#include "jit/kernel_cache.h"
#include "jit/memory_plan.h"
#include "passes/pipeline.h"

namespace warmfuse::exec {

/// An estimate, for the cache's bound: an instruction with a handful of operands.
inline constexpr std::int64_t instruction_bytes = 1024;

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

/// What a program becomes.
struct Built {
  std::unique_ptr<const Executable> executable;
  CoreReport report;
  std::vector<std::int64_t> result_bytes = {};
  std::vector<OutputView> outputs = {};
};

/// What all the programs of one core are built with.
struct Building {
  const Backend& backend;
  passes::PassMask disabled;
  KernelBatch& kernels;
  /// The bodies of scans, so that equal ones are built once.
  mutable std::unordered_map<cache::Key, std::shared_ptr<const Built>, cache::KeyHash> turns = {};
};

/// What a back end makes instructions of.
struct Planned {
  const Building& building;
  const passes::Work& work;
  const MemoryPlan& plan;
};

/// Runs the passes, plans the memory, and has the back end make the instructions. They can run once the kernels have
/// been loaded, so the report has nothing on those. A back end may call it for a program inside the one that it lowers.
/// The body of a scan comes with `shared_inputs`, as for `passes::schedule`.
Built build(const Building& building, ir::Program program, std::optional<std::span<const int>> shared_inputs = {});

}  // namespace warmfuse::exec
