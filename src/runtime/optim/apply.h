#pragma once

#include "runtime/gradient/gradient.h"
#include "support/function_ref.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

/// An optimizer's update of one state from a dense gradient.
using Rule = FunctionRef<void(const ParameterState& state, const Tensor& grad)>;

/// Applies `rule` to as much of `state` as `gradient` is about: all of it, some rows, or all if a flag is set. If
/// there is a `condition`, which is a 0-d bool on any device, nothing changes unless that holds. If the state is
/// sharded, a rule that `is_elementwise` gets this rank's rows, and any other all of them.
void apply_update(std::string_view op, const ParameterState& state, const runtime::HeldGradient& gradient,
                  const Tensor* condition, Rule rule, bool is_elementwise);

}  // namespace warmfuse::optim
