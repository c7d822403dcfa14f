#pragma once

#include <string_view>

#include "ir/builder.h"

// What `matmul` shares with its kin. `op` opens messages.
namespace warmfuse::ops {

/// Throws unless both have one numeric dtype.
void check_factors(std::string_view op, ir::Value a, ir::Value b);
/// Multiplies stacks of matrices whose inner sizes agree. The result is widened.
ir::Value multiply(std::string_view op, ir::Value a, ir::Value b);

}  // namespace warmfuse::ops
