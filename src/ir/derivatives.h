#pragma once

#include <cstddef>

#include "ir/builder.h"

namespace warmfuse::ir {

/// The gradient that `result` passes to its operand number `operand`, given its own gradient `grad`.
/// Slices are left to `differentiate`, which gathers all slices of a value into one concatenation. So are
/// concatenations and scans, whose operands' gradients it finds all at once.
Value derivative(Value result, std::size_t operand, Value grad);

}  // namespace warmfuse::ir
