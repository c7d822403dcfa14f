#pragma once

#include <memory>
#include <vector>

#include "codegen/chain.h"
#include "codegen/schedule.h"
#include "codegen/task.h"
#include "ir/program.h"

namespace warmfuse::passes {

/// What the passes make of a program: tasks in the order in which they run. It can be moved, but not copied, as its
/// parts point into each other.
struct Work {
  std::unique_ptr<const ir::Program> program;
  codegen::Schedule schedule;
  /// Of a scan's body: the inputs that all turns share.
  std::vector<ir::Id> shared_inputs = {};
  std::vector<codegen::Chain> chains = {};
  std::vector<codegen::Task> tasks = {};
};

}  // namespace warmfuse::passes
