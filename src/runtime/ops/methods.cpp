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

Tensor Tensor::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
  return warmfuse::narrow(*this, dim, start, length);
}
Tensor Tensor::unflatten(std::int64_t dim, const Shape& sizes) const { return warmfuse::unflatten(*this, dim, sizes); }
Tensor Tensor::movedim(const Dims& source, const Dims& destination) const {
  return warmfuse::movedim(*this, source, destination);
}
Tensor Tensor::diagonal(std::int64_t offset, std::int64_t dim1, std::int64_t dim2) const {
  return warmfuse::diagonal(*this, offset, dim1, dim2);
}
Tensor Tensor::repeat(const Shape& repeats) const { return warmfuse::repeat(*this, repeats); }
Tensor Tensor::repeat_interleave(std::int64_t repeats, std::int64_t dim) const {
  return warmfuse::repeat_interleave(*this, repeats, dim);
}
Tensor Tensor::flip(const Dims& dims) const { return warmfuse::flip(*this, dims); }
Tensor Tensor::roll(std::int64_t shift, std::int64_t dim) const { return warmfuse::roll(*this, shift, dim); }
Tensor Tensor::tril(std::int64_t offset) const { return warmfuse::tril(*this, offset); }
Tensor Tensor::triu(std::int64_t offset) const { return warmfuse::triu(*this, offset); }
Tensor Tensor::abs() const { return warmfuse::abs(*this); }
Tensor Tensor::neg() const { return warmfuse::neg(*this); }
Tensor Tensor::sign() const { return warmfuse::sign(*this); }
Tensor Tensor::floor() const { return warmfuse::floor(*this); }
Tensor Tensor::ceil() const { return warmfuse::ceil(*this); }
Tensor Tensor::round() const { return warmfuse::round(*this); }
Tensor Tensor::reciprocal() const { return warmfuse::reciprocal(*this); }
Tensor Tensor::sqrt() const { return warmfuse::sqrt(*this); }
Tensor Tensor::rsqrt() const { return warmfuse::rsqrt(*this); }
Tensor Tensor::exp() const { return warmfuse::exp(*this); }
Tensor Tensor::log() const { return warmfuse::log(*this); }
Tensor Tensor::log1p() const { return warmfuse::log1p(*this); }
Tensor Tensor::sin() const { return warmfuse::sin(*this); }
Tensor Tensor::cos() const { return warmfuse::cos(*this); }
Tensor Tensor::tanh() const { return warmfuse::tanh(*this); }
Tensor Tensor::sigmoid() const { return warmfuse::sigmoid(*this); }
Tensor Tensor::erf() const { return warmfuse::erf(*this); }
Tensor Tensor::relu() const { return warmfuse::relu(*this); }
Tensor Tensor::isnan() const { return warmfuse::isnan(*this); }
Tensor Tensor::isfinite() const { return warmfuse::isfinite(*this); }
Tensor Tensor::logical_not() const { return warmfuse::logical_not(*this); }
Tensor Tensor::nonzero() const { return warmfuse::nonzero(*this); }
Tensor Tensor::max() const { return warmfuse::max(*this); }
Tensor Tensor::min() const { return warmfuse::min(*this); }
Tensor Tensor::add(const Operand& other) const { return warmfuse::add(*this, other); }
Tensor Tensor::sub(const Operand& other) const { return warmfuse::sub(*this, other); }
Tensor Tensor::mul(const Operand& other) const { return warmfuse::mul(*this, other); }
Tensor Tensor::div(const Operand& other) const { return warmfuse::div(*this, other); }
Tensor Tensor::pow(const Operand& other) const { return warmfuse::pow(*this, other); }
Tensor Tensor::maximum(const Operand& other) const { return warmfuse::maximum(*this, other); }
Tensor Tensor::minimum(const Operand& other) const { return warmfuse::minimum(*this, other); }
Tensor Tensor::eq(const Operand& other) const { return warmfuse::eq(*this, other); }
Tensor Tensor::ne(const Operand& other) const { return warmfuse::ne(*this, other); }
Tensor Tensor::lt(const Operand& other) const { return warmfuse::lt(*this, other); }
Tensor Tensor::le(const Operand& other) const { return warmfuse::le(*this, other); }
Tensor Tensor::gt(const Operand& other) const { return warmfuse::gt(*this, other); }
Tensor Tensor::ge(const Operand& other) const { return warmfuse::ge(*this, other); }
Tensor Tensor::clamp(const std::optional<Operand>& min, const std::optional<Operand>& max) const {
  return warmfuse::clamp(*this, min, max);
}
Tensor Tensor::clamp_min(const Operand& min) const { return warmfuse::clamp_min(*this, min); }
Tensor Tensor::clamp_max(const Operand& max) const { return warmfuse::clamp_max(*this, max); }
Tensor Tensor::masked_fill(const Tensor& mask, const Operand& value) const {
  return warmfuse::masked_fill(*this, mask, value);
}
Tensor Tensor::masked_select(const Tensor& mask) const { return warmfuse::masked_select(*this, mask); }
Tensor Tensor::matmul(const Tensor& other) const { return warmfuse::matmul(*this, other); }
Tensor Tensor::mm(const Tensor& other) const { return warmfuse::mm(*this, other); }
Tensor Tensor::bmm(const Tensor& other) const { return warmfuse::bmm(*this, other); }
Tensor Tensor::dot(const Tensor& other) const { return warmfuse::dot(*this, other); }
Tensor Tensor::softmax(std::int64_t dim) const { return warmfuse::softmax(*this, dim); }
Tensor Tensor::log_softmax(std::int64_t dim) const { return warmfuse::log_softmax(*this, dim); }
Tensor Tensor::cumsum(std::int64_t dim) const { return warmfuse::cumsum(*this, dim); }
Tensor Tensor::cumprod(std::int64_t dim) const { return warmfuse::cumprod(*this, dim); }
Tensor Tensor::prod(const Dims& dims, bool keepdim) const { return warmfuse::prod(*this, dims, keepdim); }
Tensor Tensor::amax(const Dims& dims, bool keepdim) const { return warmfuse::amax(*this, dims, keepdim); }
Tensor Tensor::amin(const Dims& dims, bool keepdim) const { return warmfuse::amin(*this, dims, keepdim); }
Tensor Tensor::logsumexp(const Dims& dims, bool keepdim) const { return warmfuse::logsumexp(*this, dims, keepdim); }
Tensor Tensor::any(const Dims& dims, bool keepdim) const { return warmfuse::any(*this, dims, keepdim); }
Tensor Tensor::all(const Dims& dims, bool keepdim) const { return warmfuse::all(*this, dims, keepdim); }
Tensor Tensor::var(const Dims& dims, double correction, bool keepdim) const {
  return warmfuse::var(*this, dims, correction, keepdim);
}
Tensor Tensor::std(const Dims& dims, double correction, bool keepdim) const {
  return warmfuse::std(*this, dims, correction, keepdim);
}
Tensor Tensor::norm(double p, const Dims& dims, bool keepdim) const { return warmfuse::norm(*this, p, dims, keepdim); }
Tensor Tensor::argmax(std::optional<std::int64_t> dim, bool keepdim) const {
  return warmfuse::argmax(*this, dim, keepdim);
}
Tensor Tensor::argmin(std::optional<std::int64_t> dim, bool keepdim) const {
  return warmfuse::argmin(*this, dim, keepdim);
}
ValuesAndIndices Tensor::max(std::int64_t dim, bool keepdim) const { return warmfuse::max(*this, dim, keepdim); }
ValuesAndIndices Tensor::min(std::int64_t dim, bool keepdim) const { return warmfuse::min(*this, dim, keepdim); }
ValuesAndIndices Tensor::sort(std::int64_t dim, bool descending) const {
  return warmfuse::sort(*this, dim, descending);
}
Tensor Tensor::argsort(std::int64_t dim, bool descending) const { return warmfuse::argsort(*this, dim, descending); }
ValuesAndIndices Tensor::topk(std::int64_t k, std::int64_t dim, bool largest) const {
  return warmfuse::topk(*this, k, dim, largest);
}
Tensor Tensor::gather(std::int64_t dim, const Tensor& index) const { return warmfuse::gather(*this, dim, index); }
Tensor Tensor::index_select(std::int64_t dim, const Tensor& index) const {
  return warmfuse::index_select(*this, dim, index);
}
Tensor Tensor::scatter(std::int64_t dim, const Tensor& index, const Operand& source) const {
  return warmfuse::scatter(*this, dim, index, source);
}
Tensor Tensor::scatter_add(std::int64_t dim, const Tensor& index, const Tensor& source) const {
  return warmfuse::scatter_add(*this, dim, index, source);
}
Tensor Tensor::index_add(std::int64_t dim, const Tensor& index, const Tensor& source) const {
  return warmfuse::index_add(*this, dim, index, source);
}

Tensor Tensor::view_as(const Tensor& other) const { return view(other.shape()); }
Tensor Tensor::reshape_as(const Tensor& other) const { return reshape(other.shape()); }
Tensor Tensor::expand_as(const Tensor& other) const { return expand(other.shape()); }
Tensor Tensor::type_as(const Tensor& other) const { return to(other.dtype()).to(other.device()); }

}  // namespace warmfuse
