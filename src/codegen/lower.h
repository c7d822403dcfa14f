#pragma once

#include "codegen/loop_builder.h"
#include "codegen/schedule.h"

namespace warmfuse::codegen {

/// Turns a group into a loop. For a matmul it is the epilogue, which has no stores if there is none.
Loop lower(const ir::Program& program, const Schedule& schedule, const Group& group);

/// The column sums of a matmul's operand, seen with the inner dimension as its rows.
Loop lower_operand_sum(const ir::Program& program, const Placement& placement, ir::Id matmul, const OperandSum& sum);

}  // namespace warmfuse::codegen
