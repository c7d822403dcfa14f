#pragma once

#include <memory>
#include <span>

#include "jit/backend.h"
#include "jit/instruction.h"
#include "jit/memory.h"
#include "warmfuse/device.h"
#include "warmfuse/dtype.h"
#include "warmfuse/shape.h"

namespace warmfuse::runtime {

/// Elements in memory. Whoever holds an Array sees the same values for ever: before a pinned storage is
/// overwritten, the buffer that others share is swapped for a copy. Only another library's writes show.
struct Array {
  DType dtype = DType::Float32;
  /// Whether parts of the buffer have been overwritten, so that more may be.
  bool is_patchwork = false;
  Device device = {};
  /// The group whose other ranks have other parts of this value, or 0; see distributed/splits.h.
  int split = 0;
  Shape shape = {};
  Shape strides = {};
  std::shared_ptr<exec::Buffer> buffer = {};
  std::int64_t byte_offset = 0;

  /// Dense and uninitialised.
  static Array allocate(DType dtype, const Shape& shape, Device device = {});

  std::byte* data() const { return buffer->data() + byte_offset; }
  std::int64_t bytes() const { return shape.numel() * size_of(dtype); }
  bool is_dense() const;
  /// Whether each dimension steps over all the finer ones, so that no two elements have one address.
  bool elements_are_apart() const;
  /// The memory from its lowest element to its highest.
  std::span<const std::byte> extent() const;
  /// Whether it has the layout and the extent's bytes of `other`. Both are on the CPU.
  bool is_copy_of(const Array& other) const;

  /// A copy with the same strides in a new buffer, whose first element is aligned as a core's inputs must be.
  Array copy_to(Device target) const;
  /// A dense copy on the same device.
  Array dense_copy() const;
  /// This array if a core on `target` can read it as it is, or else a copy.
  Array on(Device target) const { return suits(target) ? *this : copy_to(target); }
  bool suits(Device target) const {
    return device == target && (byte_offset & (exec::backend_of(target).input_alignment - 1)) == 0;
  }
  /// Overwrites this dense array with another of its size, on any device.
  void overwrite_with(const Array& source) const;
  /// The same for any two layouts and alignments on the CPU.
  void overwrite_elements(const Array& source) const;
  /// Throws if a failure on a GPU has voided the elements.
  void check_computed() const;
};

}  // namespace warmfuse::runtime
