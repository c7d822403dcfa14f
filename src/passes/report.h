#pragma once

#include <span>
#include <string_view>

#include "codegen/schedule.h"
#include "passes/batch/batch_examples.h"
#include "passes/roll/roll_loops.h"

// What batching, rolling and the fusion passes say under WARMFUSE_LOG=passes.
namespace warmfuse::passes {

/// One line on the match that ends at node `id`.
void report_fused(std::string_view pass, const ir::Program& program, ir::Id id, std::string_view what);
void report_refused(std::string_view pass, const ir::Program& program, ir::Id id, std::string_view reason);

/// To the trace too: how many ops became how many, and the most frequent of those that stayed alone.
void report_batches(const BatchReport& report);

/// To the trace too: each long loop, and why it stays as it is if it does.
void report_loops(std::span<const LoopReport> loops);

/// What each matmul's instruction took in, and why each elementwise op or reduction that reads its values stayed out.
void report_epilogues(const ir::Program& program, const codegen::Schedule& schedule);

}  // namespace warmfuse::passes
