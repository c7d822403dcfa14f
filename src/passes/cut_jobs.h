#pragma once

#include <vector>

#include "ir/program.h"

namespace warmfuse::passes {

/// The chunk of a node that was recorded outside any chunk's scope.
inline constexpr std::int16_t no_chunk = -1;

/// Gives each node a chunk no earlier than its operands'. One that has none by that rule goes with its first user.
/// Runs before any other pass.
ir::Program assign_chunks(ir::Program program);

/// The nodes of one role and chunk, as a program.
struct Job {
  ir::Program program;
  /// What its inputs and outputs are in the whole program: an Input, a value that crosses a cut, or an output.
  std::vector<ir::Id> inputs;
  std::vector<ir::Id> outputs;
};

/// Cuts an optimised program that has no updates into the forwards of chunks 0, 1 ..., and then their backwards from
/// the last to the first. Only whole buffers cross a cut: each job makes its own views and constants.
std::vector<Job> cut_jobs(const ir::Program& optimised, int chunks);

}  // namespace warmfuse::passes
