#include "warmfuse/ops.h"

namespace warmfuse {

Tensor Tensor::to(DType dtype) const { return warmfuse::to(*this, dtype); }
Tensor Tensor::clone() const { return warmfuse::clone(*this); }
Tensor Tensor::contiguous() const { return warmfuse::contiguous(*this); }
Tensor Tensor::reshape(const Shape& shape) const { return warmfuse::reshape(*this, shape); }
Tensor Tensor::view(const Shape& shape) const { return warmfuse::view(*this, shape); }
Tensor Tensor::squeeze(const Dims& dims) const { return warmfuse::squeeze(*this, dims); }
Tensor Tensor::unsqueeze(std::int64_t dim) const { return warmfuse::unsqueeze(*this, dim); }
Tensor Tensor::permute(const Shape& dims) const { return warmfuse::permute(*this, dims); }
Tensor Tensor::transpose(std::int64_t dim0, std::int64_t dim1) const { return warmfuse::transpose(*this, dim0, dim1); }
Tensor Tensor::t() const { return warmfuse::t(*this); }
Tensor Tensor::expand(const Shape& shape) const { return warmfuse::expand(*this, shape); }
Tensor Tensor::select(std::int64_t dim, std::int64_t index) const { return warmfuse::select(*this, dim, index); }
Tensor Tensor::operator[](std::int64_t index) const { return warmfuse::select(*this, 0, index); }
Tensors Tensor::split(std::int64_t size, std::int64_t dim) const { return warmfuse::split(*this, size, dim); }
Tensors Tensor::chunk(std::int64_t chunks, std::int64_t dim) const { return warmfuse::chunk(*this, chunks, dim); }
Tensors Tensor::unbind(std::int64_t dim) const { return warmfuse::unbind(*this, dim); }
Tensor Tensor::sum(const Dims& dims, bool keepdim) const { return warmfuse::sum(*this, dims, keepdim); }
Tensor Tensor::mean(const Dims& dims, bool keepdim) const { return warmfuse::mean(*this, dims, keepdim); }
Tensor Tensor::square() const { return warmfuse::square(*this); }

Tensor Tensor::flatten(std::int64_t start_dim, std::int64_t end_dim) const {
  return warmfuse::flatten(*this, start_dim, end_dim);
}

Tensor Tensor::slice(std::int64_t dim, std::int64_t start, std::int64_t end, std::int64_t step) const {
  return warmfuse::slice(*this, dim, start, end, step);
}

}  // namespace warmfuse
