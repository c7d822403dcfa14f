#pragma once

#include <span>
#include <vector>

#include "ir/program.h"

// How a program that is run now and differentiated later is cut into a forward and a backward program.
// It has no markers.
namespace warmfuse::ir {

/// The nodes at which gradients leave a program: tracked, with no tracked operand. In order.
std::vector<Id> gradient_sources(const Program& program);

/// What a forward run has to keep, whichever gradients are later supplied and wanted.
struct BackwardNeeds {
  struct Output {
    int position;  ///< Among the program's outputs.

    /// Whether a gradient can reach it from another output.
    bool feeds_another;
  };
  /// The tracked outputs. They are distinct nodes, in ascending order.
  std::vector<Output> outputs;
  std::vector<Id> sources;
  /// Per source: whether any output's gradient reaches it.
  std::vector<bool> reached;
  /// The inputs from which the derivative can be computed afresh.
  std::vector<Id> inputs;
  /// The computed values that the backward program reads.
  std::vector<Id> saved;
  /// Those of them that come from a snapshot, and so cannot be computed afresh.
  std::vector<Id> unrepeatable;
};
BackwardNeeds backward_needs(const Program& forward);

/// One backward pass through a program.
struct BackwardRequest {
  struct Seed {
    Id output;
    Shape strides;
    bool tracked;
    bool whole;  ///< As in ir::Seed.
  };
  std::vector<Seed> seeds;
  std::vector<Id> wanted;
  /// Whether the saved values are at hand; else the forward is computed again from the inputs.
  bool use_saved = true;
  /// Whether the result will be differentiated in turn. It then reads only the unrepeatable saved values.
  bool create_graph = false;
};

struct BackwardProgram {
  Program program;
  /// Per input of `program`: the forward node that it is, or the forward's size plus the index of a seed.
  std::vector<Id> inputs;
  /// Likewise for its gradient sources. The forward's tracked outputs are among them, so that the history of a
  /// gradient passes through those, as it would from one eager op to the next. So are unrepeatable values.
  std::vector<Id> sources;
  /// Per wanted node: the position of its gradient among the outputs, or -1 if it has none.
  std::vector<int> gradients;
  /// Per tracked output of the forward: whether this pass uses up a part of its graph.
  std::vector<bool> spends;
  /// For a recorded program: the positions, in order, of the outputs that only give a tensor its history.
  std::vector<int> history_only = {};
  /// Whether it is a batched program, or a derivative of one.
  bool is_batched = false;
};
BackwardProgram backward_program(const Program& forward, const BackwardNeeds& needs, const BackwardRequest& request);

}  // namespace warmfuse::ir
