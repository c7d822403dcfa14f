#include "warmfuse/tensor.h"

#include "runtime/tensor/tensor_impl.h"
#include "support/error.h"

namespace warmfuse {

using runtime::impl_of;

detail::TensorImpl& runtime::impl_of(std::string_view op, const Tensor& tensor) {
  if (!tensor.defined()) fail("{}: the tensor is undefined", op);
  return *tensor.impl();
}

DType Tensor::dtype() const { return impl_of("dtype", *this).dtype(); }

const Shape& Tensor::shape() const { return impl_of("shape", *this).shape(); }

std::int64_t Tensor::size(std::int64_t dim) const {
  const Shape& sizes = impl_of("size", *this).shape();
  if (dim < -sizes.size() || dim >= sizes.size()) fail("size: dimension {} is out of range for {}", dim, sizes);
  return sizes[dim < 0 ? dim + sizes.size() : dim];
}

Device Tensor::device() const { return impl_of("device", *this).device(); }

bool Tensor::requires_grad() const { return impl_of("requires_grad", *this).requires_grad(); }

bool Tensor::is_leaf() const { return !requires_grad() || impl_->edge.is_leaf(); }

}  // namespace warmfuse
