#pragma once

#include <memory>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Exchanging tensors with other libraries without copies, as DLPack does. Only the CPU's memory can be shared.
//
// A tensor that shares its memory keeps its address: its in-place ops write there, and it and its views see what the
// other side writes. A backward pass uses the values that its forward saw.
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

/// The memory of `tensor`. It first gets memory of its own, if other values have the same or its elements run
/// backwards. It is read-only where a write could not take effect: for a view that repeats elements or that strides
/// cannot express, and for an entry of a `state_dict()`.
SharedMemory share_memory(const Tensor& tensor);

}  // namespace warmfuse

#pragma GCC visibility pop
