#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/op.h"
#include "support/element.h"

// CUDA C++ for single elements. In registers a 16-bit real is a float that is rounded after each op.
namespace warmfuse::codegen::cuda {

/// The types and functions that the expressions below use. It includes nothing, so users need no toolkit headers.
std::string_view prelude();

std::string_view value_type(DType dtype);
std::string_view memory_type(DType dtype);
std::string from_memory(std::string_view element, DType dtype);
std::string to_memory(std::string_view value, DType dtype);

/// Written as its bits, so that it arrives exactly.
std::string literal(Bits bits, DType dtype);
/// `args` are names or calls. `operand` is the dtype of the last.
std::string elementwise(ir::Op op, DType result, DType operand, std::span<const std::string> args);

}  // namespace warmfuse::codegen::cuda
