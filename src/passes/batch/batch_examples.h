#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/program.h"
#include "passes/batch/feed.h"

namespace warmfuse::passes {

/// What became of a recorded program's ops. Sources, and views that only name a run of elements, do not count.
struct BatchReport {
  /// Ops that are in no batch, and are alike.
  struct Left {
    ir::Op op;
    ir::Label module;
    std::string_view reason;
    std::int64_t count;
  };
  std::int64_t ops = 0;
  /// An op that is left counts as one.
  std::int64_t batches = 0;
  /// Why the program stays as it was recorded; empty if it does not.
  std::string_view refusal;
  /// The most frequent first, without those that a step has once anyway, such as an optimizer's.
  std::vector<Left> left;
};

struct BatchedProgram {
  ir::Program program;
  InputFeed feed;
};

/// A shorter program is not looked at.
inline constexpr ir::Id min_batched_nodes = 64;

/// Turns the nodes that do the same to different examples into one. Runs before all other passes. Outputs, updates and
/// gradient sources keep their order, and the feed gives the inputs. Empty if that would gain too little.
std::optional<BatchedProgram> batch_examples(const ir::Program& recorded, BatchReport* report = nullptr);

}  // namespace warmfuse::passes
