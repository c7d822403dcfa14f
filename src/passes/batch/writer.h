#pragma once

#include "passes/batch/agenda.h"
#include "passes/batch/batch_examples.h"

namespace warmfuse::passes::batch {

/// Makes each batch of the agenda a few nodes of a new program.
BatchedProgram write_batches(const ir::Program& recorded, const Survey& survey, const Agenda& agenda);

}  // namespace warmfuse::passes::batch
