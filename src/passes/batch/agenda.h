#pragma once

#include <span>
#include <vector>

#include "passes/batch/survey.h"

namespace warmfuse::passes::batch {

/// The batches of a program, in an order in which they can run.
///
/// A **site** stands for a place in the user's code, and is inferred from the program. An op with a weight starts a
/// site, and any other continues that of its latest operand. So the gates of a cell stay apart, and each one's rows
/// stay in the order of the cell's matmul. Sites that depend on each other form a loop. The loops run one after the
/// other, and each **sweeps** over its sites until their nodes are done; a batch is what one sweep finds ready at one
/// site.
struct Agenda {
  struct Batch {
    int site;
    int first;
    int count;
  };
  std::vector<Batch> batches;
  /// Those of each batch are in the order of the recording.
  std::vector<ir::Id> all_members;

  std::span<const ir::Id> members(const Batch& batch) const {
    return std::span(all_members).subspan(batch.first, batch.count);
  }
};

Agenda make_agenda(const Survey& survey);

}  // namespace warmfuse::passes::batch
