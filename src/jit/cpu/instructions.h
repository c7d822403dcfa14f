#pragma once

#include <memory>

#include "codegen/lower.h"
#include "jit/cpu/kernel_cache.h"
#include "jit/instruction.h"

namespace warmfuse::exec::cpu {

/// What is known while a core's instructions are made.
struct Context {
  const ir::Program& program;
  const codegen::Schedule& schedule;
  const Places& places;
  KernelBatch& kernels;

  Place place_of(const ir::Layout& layout) const {
    if (layout.base == ir::no_id) return {};  // The instruction's own memory.
    return places[layout.base] + layout.offset * size_of(program[layout.base].dtype);
  }
};

std::unique_ptr<Instruction> loop_instruction(const Context& context, const codegen::Loop& loop);
std::unique_ptr<Instruction> matmul_instruction(const Context& context, ir::Id matmul, const codegen::Loop& epilogue);

std::unique_ptr<Instruction> attention_instruction(const Context& context, ir::Id region, const codegen::Loop& tile);

/// Scans, sorts and checks are serial along their axis, and run as plain C++.
std::unique_ptr<Instruction> host_instruction(const Context& context, ir::Id id);

}  // namespace warmfuse::exec::cpu
