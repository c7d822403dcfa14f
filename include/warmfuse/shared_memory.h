#pragma once

#include <memory>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Exchanging tensors with other libraries without copies, as DLPack does. Only the CPU's memory can be shared.
//
// A tensor that shares its memory is pinned: its in-place ops write there, and it sees what the other side writes.
// Those writes are outside the promise that views and saved values do not change.
namespace warmfuse {

/// Elements in the CPU's memory: element `i` is `dot(i, strides)` elements from `data`.
struct SharedMemory {
  /// The first element.
  void* data = nullptr;
  /// The type of the elements.
  DType dtype = DType::Float32;
  /// The size of each dimension.
  Shape shape = {};
  /// In elements, one per dimension.
  Shape strides = {};
  /// Whether the elements may not be written.
  bool read_only = false;
  /// Keeps the memory alive. Any thread may be the last to let go of it.
  std::shared_ptr<const void> owner = {};
};

/// Whether `from_memory` can take `memory`: its address is a multiple of the size of an element.
bool can_share(const SharedMemory& memory);
/// A tensor in `memory`. It refuses in-place ops if that is read-only, or if elements overlap.
Tensor from_memory(const SharedMemory& memory);
/// A dense copy of `memory`, which may lie at any address, on the default device.
Tensor copy_from_memory(const SharedMemory& memory);

/// The memory of `tensor`, which is read-only for a view. Any other tensor first gets memory of its own, if other
/// values have the same or its elements overlap or run backwards.
SharedMemory share_memory(const Tensor& tensor);

}  // namespace warmfuse

#pragma GCC visibility pop
