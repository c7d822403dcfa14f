#pragma once

#include "tools/profile/trace.h"
#include "tools/table.h"

// What becomes of each function's ops, on the way from recording to running.
namespace warmfuse::tools {

/// For the mean call of each function: its ops as recorded and as launched, and the time of each stage.
Table stages_by_function(const Trace& trace);

/// The ops that batching left by themselves, and the programs that it left alone, with its reasons.
Table not_batched(const Trace& trace);

}  // namespace warmfuse::tools
