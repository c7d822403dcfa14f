#include "runtime/ops/common.h"
#include "runtime/ops/draws.h"
#include "runtime/record/alias.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"

namespace warmfuse {

using namespace ops;

namespace {

void overwrite(std::string_view op, const Tensor& target, const Operand& source) {
  const Shape shape = shape_of(op, target);
  if (!source.is_tensor()) check_fits(op, source.scalar(), target.dtype());
  runtime::with_recording([&] { runtime::assign(op, target, operand_value(op, source, target.dtype(), shape)); });
}

const Tensor& unary_update(std::string_view op, const Tensor& target, Tensor (*function)(const Tensor&)) {
  return update(op, target, [&] { return function(target); });
}

const Tensor& binary_update(std::string_view op, const Tensor& target, const Operand& other,
                            Tensor (*function)(const Operand&, const Operand&)) {
  const Operand self = target;
  if (join(op, {&self, &other}).shape != target.shape())
    fail("{}: cannot broadcast {} to {}", op, other.tensor().shape(), target.shape());
  return update(op, target, [&] { return function(self, other); });
}

/// A draw by a function that would write with gradients off.
Tensor drawn_like(std::string_view op, const Tensor& target, decltype(fill_normally)& draw, double first,
                  double second) {
  Tensor values = zeros_like(target);
  draw(op, values, first, second);
  return values;
}

}  // namespace

const Tensor& ops::update(std::string_view op, const Tensor& target, FunctionRef<Tensor()> body) {
  runtime::with_recording([&] {
    runtime::prepare_write(op, target);
    const Value result = value_of(op, body());
    if (result.shape() != target.shape() || category(result.dtype()) > category(target.dtype())) {
      fail("{}: cannot store a result of {}{} in {}{}", op, result.dtype(), result.shape(), target.dtype(),
           target.shape());
    }
    runtime::assign(op, target, cast(result, target.dtype()));
  });
  return target;
}

const Tensor& Tensor::copy_(const Tensor& source) const {
  // Python's `x[i] += y` ends with such a copy.
  if (!defined() || !source.defined() || !runtime::is_same_view(*this, source)) overwrite("copy_", *this, source);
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

const Tensor& Tensor::assign_slice_(std::int64_t dim, std::int64_t start, std::int64_t end,
                                    const Operand& value) const {
  constexpr std::string_view op = "assign_slice_";
  const std::int64_t axis = axis_of(op, shape_of(op, *this), dim);
  runtime::with_recording([&] { overwrite(op, slice(axis, start, end), value); });
  return *this;
}

const Tensor& Tensor::add_(const Operand& other) const { return binary_update("add_", *this, other, warmfuse::add); }
const Tensor& Tensor::sub_(const Operand& other) const { return binary_update("sub_", *this, other, warmfuse::sub); }
const Tensor& Tensor::mul_(const Operand& other) const { return binary_update("mul_", *this, other, warmfuse::mul); }
const Tensor& Tensor::div_(const Operand& other) const { return binary_update("div_", *this, other, warmfuse::div); }
const Tensor& Tensor::pow_(const Operand& other) const { return binary_update("pow_", *this, other, warmfuse::pow); }
const Tensor& Tensor::remainder_(const Operand& other) const {
  return binary_update("remainder_", *this, other, remainder);
}

const Tensor& Tensor::abs_() const { return unary_update("abs_", *this, warmfuse::abs); }
const Tensor& Tensor::neg_() const { return unary_update("neg_", *this, warmfuse::neg); }
const Tensor& Tensor::square_() const { return unary_update("square_", *this, warmfuse::square); }
const Tensor& Tensor::sign_() const { return unary_update("sign_", *this, warmfuse::sign); }
const Tensor& Tensor::floor_() const { return unary_update("floor_", *this, warmfuse::floor); }
const Tensor& Tensor::ceil_() const { return unary_update("ceil_", *this, warmfuse::ceil); }
const Tensor& Tensor::round_() const { return unary_update("round_", *this, warmfuse::round); }
const Tensor& Tensor::trunc_() const { return unary_update("trunc_", *this, warmfuse::trunc); }
const Tensor& Tensor::reciprocal_() const { return unary_update("reciprocal_", *this, warmfuse::reciprocal); }
const Tensor& Tensor::sqrt_() const { return unary_update("sqrt_", *this, warmfuse::sqrt); }
const Tensor& Tensor::rsqrt_() const { return unary_update("rsqrt_", *this, warmfuse::rsqrt); }
const Tensor& Tensor::exp_() const { return unary_update("exp_", *this, warmfuse::exp); }
const Tensor& Tensor::expm1_() const { return unary_update("expm1_", *this, warmfuse::expm1); }
const Tensor& Tensor::log_() const { return unary_update("log_", *this, warmfuse::log); }
const Tensor& Tensor::log1p_() const { return unary_update("log1p_", *this, warmfuse::log1p); }
const Tensor& Tensor::sin_() const { return unary_update("sin_", *this, warmfuse::sin); }
const Tensor& Tensor::cos_() const { return unary_update("cos_", *this, warmfuse::cos); }
const Tensor& Tensor::tanh_() const { return unary_update("tanh_", *this, warmfuse::tanh); }
const Tensor& Tensor::sigmoid_() const { return unary_update("sigmoid_", *this, warmfuse::sigmoid); }
const Tensor& Tensor::erf_() const { return unary_update("erf_", *this, warmfuse::erf); }
const Tensor& Tensor::relu_() const { return unary_update("relu_", *this, warmfuse::relu); }

const Tensor& Tensor::clamp_(const std::optional<Operand>& min, const std::optional<Operand>& max) const {
  return update("clamp_", *this, [&] { return warmfuse::clamp(*this, min, max); });
}

const Tensor& Tensor::clamp_min_(const Operand& min) const {
  return update("clamp_min_", *this, [&] { return warmfuse::clamp_min(*this, min); });
}

const Tensor& Tensor::clamp_max_(const Operand& max) const {
  return update("clamp_max_", *this, [&] { return warmfuse::clamp_max(*this, max); });
}

const Tensor& Tensor::lerp_(const Tensor& end, const Operand& weight) const {
  return update("lerp_", *this, [&] { return lerp(*this, end, weight); });
}

const Tensor& Tensor::masked_fill_(const Tensor& mask, const Operand& value) const {
  return update("masked_fill_", *this, [&] { return warmfuse::masked_fill(*this, mask, value); });
}

const Tensor& Tensor::addcmul_(const Tensor& a, const Tensor& b, Scalar value) const {
  return update("addcmul_", *this, [&] { return addcmul(*this, a, b, value); });
}

const Tensor& Tensor::addcdiv_(const Tensor& a, const Tensor& b, Scalar value) const {
  return update("addcdiv_", *this, [&] { return addcdiv(*this, a, b, value); });
}

const Tensor& Tensor::scatter_add_(std::int64_t dim, const Tensor& index, const Tensor& source) const {
  return update("scatter_add_", *this, [&] { return warmfuse::scatter_add(*this, dim, index, source); });
}

const Tensor& Tensor::index_add_(std::int64_t dim, const Tensor& index, const Tensor& source) const {
  return update("index_add_", *this, [&] { return warmfuse::index_add(*this, dim, index, source); });
}

const Tensor& Tensor::scatter_(std::int64_t dim, const Tensor& index, const Operand& source) const {
  return update("scatter_", *this, [&] { return scatter(dim, index, source); });
}

const Tensor& Tensor::index_fill_(std::int64_t dim, const Tensor& index, const Operand& value) const {
  return update("index_fill_", *this, [&] { return index_fill(*this, dim, index, value); });
}

const Tensor& Tensor::masked_scatter_(const Tensor& mask, const Tensor& source) const {
  return update("masked_scatter_", *this, [&] { return masked_scatter(*this, mask, source); });
}

const Tensor& Tensor::bernoulli_(const Operand& p) const {
  const DeviceScope beside(device());
  return update("bernoulli_", *this, [&] {
    const Tensor chances = p.is_tensor() ? p.tensor().detach() : full({}, p.scalar(), DType::Float64);
    return bernoulli(chances.expand(shape())).to(dtype());
  });
}

const Tensor& Tensor::exponential_(double rate) const {
  if (!(rate > 0)) fail("exponential_: the rate {} must be positive", rate);
  if (!is_floating(dtype())) fail("exponential_: needs a floating-point tensor, got {}{}", dtype(), shape());
  return update("exponential_", *this, [&] {
    // Never 0, as Gumbel noise is the logarithm of this.
    const Tensor uniform = rand_like(*this, widened(dtype())).clamp_min(finfo(widened(dtype())).eps / 4);
    return ((-uniform).log1p() / -rate).clamp_min(finfo(dtype()).tiny * finfo(dtype()).eps);
  });
}

const Tensor& Tensor::uniform_(double low, double high) const {
  return update("uniform_", *this, [&] { return drawn_like("uniform_", *this, fill_uniformly, low, high); });
}

const Tensor& Tensor::normal_(double mean, double stddev) const {
  return update("normal_", *this, [&] { return drawn_like("normal_", *this, fill_normally, mean, stddev); });
}

}  // namespace warmfuse
