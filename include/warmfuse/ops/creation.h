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

/// Ones on the diagonal and zeros elsewhere.
Tensor eye(std::int64_t n, DType dtype = DType::Float32);
Tensor eye(std::int64_t n, std::int64_t m, DType dtype = DType::Float32);
/// Int64 rows with a 1 at each index, along a new last dimension. With -1 classes it reads the largest index.
Tensor one_hot(const Tensor& indices, std::int64_t num_classes = -1);
/// Zeroes what lies above a diagonal of the last two dimensions. 0 is the main one, and 1 the next above it.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
/// Zeroes what lies below it.
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);

}  // namespace warmfuse

#pragma GCC visibility pop
