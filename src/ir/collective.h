#pragma once

#include "ir/builder.h"

// Ops between ranks. One rule gives their derivatives: a value that is equal on all ranks counts once, and has its
// whole gradient on each. Replicate marks where the ranks begin to use such a value differently.
namespace warmfuse::ir {

/// A Replicate or an exchange.
Value collective(Op op, Value x, attr::Ranks ranks);
Value collective_derivative(Value result, Value grad);

bool has_exchange(const Program& program);

}  // namespace warmfuse::ir
