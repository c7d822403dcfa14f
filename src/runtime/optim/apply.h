#pragma once

#include "runtime/gradient.h"
#include "support/function_ref.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

/// An optimizer's update of one entry from a dense gradient.
using Rule = FunctionRef<void(const Entry& entry, const Tensor& grad)>;

/// Applies `rule` to as much of `entry` as `gradient` is about: all of it, some rows, or all if a flag is set.
void apply_update(std::string_view op, const Entry& entry, const runtime::HeldGradient& gradient, Rule rule);

}  // namespace warmfuse::optim
