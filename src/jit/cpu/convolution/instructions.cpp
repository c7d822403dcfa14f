#include "jit/cpu/convolution/instructions.h"

#include "jit/memory.h"

namespace warmfuse::exec::cpu {

Address convolution::shared_memory(std::int64_t bytes) {
  thread_local Scratch scratch;
  return address_of(scratch.reserve(bytes));
}

Address convolution::task_memory(std::int64_t bytes) {
  thread_local Scratch scratch;
  return address_of(scratch.reserve(bytes));
}

std::unique_ptr<Instruction> convolution_instruction(const Context& context, ir::Id id) {
  using namespace convolution;
  const Problem problem = Problem::of(context, id);
  const bool for_weight = context.program[id].op == ir::Op::ConvolutionWeight;
  if (suits_depthwise(problem)) return (for_weight ? depthwise_sums : depthwise_product)(context.kernels, problem);
  if (suits_winograd(problem)) return (for_weight ? winograd_sums : winograd_product)(context.kernels, problem);
  return (for_weight ? patch_sums : patch_product)(context.kernels, problem);
}

}  // namespace warmfuse::exec::cpu
