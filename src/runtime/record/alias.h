#pragma once

#include <string_view>

#include "runtime/tensor/tensor_impl.h"

// Tensors that share a storage. These work with or without an open recording.
namespace warmfuse::runtime {

/// What `step` shows of `x`. Gradients pass through it if they are on.
Tensor view_of(std::string_view op, const Tensor& x, const ViewOp& step);
/// Whether PyTorch's `reshape` would give a view, and not a copy.
bool reshapes_in_place(const Tensor& x, const Shape& shape);
/// Whether both are views that show the same elements of one base.
bool is_same_view(const Tensor& a, const Tensor& b);
/// Makes a new tensor count as contiguous, whatever its operands were.
Tensor as_contiguous(Tensor fresh);

/// All of the storage of `x`, without a history.
Tensor whole_of(const Tensor& x);
/// What `x` shows of its storage, of `copy`, which is a new tensor with the values of `whole_of(x)`.
Tensor view_like(const Tensor& x, const Tensor& copy);

/// Has a tensor show other elements. Its views stay where they are.
void move_to(TensorImpl& tensor, StoragePtr storage, View view);

/// The present values of `x`, which later writes to it leave alone. A write to the result goes on to `x`.
Tensor snapshot_of(const Tensor& x);
/// `x.detach()`, or a copy if that could not be written, or only as a snapshot can.
Tensor data_to_adopt(const Tensor& x);

}  // namespace warmfuse::runtime
