#pragma once

#include <vector>

#include "ir/builder.h"

// The gradient of a buffer that Puts write is gathered by Puts too, so that a chain of writes and reads costs its
// slices in the backward as it does in the forward.
namespace warmfuse::ir {

/// The gradient of what some views show of a value.
struct BufferPart {
  /// From the last that is taken to the first.
  std::vector<Id> views;
  Value grad;
};

/// The views that can be undone, and that lead back to a Put through others like them.
PerNode<bool> views_of_buffers(const Program& program);

/// `sum`, which is the gradient of `value` so far or empty, with each part added in its place.
Value add_parts(Value value, Value sum, std::vector<BufferPart>& parts);

}  // namespace warmfuse::ir
