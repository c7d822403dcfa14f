#include "runtime/array.h"

#include <algorithm>

#include "ir/layout.h"

namespace warmfuse::runtime {

Array Array::allocate(DType dtype, const Shape& shape) {
  Array array{.dtype = dtype, .shape = shape, .strides = ir::dense_strides(shape)};
  array.buffer = std::make_shared<exec::Buffer>(std::max<std::int64_t>(array.bytes(), 1));
  return array;
}

bool Array::is_dense() const { return ir::is_dense(shape, strides); }

}  // namespace warmfuse::runtime
