#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/program.h"
#include "passes/batch/feed.h"

namespace warmfuse::passes {

/// What became of a long loop.
struct LoopReport {
  ir::Label module;
  int turns;
  /// In each turn.
  int ops;
  /// Why it stays as it was recorded; empty if it does not.
  std::string_view refusal;
};

struct RolledProgram {
  ir::Program program;
  /// Unset if it takes the recorded program's inputs.
  std::optional<InputFeed> feed;
};

/// Whether a program has enough matmuls for a long loop.
bool may_have_loops(const ir::Program& recorded);

/// Turns each long run of equal turns into a Scan. Runs before any differentiation. Outputs, updates and gradient
/// sources keep their order. Empty if there is no such loop, or none that would gain.
std::optional<RolledProgram> roll_loops(const ir::Program& recorded, std::vector<LoopReport>& report);

}  // namespace warmfuse::passes
