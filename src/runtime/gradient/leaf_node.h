#pragma once

#include "runtime/tensor/tensor_impl.h"

// The node that ends a backward pass at a leaf, by adding to its gradient.
namespace warmfuse::runtime {

/// Gives a leaf the history that adds each gradient to its `grad()`, or takes that away.
void set_collects_gradient(const std::shared_ptr<detail::TensorImpl>& leaf, bool collects);
/// Tells the history of a leaf that it is on another device now.
void note_device(const detail::TensorImpl& leaf);

}  // namespace warmfuse::runtime
