// One call of cublasLtMatmul as plain values: D = epilogue(alpha op(A) op(B) + beta C), all column-major.
#pragma once

#include <cublasLt.h>

#include <cstdint>

#include "simulator/memory.h"

namespace warmfuse::simulator {

struct Matrix {
  const char* name = "";
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0, columns = 0, ld = 0, batch_stride = 0;  ///< As stored, in elements.
  bool transposed = false;
  uint64_t address = 0;

  int64_t element_bytes() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : type == CUDA_R_8U ? 1 : 2; }
  int64_t span() const { return (columns - 1) * ld + rows; }
  uint64_t start(int64_t batch) const { return address + batch * batch_stride * element_bytes(); }
};

/// The values of cublasLtEpilogue_t are sums of these. With Aux, an activation saves what its derivative needs.
enum EpilogueBits : uint16_t {
  Relu = 2,
  Bias = 4,
  ReluDerivative = 8,
  SumOfResult = 16,
  Gelu = 32,
  GeluDerivative = 64,
  Aux = 128,
  SumOfA = 256,
  SumOfB = 512,
};

struct Product {
  Matrix a, b, c, d;
  Matrix bias;  ///< One column, read or written.
  Matrix aux;   ///< ReLU's mask is a matrix of bytes.
  int64_t batches = 1;
  int epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  bool rounds_to_tf32 = false;
  bool has_exact_relu = false;
  bool has_wrong_bias = false;
  bool loses_last_term = false;
  double alpha = 1, beta = 0;

  int64_t m() const { return d.rows; }
  int64_t n() const { return d.columns; }
  int64_t k() const { return a.transposed ? a.rows : a.columns; }
  bool has_mask() const { return epilogue & Aux && epilogue & (Relu | ReluDerivative); }
};

/// Checks the bounds of every operand, and that each element it reads was written.
void compute(const Product& product, const Memory& memory);
/// Only two rows, columns and terms, and only if they were all written.
void compute_corner(Product product, const Memory& memory);

}  // namespace warmfuse::simulator
