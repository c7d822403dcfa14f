#pragma once

#include "ir/builder.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse::ops {

/// The losses themselves, their mean or their sum.
ir::Value reduce_losses(ir::Value losses, Reduction reduction);

}  // namespace warmfuse::ops
