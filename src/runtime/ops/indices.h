#pragma once

#include "runtime/ops/common.h"

// What the ops that read and write by tensors of indices share. `op` opens messages.
namespace warmfuse::ops {

/// Throws unless `index` has the rank of `shape`, and is nowhere larger but along `free_axis`.
void check_index_fits(std::string_view op, const Shape& index, std::string_view what, const Shape& shape,
                      std::int64_t free_axis);
/// `check_index` for positions of which a negative one counts from the end.
Value check_position(std::string_view op, Value index, std::int64_t size);
/// A list of positions, as a vector.
Value index_list(std::string_view op, const Tensor& index);
/// Lays a vector along one axis of `shape`, and repeats it along the others.
Value spread(Value list, const Shape& shape, std::int64_t axis);
/// The corner of `x` that has `shape`.
Value crop(Value x, const Shape& shape);
/// A tensor that is to be stored in `base`, and so must have its dtype.
Value source_value(std::string_view op, const Tensor& source, Value base);

/// `base` with slice i of `source` in place of the slice of `axis` that the checked `list` names at i.
Value overwrite_slices(Value base, std::int64_t axis, Value list, Value source);

}  // namespace warmfuse::ops
