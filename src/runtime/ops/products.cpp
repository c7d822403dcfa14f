#include "warmfuse/ops/products.h"

#include <algorithm>

#include "runtime/ops/common.h"
#include "runtime/ops/matmul.h"
#include "runtime/ops/reals.h"
#include "warmfuse/ops.h"

namespace warmfuse {

using namespace ops;

namespace {

/// The widened product of operands that must have the given ranks, and do not broadcast.
Value ranked_product(std::string_view op, Value a, int rank_a, Value b, int rank_b) {
  check_factors(op, a, b);
  const Shape left = a.shape();
  const Shape right = b.shape();
  if (left.size() != rank_a || right.size() != rank_b)
    fail("{}: needs tensors of {} and {} dimensions, got {} and {}", op, rank_a, rank_b, left, right);
  const std::int64_t depth = right[std::max(rank_b - 2, 0)];
  if (left.back() != depth)
    fail("{}: cannot multiply {} by {}: inner sizes {} and {} differ", op, left, right, left.back(), depth);
  if (rank_a == 3 && left[0] != right[0]) fail("{}: cannot multiply {} by {}: the batches differ", op, left, right);
  if (rank_b > 1) return multiply(op, a, b);
  const Value row = widen(a);
  return reshape(reduce(Op::Sum, row * broadcast(widen(b), left), {rank_a - 1}), left.erased(-1));
}

Value outer_product(std::string_view op, Value a, Value b, DType dtype) {
  if (a.rank() != 1 || b.rank() != 1) fail("{}: needs two vectors, got {} and {}", op, a.shape(), b.shape());
  const Shape shape = {a.shape()[0], b.shape()[0]};
  check_shape(op, shape);
  const Value column = broadcast(reshape(cast(a, widened(dtype)), shape.with(1, 1)), shape);
  return call(dtype == DType::Bool ? Op::And : Op::Mul, column, broadcast(cast(b, widened(dtype)), shape));
}

Tensor plain_product(std::string_view op, const Tensor& a, int rank_a, const Tensor& b, int rank_b) {
  return compute([&] {
    const Value left = value_of(op, autocast_down(a));
    return cast(ranked_product(op, left, rank_a, value_of(op, autocast_down(b)), rank_b), left.dtype());
  });
}

/// beta * x + alpha * product(a, b). As in BLAS, not even a NaN counts in a term whose factor is 0. PyTorch's `addr`
/// does not call that, and always multiplies its vectors.
Tensor added_product(std::string_view op, const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha,
                     FunctionRef<Value(Value, Value)> product) {
  return compute([&] {
    const Value start = value_of(op, autocast_down(x));
    const Value left = value_of(op, autocast_down(a));
    const Value right = value_of(op, autocast_down(b));
    check_factors(op, left, right);
    const Value result = product(left, right);
    if (start.dtype() != left.dtype() || !broadcasts_to(start.shape(), result.shape()))
      fail("{}: cannot add {}{} to a product of {}{}", op, start.dtype(), start.shape(), left.dtype(), result.shape());
    const auto times = [](Value v, Scalar factor) { return factor.real() == 1 ? v : v * scalar_like(v, factor); };
    Value scaled = times(result, alpha);
    if (alpha.real() == 0 && left.rank() > 1) scaled = with_gradient_of(scaled, zero_like(scaled));
    const Value added = broadcast(widen(start), result.shape());
    return cast(beta.real() == 0 ? flat_in(added, scaled) : scaled + times(added, beta), left.dtype());
  });
}

/// |a - b|² = |a|² + |b|² - 2ab. Where that is 0 the root's gradient is taken as 0, as in PyTorch.
Value distances_by_matmul(Value a, Value b) {
  const Value products = multiply("cdist", a, transpose(b));
  const Shape shape = products.shape();
  const auto lengths = [](Value x) { return reduce(Op::Sum, x * x, {x.rank() - 1}); };
  const Value of_a = broadcast(lengths(a), shape);
  const Value squares = of_a + broadcast(transpose(lengths(b)), shape) - products * 2.0;
  const Value coincide = call(Op::LessEqual, squares, zero_like(squares));
  return select(coincide, zero_like(squares), call(Op::Sqrt, select(coincide, one_like(squares), squares)));
}

Tensor positive_power(const Tensor& x, std::int64_t n) {
  if (n == 1) return x;
  const Tensor root = positive_power(x, n / 2);
  return n % 2 == 0 ? matmul(root, root) : matmul(matmul(root, root), x);
}

}  // namespace

Tensor mm(const Tensor& a, const Tensor& b) { return plain_product("mm", a, 2, b, 2); }
Tensor bmm(const Tensor& a, const Tensor& b) { return plain_product("bmm", a, 3, b, 3); }
Tensor mv(const Tensor& a, const Tensor& b) { return plain_product("mv", a, 2, b, 1); }
Tensor dot(const Tensor& a, const Tensor& b) { return plain_product("dot", a, 1, b, 1); }

Tensor outer(const Tensor& a, const Tensor& b) {
  return compute([&] {
    const Value left = value_of("outer", a);
    const Value right = value_of("outer", b);
    const DType dtype = promote_types(left.dtype(), right.dtype());
    return cast(outer_product("outer", left, right, dtype), dtype);
  });
}

Tensor inner(const Tensor& a, const Tensor& b) {
  if (shape_of("inner", a).empty() || shape_of("inner", b).empty()) return a * b;
  if (a.size(-1) != b.size(-1)) fail("inner: the last sizes of {} and {} differ", a.shape(), b.shape());
  return tensordot(a, b, {-1}, {-1});
}

Tensor kron(const Tensor& a, const Tensor& b) {
  const int rank = std::max(shape_of("kron", a).size(), shape_of("kron", b).size());
  return record([&] {
    Shape blocks = a.shape();
    while (blocks.size() < rank) blocks = blocks.inserted(0, 1);
    Tensors stretched = {a.reshape(blocks)};
    for (int dim = -b.dim(); dim < 0; ++dim) stretched.push_back(repeat_interleave(stretched.back(), b.size(dim), dim));
    return stretched.back() * repeat(b, blocks);
  });
}

Tensor addmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha) {
  return added_product("addmm", x, a, b, beta, alpha,
                       [](Value l, Value r) { return ranked_product("addmm", l, 2, r, 2); });
}

Tensor addmv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha) {
  return added_product("addmv", x, a, b, beta, alpha,
                       [](Value l, Value r) { return ranked_product("addmv", l, 2, r, 1); });
}

Tensor addr(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha) {
  return added_product("addr", x, a, b, beta, alpha,
                       [](Value l, Value r) { return outer_product("addr", l, r, l.dtype()); });
}

Tensor baddbmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha) {
  return added_product("baddbmm", x, a, b, beta, alpha,
                       [](Value l, Value r) { return ranked_product("baddbmm", l, 3, r, 3); });
}

Tensor addbmm(const Tensor& x, const Tensor& a, const Tensor& b, Scalar beta, Scalar alpha) {
  return added_product("addbmm", x, a, b, beta, alpha, [](Value l, Value r) {
    const Value products = ranked_product("addbmm", l, 3, r, 3);
    return reshape(reduce(Op::Sum, products, {0}), products.shape().erased(0));
  });
}

Tensor matrix_power(const Tensor& x, std::int64_t n) {
  if (shape_of("matrix_power", x).size() < 2 || x.size(-1) != x.size(-2))
    fail("matrix_power: needs square matrices, got {}", x.shape());
  if (n < 0) fail("matrix_power: the power {} needs an inverse, and warmfuse has no factorisations", n);
  const DeviceScope beside(x.device());
  return record([&] { return clone(n == 0 ? eye(x.size(-1), x.dtype()).expand(x.shape()) : positive_power(x, n)); });
}

Tensor cross(const Tensor& a, const Tensor& b, std::int64_t dim) {
  const std::int64_t axis = axis_of("cross", shape_of("cross", a), dim);
  if (shape_of("cross", b).size() != a.dim() || a.size(axis) != 3 || b.size(axis) != 3)
    fail("cross: {} and {} must have one rank, and 3 elements along dimension {}", a.shape(), b.shape(), dim);
  broadcast_shapes("cross", a.shape(), b.shape());
  return record([&] {
    const DType dtype = result_type(a, b);
    const Tensor x = a.to(widened(dtype));
    const Tensor y = b.to(widened(dtype));
    return (roll(x, -1, axis) * roll(y, 1, axis) - roll(x, 1, axis) * roll(y, -1, axis)).to(dtype);
  });
}

Tensor cdist(const Tensor& a, const Tensor& b, double p, DistanceMode mode) {
  constexpr std::string_view op = "cdist";
  if (shape_of(op, a).size() < 2 || shape_of(op, b).size() < 2 || a.size(-1) != b.size(-1) || a.dtype() != b.dtype())
    fail("{}: {}{} and {}{} are not [..., P, M] and [..., R, M] of one dtype", op, a.dtype(), a.shape(), b.dtype(),
         b.shape());
  if (!(p >= 0)) fail("{}: p is {}, and must not be negative", op, p);
  constexpr std::int64_t most_rows_by_differences = 25;  // As in PyTorch.
  const bool is_large = std::max(a.size(-2), b.size(-2)) > most_rows_by_differences;
  return record([&] {
    const DType dtype = autocast_up(a).dtype();
    const Value x = widen(floating_value(op, a));
    const Value y = widen(floating_value(op, b));
    if (p == 2 && (mode == DistanceMode::Matmul || (mode == DistanceMode::MatmulIfLarge && is_large)))
      return tensor_of(cast(distances_by_matmul(x, y), dtype));
    const Tensor differences = tensor_of(x).unsqueeze(-2) - tensor_of(y).unsqueeze(-3);
    return (a.size(-1) == 0 ? differences.sum(-1) : norm(differences, p, -1)).to(dtype);
  });
}

}  // namespace warmfuse
