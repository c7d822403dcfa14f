#pragma once

#include <span>

#include "warmfuse/ops/collective.h"

// What the stages of a pipeline copy to each other. Every rank of the group calls these.
namespace warmfuse::runtime {

struct Staged {
  Tensor parameter;
  int stage = 0;
};

/// Gives every rank each parameter as its stage has it. So it does with their optimizers' state, unless the stages'
/// optimizers hold different parameters.
void share_from_stages(std::span<const Staged> parameters, const ProcessGroup& group);

/// Stages that draw their batches must draw the same. So one whose seed is not the first stage's takes that generator.
void share_generator(const ProcessGroup& group);

}  // namespace warmfuse::runtime
