#pragma once

#include "warmfuse/tensor.h"

// The two ends of a model-parallel block. Each is the other's derivative.
namespace warmfuse {

/// Names a set of ranks. A process runs alone, so each set has one rank and both ops return their operand's values.
struct Communicator {
  int id = 0;
};

/// `x`, which is equal on all ranks. Its gradient is summed over them.
Tensor replicate(const Tensor& x, Communicator communicator = {});
/// The sum of `x` over the ranks. Its gradient passes back as it is.
Tensor all_reduce(const Tensor& x, Communicator communicator = {});

}  // namespace warmfuse
