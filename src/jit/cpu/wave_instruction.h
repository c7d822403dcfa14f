#pragma once

#include <memory>
#include <vector>

#include "jit/instruction.h"

namespace warmfuse::exec::cpu {

/// One parallel loop over instructions that are each too small for one.
std::unique_ptr<Instruction> wave_instruction(std::vector<std::unique_ptr<Instruction>> members);

}  // namespace warmfuse::exec::cpu
