#pragma once

#include "tools/profile/report.h"

namespace warmfuse::tools {

/// If the trace has exchanges, says which rank keeps the others waiting, and how much of the exchanges compute hides.
void report_ranks(const Trace& trace, Report& report);

}  // namespace warmfuse::tools
