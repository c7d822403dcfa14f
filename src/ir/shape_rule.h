#pragma once

#include "ir/program.h"

namespace warmfuse::ir {

struct ValueType {
  DType dtype = DType::Float32;
  Shape shape = {};
};

/// The dtype in which sums and composites of `dtype` are computed.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

/// The part of the rule for the elementwise ops but Cast, which have the shape of their operands. It is inline because
/// most recorded nodes need no more.
inline DType elementwise_dtype(Op op, DType last_operand) { return is_comparison(op) ? DType::Bool : last_operand; }

/// The shape rule: what `op` gives for valid operands, which are nodes of `program`. Some ops leave a part to whoever
/// adds the node, such as a Cast's dtype, a Reshape's shape or a Slice's length. That part comes from `stated`.
ValueType result_type(const Program& program, Op op, const IdList& inputs, const Attributes& attrs,
                      const ValueType& stated = {});

}  // namespace warmfuse::ir
