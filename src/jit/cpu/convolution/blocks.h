#pragma once

#include <algorithm>
#include <cstdint>

#include "jit/cpu/convolution/geometry.h"
#include "jit/cpu/tiles.h"

// What the convolutions that run on the matmul's tile share.
namespace warmfuse::exec::cpu::convolution {

/// The kernels for a product of so many columns.
struct Tiles {
  Tiles(KernelBatch& kernels, DType dtype, std::int64_t columns)
      : engine(engine_for(dtype)),
        packer(kernels, engine.pack_b(dtype, columns, false)),
        multiplier(kernels, engine, dtype, columns) {}

  MatmulEngine engine;
  Packer packer;
  Multiplier multiplier;
};

template <class T>
Matrix private_matrix(Address memory, std::int64_t columns) {
  return {memory, padded_stride(columns * std::int64_t{sizeof(T)}), sizeof(T)};
}

/// Copies a matrix with any strides, counted in elements, to one whose columns are neighbours.
template <class T>
void copy_strided(const T* from, std::int64_t row_stride, std::int64_t column_stride, const Matrix& to,
                  std::int64_t rows, std::int64_t columns) {
  // A few columns at a time, as their lines may compete for one set of the cache.
  constexpr std::int64_t together = 8;
  std::int64_t first = 0;
  for (; first + together <= columns; first += together) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const T* const source = from + (row * row_stride) + (first * column_stride);
      T* const target = pointer_to<T>(to.from(row, first).address);
#pragma GCC unroll 8
      for (std::int64_t i = 0; i < together; ++i) target[i] = source[i * column_stride];
    }
  }
  for (; first < columns; ++first) {
    for (std::int64_t row = 0; row < rows; ++row)
      *pointer_to<T>(to.from(row, first).address) = from[(row * row_stride) + (first * column_stride)];
  }
}

}  // namespace warmfuse::exec::cpu::convolution
