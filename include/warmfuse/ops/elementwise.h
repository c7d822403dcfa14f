#pragma once

#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

// Operands broadcast against each other.
namespace warmfuse {

/// The dtype of `a + b`. Within a category (bool, integer, floating), a tensor with dimensions outranks a 0-d one,
/// which outranks a number.
DType result_type(const Operand& a, const Operand& b);
/// Converts the elements; returns `x` itself if it has that dtype.
Tensor to(const Tensor& x, DType dtype);

/// a + b. Integers wrap; on bool it is "or".
Tensor add(const Operand& a, const Operand& b);
/// a - b. Integers wrap.
Tensor sub(const Operand& a, const Operand& b);
/// a * b. Integers wrap; on bool it is "and".
Tensor mul(const Operand& a, const Operand& b);
/// True division: integers give float32.
Tensor div(const Operand& a, const Operand& b);
/// The quotient rounded down. An integer divisor of 0 is an error.
Tensor floor_divide(const Operand& a, const Operand& b);
/// What that leaves, which has the sign of `b`.
Tensor remainder(const Operand& a, const Operand& b);
/// `base` to the power `exponent`. Small whole and half exponents become multiplications and roots, so each of those
/// has a kernel of its own.
Tensor pow(const Operand& base, const Operand& exponent);
/// The greater, or NaN if either is. Equal values share the gradient.
Tensor maximum(const Operand& a, const Operand& b);
/// The lesser, likewise.
Tensor minimum(const Operand& a, const Operand& b);
/// Limits `x` to [min, max]; either bound may be left out: `clamp(x, {}, 6)`. A value that lies on a bound gets no
/// gradient if that is a number, and half if it is a tensor; all, if it lies on two tensors.
Tensor clamp(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max = {});
/// `clamp` from below.
Tensor clamp_min(const Tensor& x, const Operand& min);
/// `clamp` from above.
Tensor clamp_max(const Tensor& x, const Operand& max);
/// start + weight * (end - start).
Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight);
/// x + value * a * b.
Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value = 1);
/// x + value * a / b.
Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value = 1);

// These keep the dtype.

Tensor neg(const Tensor& x);     ///< -x.
Tensor abs(const Tensor& x);     ///< |x|.
Tensor square(const Tensor& x);  ///< x * x.

// These keep the dtype, and their gradient is 0.

Tensor sign(const Tensor& x);   ///< -1, 0 or 1; 0 for NaN.
Tensor floor(const Tensor& x);  ///< Rounds down.
Tensor ceil(const Tensor& x);   ///< Rounds up.
Tensor round(const Tensor& x);  ///< Rounds to the nearest integer, and ties to even.
Tensor trunc(const Tensor& x);  ///< Rounds towards 0.

// These give float32 for integers.

Tensor reciprocal(const Tensor& x);  ///< 1 / x.
Tensor sqrt(const Tensor& x);        ///< The square root.
Tensor rsqrt(const Tensor& x);       ///< 1 / sqrt(x).
Tensor exp(const Tensor& x);         ///< e to the power x.
Tensor exp2(const Tensor& x);        ///< 2 to the power x.
Tensor expm1(const Tensor& x);       ///< exp(x) - 1, accurate near 0.
Tensor log(const Tensor& x);         ///< The natural logarithm.
Tensor log2(const Tensor& x);        ///< The logarithm to base 2.
Tensor log10(const Tensor& x);       ///< The logarithm to base 10.
Tensor log1p(const Tensor& x);       ///< log(1 + x), accurate near 0.
Tensor sin(const Tensor& x);         ///< The sine of radians.
Tensor cos(const Tensor& x);         ///< The cosine of radians.
Tensor tan(const Tensor& x);         ///< The tangent of radians.
Tensor tanh(const Tensor& x);        ///< The hyperbolic tangent.
Tensor sigmoid(const Tensor& x);     ///< 1 / (1 + exp(-x)).
Tensor erf(const Tensor& x);         ///< The error function.

// Comparisons and tests give bool.

Tensor eq(const Operand& a, const Operand& b);  ///< a == b.
Tensor ne(const Operand& a, const Operand& b);  ///< a != b.
Tensor lt(const Operand& a, const Operand& b);  ///< a < b.
Tensor le(const Operand& a, const Operand& b);  ///< a <= b.
Tensor gt(const Operand& a, const Operand& b);  ///< a > b.
Tensor ge(const Operand& a, const Operand& b);  ///< a >= b.
Tensor isnan(const Tensor& x);                  ///< Whether x is NaN.
Tensor isinf(const Tensor& x);                  ///< Whether x is an infinity.
Tensor isfinite(const Tensor& x);               ///< Whether x is neither.
/// Whether |a - b| <= atol + rtol * |b|, or both are the same infinity.
Tensor isclose(const Operand& a, const Operand& b, double rtol = 1e-5, double atol = 1e-8, bool equal_nan = false);
/// Reads whether all elements are close.
bool allclose(const Operand& a, const Operand& b, double rtol = 1e-5, double atol = 1e-8, bool equal_nan = false);
/// Reads whether the shapes and all elements are equal.
bool equal(const Tensor& a, const Tensor& b);

// Logic on any dtype, where all but 0 is true; gives bool.

Tensor logical_and(const Operand& a, const Operand& b);  ///< Both.
Tensor logical_or(const Operand& a, const Operand& b);   ///< Either or both.
Tensor logical_xor(const Operand& a, const Operand& b);  ///< Exactly one.
Tensor logical_not(const Tensor& x);                     ///< Whether x is 0.

// Logic on the bits of bool and integers.

Tensor bitwise_and(const Operand& a, const Operand& b);  ///< a & b.
Tensor bitwise_or(const Operand& a, const Operand& b);   ///< a | b.
Tensor bitwise_xor(const Operand& a, const Operand& b);  ///< a ^ b.
Tensor bitwise_not(const Tensor& x);                     ///< ~x.

/// `a` where the bool `condition` holds, else `b`.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
/// `value` where the bool `mask` holds, else `x`, in the dtype of `x`.
Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value);

/// The functions above. Comparisons too work on each element; `equal` compares whole tensors.
inline Tensor operator-(const Tensor& x) { return neg(x); }
inline Tensor operator~(const Tensor& x) { return bitwise_not(x); }
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator%(const Operand& a, const Operand& b) { return remainder(a, b); }
inline Tensor operator&(const Operand& a, const Operand& b) { return bitwise_and(a, b); }
inline Tensor operator|(const Operand& a, const Operand& b) { return bitwise_or(a, b); }
inline Tensor operator^(const Operand& a, const Operand& b) { return bitwise_xor(a, b); }
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }

/// These work in place, as in PyTorch: every handle to `x` sees the change.
inline const Tensor& operator+=(const Tensor& x, const Operand& other) { return x.add_(other); }
inline const Tensor& operator-=(const Tensor& x, const Operand& other) { return x.sub_(other); }
inline const Tensor& operator*=(const Tensor& x, const Operand& other) { return x.mul_(other); }
inline const Tensor& operator/=(const Tensor& x, const Operand& other) { return x.div_(other); }

}  // namespace warmfuse

#pragma GCC visibility pop
