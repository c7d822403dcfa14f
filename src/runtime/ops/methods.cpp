#include <algorithm>
#include <vector>

#include "runtime/ops/common.h"
#include "warmfuse/ops.h"

namespace warmfuse {

using namespace ops;

namespace {

/// `source` converted to the dtype of `target`, and broadcast to `shape`.
Value replacement(std::string_view op, const Tensor& target, const Operand& source, const Shape& shape) {
  if (!source.is_tensor()) check_fits(op, source.scalar(), target.dtype());
  return operand_value(op, source, target.dtype(), shape);
}

void overwrite(std::string_view op, const Tensor& target, const Operand& source) {
  const Shape shape = shape_of(op, target);
  runtime::with_recording([&] { runtime::assign(op, target, replacement(op, target, source, shape)); });
}

void update(std::string_view op, const Tensor& target, const Operand& other,
            Tensor (*function)(const Operand&, const Operand&)) {
  const Operand self = target;
  if (join(op, {&self, &other}).shape != target.shape()) {
    fail("{}: cannot broadcast {} to {}", op, other.tensor().shape(), target.shape());
  }
  runtime::with_recording([&] {
    const Value result = value_of(op, function(self, other));
    if (category(result.dtype()) > category(target.dtype())) {
      fail("{}: cannot store a result of {} in {}", op, result.dtype(), target.dtype());
    }
    runtime::assign(op, target, cast(result, target.dtype()));
  });
}

}  // namespace

const Tensor& Tensor::copy_(const Tensor& source) const {
  overwrite("copy_", *this, source);
  return *this;
}

const Tensor& Tensor::fill_(Scalar value) const {
  overwrite("fill_", *this, value);
  return *this;
}

const Tensor& Tensor::zero_() const {
  overwrite("zero_", *this, 0);
  return *this;
}

const Tensor& Tensor::add_(const Operand& other) const {
  update("add_", *this, other, add);
  return *this;
}

const Tensor& Tensor::sub_(const Operand& other) const {
  update("sub_", *this, other, sub);
  return *this;
}

const Tensor& Tensor::mul_(const Operand& other) const {
  update("mul_", *this, other, mul);
  return *this;
}

const Tensor& Tensor::div_(const Operand& other) const {
  update("div_", *this, other, div);
  return *this;
}

const Tensor& Tensor::assign_slice_(std::int64_t dim, std::int64_t start, std::int64_t end,
                                    const Operand& value) const {
  constexpr std::string_view op = "assign_slice_";
  runtime::with_recording([&] {
    const Value old = value_of(op, *this);
    const Shape whole = old.shape();
    const std::int64_t axis = axis_of(op, whole, dim);
    const std::int64_t first = clip_bound(start, whole[axis]);
    const std::int64_t last = std::max(clip_bound(end, whole[axis]), first);
    std::vector<Value> parts;
    if (first > 0) parts.push_back(ir::slice(old, axis, 0, first));
    parts.push_back(replacement(op, *this, value, whole.with(axis, last - first)));
    if (last < whole[axis]) parts.push_back(ir::slice(old, axis, last, whole[axis] - last));
    runtime::assign(op, *this, concat(parts, axis));
  });
  return *this;
}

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
