#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>

#include "ir/builder.h"
#include "runtime/record/record.h"
#include "support/error.h"
#include "support/function_ref.h"
#include "warmfuse/tensor.h"

// What the ops share. Wherever a function takes `op`, it throws an Error that opens with that name.
//
// A number that comes from the user or from a size is a `runtime_scalar`, so that a new value compiles no kernel.
// Only a composite's own numbers are constants.
namespace warmfuse::ops {

using ir::Op;
using ir::Value;
using ir::widened;
using runtime::builder;
using runtime::record;
using runtime::runtime_scalar;
using runtime::tensor_of;
using runtime::value_of;

inline constexpr double infinity = std::numeric_limits<double>::infinity();

// Recording.

/// Records `body`, and returns its value as a new tensor.
Tensor compute(FunctionRef<Value()> body);
/// The same for an op whose result is contiguous in PyTorch, however its operand lies.
Tensor compute_contiguous(FunctionRef<Value()> body);
/// The in-place form of an op: overwrites `target` with what `body` computes from it.
const Tensor& update(std::string_view op, const Tensor& target, FunctionRef<Tensor()> body);
const Tensor& update(std::string_view op, Tensor&& target, FunctionRef<Tensor()> body) = delete;
/// Applies an elementwise function of the reals in at least float32. Integers give float32.
Tensor map_real(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function);
/// The same for a function that refuses integers, or is not elementwise.
Tensor map_floating(std::string_view op, const Tensor& x, FunctionRef<Value(Value)> function);

// Arguments.

/// Throws if `x` is undefined.
const Shape& shape_of(std::string_view op, const Tensor& x);
/// `value_of`, for a tensor that must be of numbers, floating, bool, or of integers.
Value number_value(std::string_view op, const Tensor& x);
Value floating_value(std::string_view op, const Tensor& x);
Value mask_value(std::string_view op, const Tensor& mask);
Value index_value(std::string_view op, const Tensor& index);
/// Refuses negative sizes, and shapes whose bytes could not be counted in 64 bits.
void check_shape(std::string_view op, const Shape& shape);
/// Refuses a number that a tensor of `dtype` cannot hold.
void check_fits(std::string_view op, Scalar value, DType dtype);
/// Refuses a number that a floating `dtype` would make infinite.
void check_finite(std::string_view op, double value, DType dtype);
void check_probability(std::string_view op, double p);
/// Makes the program throw `message` when it runs, unless `condition` holds everywhere.
void require(std::string_view message, Value condition);
void require(std::string_view message, const Tensor& condition);
/// `dim` as an axis of `shape`, counted from the front.
std::int64_t axis_of(std::string_view op, const Shape& shape, std::int64_t dim);
/// The same for a dimension that is to be inserted.
std::int64_t new_axis_of(std::string_view op, const Shape& shape, std::int64_t dim);
/// A bound of a slice as a position in [0, size]; a negative one counts from the end.
std::int64_t clip_bound(std::int64_t bound, std::int64_t size);
/// Distinct axes in rising order; all of them if `dims` is empty. A 0-d shape takes dimension 0 and has no axes.
Shape axes_of(std::string_view op, const Shape& shape, const Dims& dims);

// Promotion and broadcasting.

constexpr DType floating_or_default(DType dtype) { return is_floating(dtype) ? dtype : DType::Float32; }
/// 0 for bool, 1 for integers and 2 for floating types.
constexpr int category(DType dtype) {
  return static_cast<int>(dtype != DType::Bool) + static_cast<int>(is_floating(dtype));
}

/// Under autocast, float32 and the 16-bit dtypes as autocast's dtype, and the 16-bit dtypes as float32. Any other
/// tensor comes back as it is.
Tensor autocast_down(const Tensor& x);
Tensor autocast_up(const Tensor& x);
/// Under autocast to float16, float16 as float32. For the ops that PyTorch runs so on a GPU, lest they overflow.
Tensor autocast_range(const Tensor& x);

/// The dtype and shape of an elementwise result.
struct Joint {
  DType dtype;
  Shape shape;
};
/// Null operands are skipped.
Joint join(std::string_view op, std::initializer_list<const Operand*> operands);
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& from, const Shape& to);
/// `operand` converted and broadcast.
Value operand_value(std::string_view op, const Operand& operand, DType dtype, const Shape& shape);

// Small pieces of programs.

inline Value widen(Value x) { return cast(x, widened(x.dtype())); }
/// A run-time number with the dtype and shape of `like`.
inline Value scalar_like(Value like, Scalar value) { return runtime_scalar(value, like.dtype(), like.shape()); }
inline Value zero_like(Value like) { return constant_like(like, 0); }
inline Value one_like(Value like) { return constant_like(like, 1); }
inline Value call(Op op, Value x) { return ir::apply(op, {x}); }
inline Value call(Op op, Value a, Value b) { return ir::apply(op, {a, b}); }
inline Value is_equal(Value x, double constant) { return call(Op::Equal, x, constant_like(x, constant)); }
inline Value negation(Value condition) { return call(Op::Xor, condition, one_like(condition)); }
inline Value is_nan(Value x) { return negation(call(Op::Equal, x, x)); }
inline Value is_infinite(Value x) { return is_equal(call(Op::Abs, x), infinity); }
inline Value is_finite(Value x) { return call(Op::Less, call(Op::Abs, x), constant_like(x, infinity)); }
/// Whether each element is not 0.
inline Value truth(Value x) { return cast(x, DType::Bool); }
/// `result`, whose gradient with respect to `x` is to be zero instead of absent. The two have one dtype and shape.
inline Value flat_in(Value x, Value result) {
  return x.node().tracked ? select(builder().constant(false, DType::Bool, x.shape()), x, result) : result;
}
/// A 0-d value as one of a single element, for ops that need an axis.
inline Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

/// Each element's position along `axis`.
Value positions(const Shape& shape, std::int64_t axis);
/// The number of elements that a reduction over `axes` makes into one.
std::int64_t count_over(const Shape& shape, const Shape& axes);
/// `ir::reduce` that also takes no axes.
Value reduce_over(Op op, Value x, const Shape& axes);
/// The mean over `axes`, which stay with size 1.
Value mean_over(Value x, const Shape& axes);
/// The sum and the mean of all elements, 0-d.
Value sum_all(Value x);
Value mean_all(Value x);
/// Adds `before` and `after` elements of `fill` along `axis`.
Value pad_axis(Value x, std::int64_t axis, std::int64_t before, std::int64_t after, Scalar fill);

// Composites that several ops use. Each takes float32 or float64.

/// x to a fixed power.
Value real_power(Value x, double exponent);
Value log_sigmoid(Value x);
Value log_softmax_along(Value x, std::int64_t axis);
/// With `zero_empty_rows`, a row of -inf gives zeros instead of NaN.
Value softmax_along(Value x, std::int64_t axis, bool zero_empty_rows = false);
/// Zeroes each element with probability `p`, and multiplies the others by `scale`.
Value drop(Value x, double p, double scale);
/// Uniform in [0, 1), with as many bits as a floating `dtype` can use, up to 48.
Value uniform_values(const Shape& shape, DType dtype);
/// Standard normal values, in float32 or float64.
Value normal_values(const Shape& shape, DType dtype);

}  // namespace warmfuse::ops
