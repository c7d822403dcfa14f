#pragma once

#include <cstdint>
#include <optional>

#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// A tensor of zeros.
Tensor zeros(const Shape& shape, DType dtype = DType::Float32);
/// A tensor of ones.
Tensor ones(const Shape& shape, DType dtype = DType::Float32);
/// A tensor of `value`s: by default bool, int64 or float32, after the kind of number. `full({}, 2.0)` is 0-d.
Tensor full(const Shape& shape, Scalar value, std::optional<DType> dtype = {});

/// Zeros, with the shape and by default the dtype of `like`.
Tensor zeros_like(const Tensor& like, std::optional<DType> dtype = {});
/// The same with ones.
Tensor ones_like(const Tensor& like, std::optional<DType> dtype = {});
/// The same with `value`.
Tensor full_like(const Tensor& like, Scalar value, std::optional<DType> dtype = {});

/// start, start + step, ... short of `end`: by default int64 if all arguments are integers, else float32.
Tensor arange(Scalar end, std::optional<DType> dtype = {});
Tensor arange(Scalar start, Scalar end, Scalar step = 1, std::optional<DType> dtype = {});
/// `steps` evenly spaced values from `start` to `end`, both included.
Tensor linspace(double start, double end, std::int64_t steps, DType dtype = DType::Float32);
/// `base` to the power of each of those.
Tensor logspace(double start, double end, std::int64_t steps, double base = 10, DType dtype = DType::Float32);

/// Ones on the diagonal and zeros elsewhere.
Tensor eye(std::int64_t n, DType dtype = DType::Float32);
Tensor eye(std::int64_t n, std::int64_t m, DType dtype = DType::Float32);
/// Int64 rows with a 1 at each index, along a new last dimension. With -1 classes it reads the largest index.
Tensor one_hot(const Tensor& indices, std::int64_t num_classes = -1);
/// Zeroes what lies above a diagonal of the last two dimensions. 0 is the main one, and 1 the next above it.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
/// Zeroes what lies below it.
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);
/// The rows and then the columns, as [2, N], of the elements of a matrix that `tril` keeps.
Tensor tril_indices(std::int64_t rows, std::int64_t columns, std::int64_t diagonal = 0);
/// Of those that `triu` keeps.
Tensor triu_indices(std::int64_t rows, std::int64_t columns, std::int64_t diagonal = 0);

/// The limits of a floating dtype.
struct FloatInfo {
  int bits;           ///< In one element.
  double eps;         ///< The distance from 1 to the next number.
  double max;         ///< The greatest finite number.
  double min;         ///< Its negative.
  double tiny;        ///< The least positive number that has all its digits.
  double resolution;  ///< The power of ten to which decimal digits are kept.
};
/// Those of `dtype`.
FloatInfo finfo(DType dtype);

/// The limits of a dtype of integers.
struct IntegerInfo {
  int bits;          ///< In one element.
  std::int64_t max;  ///< The greatest value.
  std::int64_t min;  ///< The least.
};
/// Those of `dtype`.
IntegerInfo iinfo(DType dtype);

}  // namespace warmfuse

#pragma GCC visibility pop
