#pragma once

#include "runtime/record/recorder.h"

// How tensors become values of the open recording. For the files that read, write and alias them.
namespace warmfuse::runtime {

/// Throws, naming `op`, if the tensor is undefined, has no value, or belongs to another thread's recording.
TensorImpl& usable(std::string_view op, const Tensor& tensor);
/// And if a listener to its storage refuses.
TensorImpl& readable(std::string_view op, const Tensor& tensor);

/// Notes that the segment uses the tensor. The result is valid until the next call.
Binding& binding_of(Recording& r, const TensorPtr& tensor);
/// `value_of`, for a tensor that is usable and is no operand.
ir::Value bound_value(Recording& r, const TensorPtr& tensor);
/// The Input node that has the old value of a storage in use.
ir::Id old_value(Recording& r, const Storage& storage);
/// All of a storage in use, as it is now. The value may be tracked, for whichever tensor.
ir::Value whole_value(Recording& r, Storage& storage);

/// Notes that `tensor` was made in this segment.
void adopt(Recording& r, const TensorPtr& tensor);
/// `value`, on a node that no tensor's history has yet, as each has a gradient of its own.
ir::Value own_node(Recording& r, ir::Value value);
/// Makes a value from `own_node` the history of `tensor`, whose elements it is. An untracked one leaves it none.
void set_history(Recording& r, const TensorPtr& tensor, ir::Value value);

}  // namespace warmfuse::runtime
