#pragma once

#include <cstdint>

#include "ir/builder.h"

// A GroupedMatmul takes (a, b, ends). The i64 `ends` cut one dimension into G groups: each starts where the one before
// it ends, and the first at 0. The op has two forms, and the derivatives of each are of those two:
//
//   by rows:   a [M, K], b [G, K, N] -> [M, N]      Group g's rows of a, times b[g]. Rows in no group are zeros.
//   by depth:  a [M, K], b [K, N]    -> [G, M, N]   Group g's columns of a, times its rows of b.
//
// The operands and the result may all have the same batch dimensions before these. The dtypes are a Matmul's.
//
// The check of a user's ends may run after the product, or not stop it, so a back end must stay within the operands
// whatever the ends are. If they fall, or leave the dimension, the result is unspecified.
namespace warmfuse::ir {

struct GroupedSizes {
  bool by_rows;
  Shape batch;
  std::int64_t groups;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;

  /// Of operands with these shapes.
  static GroupedSizes of(const Shape& a, const Shape& b, const Shape& ends);
  static GroupedSizes of(const Program& program, const IdList& operands);

  /// The size of the dimension that is cut.
  std::int64_t extent() const { return by_rows ? rows : depth; }
  Shape result() const;
};

/// The product of 16-bit operands is float32.
Value wide_grouped_matmul(Value a, Value b, Value ends);
/// The same by rows, for a batch of `a` and of `ends` that shares one `b`. It is one product without a batch, so that
/// the gradient of `b` is not repeated for each example.
Value grouped_matmul_by_shared(Value a, Value b, Value ends);

}  // namespace warmfuse::ir
