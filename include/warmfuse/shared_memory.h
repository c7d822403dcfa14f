#pragma once

#include <memory>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Exchanging tensors with other libraries without copies, as DLPack does.
//
// A tensor that shares its memory keeps its address: its in-place ops write there, and it and its views see what the
// other side writes. A backward pass uses the values that its forward saw.
//
// On a GPU, each exchange orders the two libraries' streams at that moment. To see a later write, exchange again.
namespace warmfuse {

/// Elements in a device's memory: element `i` is `dot(i, strides)` elements from `data`.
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
  /// Whose memory it is.
  Device device = {};
  /// On a GPU: the `cudaStream_t` whose work so far writes the elements. Without one, all of the GPU's is waited for.
  std::optional<void*> stream = {};
};

/// Whether `from_memory` can take `memory`: its address is a multiple of the size of an element.
bool can_share(const SharedMemory& memory);
/// A tensor in `memory`. It refuses in-place ops if that is read-only, if elements overlap, or if it is on a GPU and
/// not contiguous.
Tensor from_memory(const SharedMemory& memory);
/// A dense copy of `memory`, which may lie at any address, on the default device.
Tensor copy_from_memory(const SharedMemory& memory);

/// The memory of `tensor`. It first gets memory of its own, if other values have the same or its elements run
/// backwards. It is read-only where a write could not take effect: for a view that repeats elements or that strides
/// cannot express, and for an entry of a `state_dict()`.
///
/// On a GPU, later work on `stream` sees the elements. The call waits if no stream is given, or if queued work checks
/// an index; a bad one is then thrown here.
SharedMemory share_memory(const Tensor& tensor, std::optional<void*> stream = {});

}  // namespace warmfuse

#pragma GCC visibility pop
