#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/program.h"

namespace warmfuse::passes::roll {

/// A shorter loop is quick to compile as it is, and gains more from what fuses across its turns.
inline constexpr int min_turns = 64;

/// The roots of gradients that reach a node, one bit each. A root is a Backward marker or a tracked output.
using Reach = std::uint64_t;

/// A recorded program as a row of **steps**: the nodes that are needed, without the sources.
struct Sequence {
  struct Facts {
    Reach reach = 0;
    /// By steps, outputs and updates.
    int uses = 0;
    /// Among the steps, if it is one.
    int position = -1;
    /// Autograd knows it by its identity, so it must stay a node, and all its users must read that.
    bool is_observed = false;
  };

  ir::PerNode<Facts> facts;
  std::vector<ir::Id> steps;
  /// Per step. Two steps of one form do the same to operands of the same types, and to the same weights. They have as
  /// many uses, and the same gradients reach them. Only where a Slice or a Put starts may differ.
  std::vector<int> forms;
  /// The bits of the tracked outputs.
  Reach outputs = 0;
};

/// Empty if the program has more roots of gradients than a `Reach` has bits.
std::optional<Sequence> sequence_of(const ir::Program& program);

/// The live nodes, and those that a call or a backward pass counts on: inputs, markers and the sources of gradients.
ir::PerNode<bool> needed_nodes(const ir::Program& program);

/// The steps in [first, end), whose forms repeat after `period`.
struct Repeat {
  int first;
  int end;
  int period;
};

/// Those of at least `min_turns` periods, in the order in which they are found. They may overlap.
std::vector<Repeat> repeats_in(const std::vector<int>& forms);

}  // namespace warmfuse::passes::roll
