#include "warmfuse/random.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>

#include "runtime/ops/common.h"

namespace warmfuse {

using namespace ops;

namespace {

void check_floating(std::string_view op, const Shape& shape, DType dtype) {
  check_shape(op, shape);
  if (!is_floating(dtype)) fail("{}: needs a floating-point dtype, got {}", op, dtype);
}

int significant_bits(DType floating) {
  if (is_half(floating)) return floating == DType::BFloat16 ? 8 : 11;
  return floating == DType::Float32 ? std::numeric_limits<float>::digits : std::numeric_limits<double>::digits;
}

/// Uniform int64 values in [0, 2^63).
Value random_integers(const Shape& shape) {
  const auto draw = [&](double range) { return cast(runtime::random_values(shape) * range, DType::Int64); };
  Value bits = draw(0x1p15);
  for (int i = 0; i < 2; ++i) {
    const Value shifted = bits * 0x1p24;
    bits = shifted + draw(0x1p24);
  }
  return bits;
}

/// The distance between the integers near `n` that `dtype` holds.
std::int64_t spacing_at(std::int64_t n, DType dtype) {
  if (!is_floating(dtype)) return 1;
  const auto width = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(n < 0 ? ~n : n)));
  return std::int64_t{1} << std::max(width - significant_bits(dtype), 0);
}

/// Inverts each row's cumulative distribution.
Value draw_with_replacement(Value weights, std::int64_t count) {
  const Shape shape = {weights.shape()[0], count, weights.shape()[1]};
  const Value cumulative = reshape(cumsum(weights, 1), shape.with(1, 1));
  const Value total = broadcast(slice(cumulative, 2, shape[2] - 1, 1), shape.with(2, 1));
  const Value point = broadcast(uniform_values(total.shape(), DType::Float64) * total, shape);
  return reduce(Op::Sum, cast(call(Op::LessEqual, broadcast(cumulative, shape), point), DType::Int64), {2});
}

/// Each element waits an exponential time at the rate of its weight, and the first to finish are drawn.
Value draw_without_replacement(Value weights, Value positive, std::int64_t count) {
  const Value wait = -call(Op::Log1p, -uniform_values(weights.shape(), DType::Float64)) / weights;
  // However long it waits, an element with some weight comes before one with none.
  const Value finite = call(Op::Minimum, wait, constant_like(wait, std::numeric_limits<double>::max()));
  return slice(argsort(select(positive, finite, constant_like(wait, infinity)), 1, false), 1, 0, count);
}

}  // namespace

Value ops::uniform_values(const Shape& shape, DType dtype) {
  const Value u = runtime::random_values(shape);
  // Rounding to nearest could reach 1, so a 16-bit dtype keeps only the bits that it can hold.
  if (is_half(dtype)) {
    const double levels = 1 << significant_bits(dtype);
    return cast(call(Op::Floor, u * levels) * (1 / levels), dtype);
  }
  if (dtype == DType::Float32) return u;
  const Value high = cast(u, dtype);
  return high + cast(runtime::random_values(shape), dtype) * 0x1p-24;
}

Value ops::normal_values(const Shape& shape, DType dtype) {
  // The Box-Muller transform.
  const Value radius = call(Op::Sqrt, call(Op::Log, 1.0 - uniform_values(shape, dtype)) * -2.0);
  return radius * call(Op::Cos, uniform_values(shape, dtype) * (2 * std::numbers::pi));
}

Tensor rand(const Shape& shape, DType dtype) {
  check_floating("rand", shape, dtype);
  return compute([&] { return uniform_values(shape, dtype); });
}

Tensor randn(const Shape& shape, DType dtype) {
  check_floating("randn", shape, dtype);
  return compute([&] { return cast(normal_values(shape, widened(dtype)), dtype); });
}

Tensor rand_like(const Tensor& like, std::optional<DType> dtype) {
  const Shape& shape = shape_of("rand_like", like);
  const DeviceScope beside(like.device());
  return rand(shape, dtype.value_or(like.dtype()));
}

Tensor randn_like(const Tensor& like, std::optional<DType> dtype) {
  const Shape& shape = shape_of("randn_like", like);
  const DeviceScope beside(like.device());
  return randn(shape, dtype.value_or(like.dtype()));
}

Tensor normal(const Operand& mean, const Operand& stddev) {
  const Joint joint = join("normal", {&mean, &stddev});
  const DType dtype = floating_or_default(joint.dtype);
  return compute([&] {
    const Value centre = operand_value("normal", mean, widened(dtype), joint.shape);
    const Value width = operand_value("normal", stddev, widened(dtype), joint.shape);
    require("normal: a standard deviation is negative or NaN", call(Op::LessEqual, zero_like(width), width));
    const Value drawn = centre + normal_values(joint.shape, widened(dtype)) * width;
    return cast(flat_in(drawn, detach(drawn)), dtype);
  });
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, DType dtype) {
  check_shape("randint", shape);
  if (low >= high) fail("randint: the range [{}, {}) is empty", low, high);
  if (std::int64_t range = 0; __builtin_sub_overflow(high, low, &range))
    fail("randint: the range [{}, {}) is too wide", low, high);
  if (dtype == DType::Bool && (low < 0 || high > 2)) fail("randint: [{}, {}) does not fit in bool", low, high);
  check_fits("randint", low, dtype);
  check_fits("randint", high - 1, dtype);
  check_finite("randint", static_cast<double>(low), dtype);
  check_finite("randint", static_cast<double>(high - 1), dtype);
  // The ends move inwards to integers that the dtype holds, so that rounding cannot leave the range.
  const std::int64_t last = (high - 1) & -spacing_at(high - 1, dtype);
  if (last < low) fail("randint: {} holds no integer in [{}, {})", dtype, low, high);
  const std::int64_t spacing = spacing_at(low, dtype);
  const std::int64_t first = (low + (spacing - 1)) & -spacing;
  return compute([&] {
    const Value bits = random_integers(shape);
    const Value offset = call(Op::Remainder, bits, scalar_like(bits, last - first + 1));
    return cast(offset + scalar_like(bits, first), dtype);
  });
}

Tensor randint(std::int64_t high, const Shape& shape, DType dtype) { return randint(0, high, shape, dtype); }

Tensor randperm(std::int64_t n) {
  check_shape("randperm", {n});
  return compute([&] { return argsort(random_integers({n}), 0, false); });
}

Tensor bernoulli(const Tensor& probabilities) {
  return map_floating("bernoulli", probabilities, [](Value p) {
    require("bernoulli: a probability is not between 0 and 1",
            ir::apply(Op::And, {call(Op::LessEqual, zero_like(p), p), call(Op::LessEqual, p, one_like(p))}));
    return call(Op::Less, uniform_values(p.shape(), p.dtype()), p);
  });
}

Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement) {
  return compute([&] {
    const Value given = floating_value("multinomial", weights);
    const Shape shape = given.shape();
    if (shape.empty() || shape.size() > 2 || shape.back() == 0) {
      fail("multinomial: the weights must be a vector or a matrix with at least one column, got {}", shape);
    }
    if (num_samples < 1 || (!replacement && num_samples > shape.back())) {
      fail("multinomial: cannot draw {} of {} {} replacement", num_samples, shape.back(),
           replacement ? "with" : "without");
    }
    const std::int64_t rows = shape.size() == 2 ? shape[0] : 1;
    check_shape("multinomial", {rows, num_samples, shape.back()});

    const Value w = reshape(cast(detach(given), DType::Float64), {rows, shape.back()});
    require("multinomial: a weight is negative, infinite or NaN",
            ir::apply(Op::And, {call(Op::LessEqual, zero_like(w), w), negation(is_infinite(w))}));
    const Value positive = call(Op::Less, zero_like(w), w);
    const Value choices = reduce(Op::Sum, cast(positive, DType::Int64), {1});
    require("multinomial: a row has too few positive weights",
            call(Op::LessEqual, scalar_like(choices, replacement ? 1 : num_samples), choices));
    // The total of float64 weights may overflow, or be too small to divide finely.
    const Value shares = given.dtype() == DType::Float64 ? w / broadcast(reduce(Op::Max, w, {1}), w.shape()) : w;
    const Value drawn =
        replacement ? draw_with_replacement(shares, num_samples) : draw_without_replacement(w, positive, num_samples);
    return reshape(drawn, shape.with(shape.size() - 1, num_samples));
  });
}

}  // namespace warmfuse
