#pragma once

#include <memory>
#include <vector>

#include "jit/cuda/lowering.h"
#include "jit/description.h"
#include "jit/executable.h"

namespace warmfuse::exec::cuda {

/// The launches of one task, or of a wave of them.
struct Stretch {
  std::size_t end;
  std::vector<Description> tasks;
  ir::Role role = ir::Role::Optimizer;
};

/// Launches for each task or wave, and for the late copies.
Built lower_tasks(Gpu& gpu, const Planned& planned);

/// Takes the launches of `lowering`, to queue them one by one or as a graph. It may request one more kernel.
std::unique_ptr<Executable> make_executable(Lowering& lowering, const MemoryPlan& plan, std::vector<Stretch> stretches);

}  // namespace warmfuse::exec::cuda
