#pragma once

#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// The rarer elementwise ops. Operands broadcast against each other.
namespace warmfuse {

// These give float32 for integers.

Tensor asin(const Tensor& x);     ///< The inverse sine.
Tensor acos(const Tensor& x);     ///< The inverse cosine.
Tensor atan(const Tensor& x);     ///< The inverse tangent.
Tensor sinh(const Tensor& x);     ///< The hyperbolic sine.
Tensor cosh(const Tensor& x);     ///< The hyperbolic cosine.
Tensor asinh(const Tensor& x);    ///< The inverse of `sinh`.
Tensor acosh(const Tensor& x);    ///< The inverse of `cosh`.
Tensor atanh(const Tensor& x);    ///< The inverse of `tanh`.
Tensor sinc(const Tensor& x);     ///< sin(pi * x) / (pi * x), and 1 at 0.
Tensor deg2rad(const Tensor& x);  ///< Degrees as radians.
Tensor rad2deg(const Tensor& x);  ///< Radians as degrees.
Tensor erfc(const Tensor& x);     ///< 1 - erf(x), accurate for a large x.
Tensor erfinv(const Tensor& x);   ///< The inverse of `erf`.
Tensor lgamma(const Tensor& x);   ///< The logarithm of the gamma function's magnitude.
Tensor digamma(const Tensor& x);  ///< Its derivative.
/// The inverse of `sigmoid`. With `eps`, x is first limited to [eps, 1 - eps].
Tensor logit(const Tensor& x, std::optional<double> eps = {});

Tensor atan2(const Operand& y, const Operand& x);      ///< The angle of the point (x, y), from -pi to pi.
Tensor hypot(const Operand& a, const Operand& b);      ///< sqrt(a * a + b * b), without overflow.
Tensor logaddexp(const Operand& a, const Operand& b);  ///< log(exp(a) + exp(b)), without overflow.
Tensor xlogy(const Operand& x, const Operand& y);      ///< x * log(y); 0 where x is 0, unless y is NaN.
Tensor copysign(const Operand& a, const Operand& b);   ///< |a| with the sign of b.

// These keep the dtype.

Tensor frac(const Tensor& x);                                    ///< x - trunc(x).
Tensor fmod(const Operand& a, const Operand& b);                 ///< The remainder that has the sign of `a`.
Tensor fmax(const Operand& a, const Operand& b);                 ///< The greater; NaN only if both are.
Tensor fmin(const Operand& a, const Operand& b);                 ///< The lesser, likewise.
Tensor heaviside(const Operand& x, const Operand& at_zero);      ///< 0 below 0, and 1 above.
Tensor bitwise_left_shift(const Operand& a, const Operand& b);   ///< a << b; 0 if no bit is left.
Tensor bitwise_right_shift(const Operand& a, const Operand& b);  ///< a >> b, keeping the sign.
/// Replaces NaN and the infinities. By default those become the dtype's greatest and least numbers.
Tensor nan_to_num(const Tensor& x, double nan = 0, std::optional<double> posinf = {},
                  std::optional<double> neginf = {});

// These give bool.

Tensor signbit(const Tensor& x);   ///< Whether x is negative or -0. False for NaN.
Tensor isposinf(const Tensor& x);  ///< Whether x is infinity.
Tensor isneginf(const Tensor& x);  ///< Whether x is minus infinity.

}  // namespace warmfuse

#pragma GCC visibility pop
