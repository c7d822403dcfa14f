#pragma once

#include <memory>

#include "jit/instruction.h"
#include "jit/memory.h"
#include "warmfuse/dtype.h"
#include "warmfuse/shape.h"

namespace warmfuse::runtime {

/// Elements in memory. Whoever holds an Array sees the same values for ever: before a pinned tensor is
/// overwritten, the buffer that others share is swapped for a copy.
struct Array {
  DType dtype = DType::Float32;
  Shape shape = {};
  Shape strides = {};
  std::shared_ptr<exec::Buffer> buffer = {};
  std::int64_t byte_offset = 0;

  /// Dense and uninitialised.
  static Array allocate(DType dtype, const Shape& shape);

  std::byte* data() const { return buffer->data() + byte_offset; }
  std::int64_t bytes() const { return shape.numel() * size_of(dtype); }
  bool is_dense() const;
};

}  // namespace warmfuse::runtime
