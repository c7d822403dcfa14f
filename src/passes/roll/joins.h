#pragma once

#include <span>
#include <vector>

#include "ir/builder.h"
#include "support/function_ref.h"

namespace warmfuse::passes::roll {

/// Fewer parts that give the same concatenation along `axis`: evenly spaced slices of one value, and reshapes of those,
/// become one view of that value. It goes round no node that `is_observed`.
std::vector<ir::Value> merge_slices(std::span<const ir::Value> parts, std::int64_t axis,
                                    FunctionRef<bool(ir::Id)> is_observed);

}  // namespace warmfuse::passes::roll
