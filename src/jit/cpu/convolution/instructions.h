#pragma once

#include <memory>

#include "jit/cpu/convolution/geometry.h"
#include "jit/cpu/instructions.h"

namespace warmfuse::exec::cpu {

/// Any of the three ops of ir/convolution.h, in float32 or float64. The image and the output are dense. How the sums
/// are cut depends on the shapes alone, so the bits are the same for any number of threads.
std::unique_ptr<Instruction> convolution_instruction(const Context& context, ir::Id id);

namespace convolution {

/// The calling thread's memory for what all tasks of an instruction share, and for one task. All convolutions use the
/// same two blocks, so a network needs only as much as its largest does.
Address shared_memory(std::int64_t bytes);
Address task_memory(std::int64_t bytes);

template <template <class> class Made>
std::unique_ptr<Instruction> in_dtype(KernelBatch& kernels, const Problem& problem) {
  if (problem.dtype == DType::Float64) return std::make_unique<Made<double>>(kernels, problem);
  return std::make_unique<Made<float>>(kernels, problem);
}

/// Matmuls of patches, which are copied together a block at a time: for an output or an image, and for a weight.
std::unique_ptr<Instruction> patch_product(KernelBatch& kernels, const Problem& problem);
std::unique_ptr<Instruction> patch_sums(KernelBatch& kernels, const Problem& problem);
/// The same two with fewer multiplications, for kernels of 3 by 3. The choice depends on the weight and not on the
/// image.
bool suits_winograd(const Problem& problem);
std::unique_ptr<Instruction> winograd_product(KernelBatch& kernels, const Problem& problem);
std::unique_ptr<Instruction> winograd_sums(KernelBatch& kernels, const Problem& problem);
/// The same two with a channel in each lane of a vector, for groups of 1, 2, 4 or 8 channels.
bool suits_depthwise(const Problem& problem);
std::unique_ptr<Instruction> depthwise_product(KernelBatch& kernels, const Problem& problem);
std::unique_ptr<Instruction> depthwise_sums(KernelBatch& kernels, const Problem& problem);

}  // namespace convolution
}  // namespace warmfuse::exec::cpu
