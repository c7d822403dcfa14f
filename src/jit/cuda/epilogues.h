#pragma once

#include <cstdint>
#include <vector>

#include "codegen/loop_builder.h"

namespace warmfuse::exec::cuda {

enum class Activation : std::uint8_t { None, Relu, Gelu, ReluGradient, GeluGradient };

/// The part of an epilogue loop that cuBLASLt could compute: activation(product + bias + residual), or the product
/// through an activation's derivative. Step 0 of the loop is the product. Steps and operands are -1 where absent.
struct LibraryPart {
  int result = 0;  ///< The step whose value the library writes.
  Activation activation = Activation::None;
  int bias = -1;
  int residual = -1;
  /// The step for GELU's input, if the rest of the loop needs that too.
  int saved = -1;
  /// The operand that an activation's derivative reads.
  int input = -1;
};

/// The parts past which the rest of the loop does not need the product, the largest first. The last is the product.
/// Only where the result has 16 bits may a part skip roundings on the way to it.
std::vector<LibraryPart> library_parts(const codegen::Loop& epilogue, DType operand_dtype);

/// The steps that the stores need, if those in `given` are not computed.
std::vector<bool> needed_steps(const codegen::LoopKernel& kernel, const std::vector<int>& given);

}  // namespace warmfuse::exec::cuda
