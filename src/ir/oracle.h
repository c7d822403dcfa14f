#pragma once

#include <span>
#include <vector>

#include "ir/program.h"
#include "support/element.h"

// A slow scalar interpreter that shares no code with the emitters: the reference for tests and WARMFUSE_CHECK.
namespace warmfuse::ir {

/// A node's elements in row-major order.
using Elements = std::vector<Bits>;

/// Computes every node of a program without markers. `inputs` holds the address of each Input's first element,
/// and is only read. A failed Check throws.
PerNode<Elements> evaluate(const Program& program, std::span<const void* const> inputs, std::span<const Bits> scalars);

/// The reference formula of an elementwise op. `operand` is the dtype of the last operand.
Bits evaluate_element(Op op, DType result, DType operand, std::span<const Bits> operands);

}  // namespace warmfuse::ir
