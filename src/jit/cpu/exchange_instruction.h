#pragma once

#include <memory>

#include "jit/instruction.h"

namespace warmfuse::exec::cpu {

struct Context;

/// Starts an exchange, or awaits one.
std::unique_ptr<Instruction> collective_instruction(const Context& context, ir::Id id);
/// Waits for the exchanges that this thread has started and not awaited.
void finish_exchanges();

}  // namespace warmfuse::exec::cpu
