#pragma once

#include <string_view>

// The parts of an attention kernel that are the same for every form. emit_attention.cpp declares the constants that
// they use, and the steps around the softmax.
namespace warmfuse::codegen::cuda::attention_source {

/// Operands and tiles.
extern const std::string_view memory;
/// The two products of a warp, `by_rows` and `by_columns`: on tensor cores, and with plain FMAs.
extern const std::string_view tensor_core_products;
extern const std::string_view plain_products;
/// `attend`, the body of the kernel.
extern const std::string_view passes;

}  // namespace warmfuse::codegen::cuda::attention_source
