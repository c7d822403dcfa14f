// The functions behind probability distributions.

#include <array>
#include <cmath>
#include <functional>
#include <numbers>

#include "runtime/ops/common.h"
#include "runtime/ops/reals.h"
#include "warmfuse/ops/special.h"

namespace warmfuse {

using namespace ops;

namespace {

/// For a formula whose terms cancel.
Tensor map_in_float64(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function) {
  return map_real(op, x, [&](Value v) { return function(cast(v, DType::Float64)); });
}

/// 1 - erf(x). The tail is Laplace's continued fraction, two steps at a time.
Value erf_complement(Value x) {
  const auto tail = [](Value a) {
    a = call(Op::Minimum, a, constant_like(a, 30));  // The result is 0 by then.
    const Value square = a * a;
    Value fraction = square;
    for (int k = 20; k > 0; --k) fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction;
    // exp(-square) would magnify the rounding of the square. That of `coarse` is exact.
    const Value coarse = call(Op::Floor, a * 64.0) * (1.0 / 64);
    const Value rest = call(Op::Exp, (coarse - a) * (coarse + a)) * a * std::numbers::inv_sqrtpi / fraction;
    return rest * call(Op::Exp, -(coarse * coarse));
  };
  const double converges_from = x.dtype() == DType::Float64 ? 2.5 : 1;
  return piecewise(x, converges_from, [](Value a) { return 1.0 - call(Op::Erf, a); }, tail);
}

/// Halley's steps from Winitzki's estimate, which is within 0.2%. Each triples the digits, and the number of
/// derivatives that are right.
Value inverse_erf(Value x) {
  const Value unit = unit_of(x);
  const Value is_end = is_equal(x * unit, 1);
  const Value a = select(is_end, zero_like(x), x * unit);
  constexpr double shape = 0.147;
  const Value logarithm = call(Op::Log1p, detach(-(a * a)));
  const Value middle = logarithm * 0.5 + 2 / (std::numbers::pi * shape);
  const Value excess = logarithm * (-1 / shape);
  Value y = call(Op::Sqrt, excess / (call(Op::Sqrt, middle * middle + excess) + middle));
  for (int step = 0; step < (x.dtype() == DType::Float64 ? 3 : 2); ++step) {
    const Value central = call(Op::Erf, y) - a;
    const Value error = select(call(Op::Less, a, constant_like(a, 0.5)), central, (1.0 - a) - erf_complement(y));
    const Value newton = error * call(Op::Exp, y * y) * (0.5 / std::numbers::inv_sqrtpi);
    y = y - newton / (y * newton + 1.0);
  }
  return select(is_end, x * select(is_end, constant_like(x, infinity), zero_like(x)), y * unit);
}

/// Stirling's series is good to the last digit from here on.
constexpr int stirling_start = 10;
/// B2, B4 ... B14.
constexpr std::array bernoulli_numbers = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};

/// The sum of B(n) / divisor(n) / z^(n - 2) over the even n from 2.
Value stirling_series(Value z, FunctionRef<double(int)> divisor) {
  const Value inverse_square = real_power(z, -2);
  Value total = zero_like(z);
  for (int k = std::ssize(bernoulli_numbers); k > 0; --k)
    total = total * inverse_square + bernoulli_numbers.at(k - 1) / divisor(2 * k);
  return total;
}

/// These two are for z >= 0.5.
Value log_gamma(Value z) {
  const auto large = [](Value w) {
    const Value series = stirling_series(w, [](int n) { return n * (n - 1.0); }) / w;
    return (w - 0.5) * (call(Op::Log, w) - 1.0) + (std::log(2 * std::numbers::pi) - 1) / 2 + series;
  };
  const auto small = [&](Value w) {
    Value product = w;
    for (int k = 1; k < stirling_start; ++k) product = product * (w + k);
    const Value result = large(w + stirling_start) - call(Op::Log, product);
    const Value is_root = call(Op::Or, is_equal(w, 1), is_equal(w, 2));
    return result - select(is_root, detach(result), zero_like(w));
  };
  return piecewise(z, stirling_start, small, large);
}

Value log_gamma_slope(Value z) {
  const Value w = z + stirling_start;
  const Value series = stirling_series(w, [](int n) { return static_cast<double>(n); });
  Value result = call(Op::Log, w) - (series / w + 0.5) / w;
  for (int k = 0; k < stirling_start; ++k) result = result - 1.0 / (z + k);
  return result;
}

/// `function` on the right of 0.5, and on its left `mirror` of its value at 1 - x and of pi times x less the nearest
/// whole number.
Value by_reflection(Value x, FunctionRef<Value(Value)> function, FunctionRef<Value(Value, Value)> mirror) {
  const Value half = constant_like(x, 0.5);
  const Value is_left = call(Op::Less, x, half);
  const Value right = function(select(is_left, 1.0 - x, x));
  const Value angle = select(is_left, x - call(Op::Round, x), half) * std::numbers::pi;
  return select(is_left, mirror(right, angle), right);
}

Value digamma_of(Value x) {
  const auto mirror = [](Value right, Value angle) {
    const Value result = right - call(Op::Cos, angle) * std::numbers::pi / call(Op::Sin, angle);
    return select(is_equal(angle, 0), constant_like(angle, std::nan("")), result);
  };
  // At 0 the sign of the zero chooses the side, and at the other poles nothing does.
  const Value is_zero = is_equal(x, 0);
  const Value result = by_reflection(select(is_zero, one_like(x), x), std::ref(log_gamma_slope), mirror);
  return select(is_zero, -1.0 / select(is_zero, x, one_like(x)), result);
}

}  // namespace

Tensor erfc(const Tensor& x) { return map_real("erfc", x, std::ref(erf_complement)); }

Tensor erfinv(const Tensor& x) { return map_real("erfinv", autocast_range(x), std::ref(inverse_erf)); }

Tensor lgamma(const Tensor& x) {
  return map_in_float64("lgamma", x, [](Value v) {
    const auto mirror = [&](Value right, Value angle) {
      // At 0 the sign of the zero chooses that of the slope.
      const Value sine = select(is_equal(v, 0), v * unit_of(v), call(Op::Abs, call(Op::Sin, angle)));
      return std::log(std::numbers::pi) - call(Op::Log, sine) - right;
    };
    const Value result = by_reflection(select(is_equal(v, infinity), one_like(v), v), std::ref(log_gamma), mirror);
    const Value is_far = is_infinite(v);
    return select(is_far, v * select(is_far, detach(v), zero_like(v)), result);
  });
}

Tensor digamma(const Tensor& x) {
  return map_in_float64("digamma", x, [&](Value v) {
    // At a negative pole PyTorch's slope is finite, since it rounds the angle in (pi / sin(pi x))^2.
    const Value angle = cast(cast(v, widened(floating_or_default(x.dtype()))) * std::numbers::pi, DType::Float64);
    const Value is_whole = is_equal(v - call(Op::Round, v), 0);
    const Value is_pole = call(Op::And, is_whole, call(Op::Less, v, zero_like(v)));
    return with_slope(v, is_pole, real_power(std::numbers::pi / call(Op::Sin, angle), 2), std::ref(digamma_of));
  });
}

}  // namespace warmfuse
