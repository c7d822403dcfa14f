#pragma once

#include <map>
#include <vector>

#include "codegen/task.h"
#include "jit/instruction.h"
#include "passes/work.h"

namespace warmfuse::exec {

using codegen::Task;

/// Where an output is found after a run: a view of an input or of a result buffer.
struct OutputView {
  bool of_input = false;
  int index = 0;
  std::int64_t byte_offset = 0;
  DType dtype = DType::Float32;
  Shape shape;
  Shape strides;
};

/// An update that could not be computed in place, and is copied after the last task.
struct LateCopy {
  Place from;
  Place to;
  std::int64_t bytes = 0;
};

struct MemoryPlan {
  Places places;
  std::int64_t workspace_bytes = 0;
  /// For each Scan: from this offset on, the workspace is free while it runs.
  std::map<ir::Id, std::int64_t> free_during_scan;
  /// The sizes of the buffers that a caller allocates for each run.
  std::vector<std::int64_t> result_bytes;
  std::vector<OutputView> outputs;
  std::vector<LateCopy> late_copies;
  /// The tasks that would copy memory onto itself, in order.
  std::vector<int> idle_tasks;
  /// So many tasks come before the first that overwrites an input or exchanges with another rank.
  int undoable_tasks = 0;
  /// With `PlanOptions::separate`, the sizes of the temporaries, whose slots follow the results'.
  std::vector<std::int64_t> temporary_bytes;
};

struct PlanOptions {
  std::int64_t alignment = 64;
  /// Whether only a loop with no reduction may write an update in place, as only its stores can be held back.
  bool gated = false;
  /// Whether each temporary is moved out of the workspace to a buffer of its own, so that a stray access can be seen.
  bool separate = false;
  /// Whether a small update early in the forward, as of a counter or a running mean, is copied into place at the end.
  /// That is cheap, and the run can be given up for longer.
  bool interruptible = false;
};

/// Gives every stored value its place. Workspace is reused after its last reader. An update is written in place
/// only after every check and every other reader of the old value, so a failed run changes no input. A chain's
/// tasks run interleaved, and its passing values get no place.
MemoryPlan plan_memory(const passes::Work& work, const PlanOptions& options);

}  // namespace warmfuse::exec
