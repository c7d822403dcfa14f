#pragma once

#include <vector>

#include "ir/builder.h"
#include "ir/gradient_path.h"

// The gradient of a buffer that Puts write is gathered by Puts too, so that a chain of writes and reads costs its
// slices in the backward as it does in the forward.
namespace warmfuse::ir {

/// The gradient of what some views show of a value.
struct BufferPart {
  /// From the last that is taken to the first.
  std::vector<Id> views;
  Value grad;
};

/// For each node of the path, whether it is a view that can be undone, and leads back to a Put through others like it.
std::vector<bool> views_of_buffers(const Program& program, const GradientPath& path);

/// `sum`, which is the gradient of `value` so far or empty, with each part added in its place.
Value add_parts(Value value, Value sum, std::vector<BufferPart>& parts);

}  // namespace warmfuse::ir
