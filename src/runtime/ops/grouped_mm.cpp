#include <optional>
#include <string_view>

#include "ir/grouped_matmul.h"
#include "runtime/ops/common.h"
#include "warmfuse/ops/functional.h"

namespace warmfuse {

using namespace ops;

namespace {

constexpr std::string_view grouped_name = "grouped_mm";

void check_grouped_factors(Value a, Value b) {
  const Shape left = a.shape();
  const Shape right = b.shape();
  if (a.dtype() != b.dtype()) {
    fail("grouped_mm: cannot multiply {}{} by {}{}: needs one dtype", a.dtype(), left, b.dtype(), right);
  }
  if (left.size() < 2 || left.size() > 3 || right.size() < 2 || right.size() > 3) {
    fail("grouped_mm: cannot multiply {} by {}: each needs 2 or 3 dimensions", left, right);
  }
  const std::int64_t inner = right[right.size() - 2];
  if (left.back() != inner) {
    fail("grouped_mm: cannot multiply {} by {}: inner sizes {} and {} differ", left, right, left.back(), inner);
  }
}

/// `offs` as i64. The program fails unless they cut a dimension of `extent` in order.
Value checked_ends(Value offs, std::int64_t extent) {
  static const ir::Label message =
      ir::intern("grouped_mm: an offset is negative, less than the one before it, or past the dimension that it cuts");
  const Value ends = cast(offs, DType::Int64);
  const Value starts = slice(pad_axis(ends, 0, 1, 0, 0), 0, 0, ends.shape()[0]);
  const Value in_order = call(Op::LessEqual, starts, ends);
  check_condition(message, call(Op::And, in_order, call(Op::LessEqual, ends, scalar_like(ends, extent))));
  return ends;
}

/// The product of two stacks, each of whose matrices is a group.
Value multiply_stacks(Value a, Value b, const Tensor& offs) {
  if (offs.defined()) fail("grouped_mm: {} and {} are stacks of matrices, which take no offs", a.shape(), b.shape());
  if (a.shape()[0] != b.shape()[0]) fail("grouped_mm: {} and {} differ in their groups", a.shape(), b.shape());
  check_shape(grouped_name, a.shape().with(2, b.shape()[2]));
  return wide_matmul(a, b);
}

Value multiply_groups(Value a, Value b, const Tensor& offs) {
  if (!offs.defined()) fail("grouped_mm: multiplying {} by {} needs offs, the end of each group", a.shape(), b.shape());
  const Value ends = value_of(grouped_name, offs);
  if (ends.rank() != 1 || (ends.dtype() != DType::Int32 && ends.dtype() != DType::Int64)) {
    fail("grouped_mm: offs is {}{}, and must be a vector of i32 or i64", ends.dtype(), ends.shape());
  }
  const bool by_columns = a.rank() == 3;
  if (const Shape stack = (by_columns ? a : b).shape(); stack.size() == 3 && stack[0] != ends.shape()[0]) {
    fail("grouped_mm: offs has {} groups, and the stack {} has {}", ends.shape()[0], stack, stack[0]);
  }
  // The columns of a product are the rows of its transpose.
  const Value left = by_columns ? transpose(b) : a;
  const Value right = by_columns ? transpose(a) : b;
  const ir::GroupedSizes sizes = ir::GroupedSizes::of(left.shape(), right.shape(), ends.shape());
  check_shape(grouped_name, sizes.result());
  const Value product = wide_grouped_matmul(left, right, checked_ends(ends, sizes.extent()));
  return by_columns ? transpose(product) : product;
}

}  // namespace

Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& offs, std::optional<DType> out_dtype) {
  return compute_contiguous([&] {
    const Value x = floating_value(grouped_name, autocast_down(a));
    const Value y = floating_value(grouped_name, autocast_down(b));
    check_grouped_factors(x, y);
    const DType dtype = out_dtype.value_or(x.dtype());
    if (dtype != x.dtype() && dtype != widened(x.dtype())) {
      fail("grouped_mm: a product of {} cannot have the out_dtype {}", x.dtype(), dtype);
    }
    return cast(x.rank() == 3 && y.rank() == 3 ? multiply_stacks(x, y, offs) : multiply_groups(x, y, offs), dtype);
  });
}

}  // namespace warmfuse
