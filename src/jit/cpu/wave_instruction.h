#pragma once

#include <memory>
#include <span>
#include <vector>

#include "codegen/chain.h"
#include "jit/instruction.h"
#include "jit/task.h"

namespace warmfuse::exec::cpu {

/// If the optimizer reads its gradients from flat buffers, makes waves of its small loops, which then join up.
void fuse_flat_updates(const ir::Program& program, const codegen::Schedule& schedule,
                       std::span<const codegen::Chain> chains, std::vector<Task>& tasks);

/// One parallel loop over instructions that are each too small for one.
std::unique_ptr<Instruction> wave_instruction(std::vector<std::unique_ptr<Instruction>> members);

}  // namespace warmfuse::exec::cpu
