#pragma once

#include <string_view>

#include "codegen/schedule.h"
#include "passes/batch/batch_examples.h"

// What batching and the fusion passes say under WARMFUSE_LOG=passes.
namespace warmfuse::passes {

/// One line on the match that ends at node `id`.
void report_fused(std::string_view pass, const ir::Program& program, ir::Id id, std::string_view what);
void report_refused(std::string_view pass, const ir::Program& program, ir::Id id, std::string_view reason);

/// To the trace too: how many ops became how many, and the most frequent of those that stayed alone.
void report_batches(const BatchReport& report);

/// What each matmul's instruction took in, and why each elementwise op or reduction that reads its values stayed out.
void report_epilogues(const ir::Program& program, const codegen::Schedule& schedule);

}  // namespace warmfuse::passes
