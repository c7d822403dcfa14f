// Everything is computed in float64 and rounded once, when it is stored.
#include "simulator/cublaslt/product.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "simulator/fault.h"
#include "simulator/halves.h"

namespace warmfuse::simulator {
namespace {

using Values = std::vector<double>;

template <class T>
T load(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* data, int64_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

double element(cudaDataType type, const std::byte* data, int64_t index) {
  if (type == CUDA_R_32F) return load<float>(data, index);
  if (type == CUDA_R_64F) return load<double>(data, index);
  if (type == CUDA_R_8U) return load<uint8_t>(data, index);
  return (type == CUDA_R_16BF ? bfloat16 : float16).decode(load<uint16_t>(data, index));
}

void set_element(cudaDataType type, std::byte* data, int64_t index, double value) {
  if (type == CUDA_R_32F) return store(data, index, static_cast<float>(value));
  if (type == CUDA_R_64F) return store(data, index, value);
  if (type == CUDA_R_8U) return store(data, index, static_cast<uint8_t>(value));
  store(data, index, (type == CUDA_R_16BF ? bfloat16 : float16).encode(static_cast<float>(value)));
}

/// Calls `visit(column, address)` for each column, and names the operand in a fault.
template <class F>
void for_columns(const Matrix& matrix, int64_t batch, F visit) {
  try {
    for (int64_t j = 0; j < matrix.columns; ++j) visit(j, matrix.start(batch) + j * matrix.ld * matrix.element_bytes());
  } catch (const Fault& fault) {
    fail(fault.code, "{}\n  in cublasLtMatmul, operand {} of {} x {} with ld {}, batch {}", fault.what(), matrix.name,
         matrix.rows, matrix.columns, matrix.ld, batch);
  }
}

/// op(matrix), packed.
Values gather(const Matrix& matrix, int64_t batch, const Memory& memory) {
  Values values(matrix.rows * matrix.columns);
  for_columns(matrix, batch, [&](int64_t j, uint64_t address) {
    const std::byte* data = memory.read(address, matrix.rows * matrix.element_bytes());
    for (int64_t i = 0; i < matrix.rows; ++i) {
      values[matrix.transposed ? i * matrix.columns + j : j * matrix.rows + i] = element(matrix.type, data, i);
    }
  });
  return values;
}

void scatter(const Values& values, const Matrix& matrix, int64_t batch, const Memory& memory) {
  for_columns(matrix, batch, [&](int64_t j, uint64_t address) {
    std::byte* data = memory.write(address, matrix.rows * matrix.element_bytes());
    for (int64_t i = 0; i < matrix.rows; ++i) set_element(matrix.type, data, i, values[j * matrix.rows + i]);
  });
}

void round_to_tf32(Values& values) {
  for (double& value : values) {
    if (std::isfinite(value))
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x1000) & ~0x1FFFU);
  }
}

Values multiply(const Values& a, const Values& b, int64_t m, int64_t n, int64_t k) {
  Values z(m * n);
  // A slab of A stays in the cache while every column of the result takes its share, four terms at a time.
  constexpr int64_t slab = 32;
  for (int64_t first = 0; first < k; first += slab) {
    const int64_t last = std::min(first + slab, k);
    for (int64_t j = 0; j < n; ++j) {
      double* __restrict column = &z[j * m];
      int64_t p = first;
      for (; p + 4 <= last; p += 4) {
        const double *x = &a[p * m], w0 = b[j * k + p], w1 = b[j * k + p + 1], w2 = b[j * k + p + 2],
                     w3 = b[j * k + p + 3];
        for (int64_t i = 0; i < m; ++i)
          column[i] += (x[i] * w0 + x[m + i] * w1) + (x[2 * m + i] * w2 + x[3 * m + i] * w3);
      }
      for (; p < last; ++p) {
        for (int64_t i = 0; i < m; ++i) column[i] += a[p * m + i] * b[j * k + p];
      }
    }
  }
  return z;
}

/// Adds up the columns of a packed matrix, or with `of_rows` its rows.
Values sums(const Values& values, size_t rows, bool of_rows) {
  Values result(of_rows ? values.size() / rows : rows);
  for (size_t i = 0; i < values.size(); ++i) result[of_rows ? i / rows : i % rows] += values[i];
  return result;
}

constexpr double gelu_scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715;

double gelu_gate(double x) { return 0.5 * (1 + std::tanh(gelu_scale * (x + gelu_cubic * x * x * x))); }
double gelu_slope(double x) {
  const double gate = gelu_gate(x);
  return gate + 2 * x * gate * (1 - gate) * gelu_scale * (1 + 3 * gelu_cubic * x * x);
}

// What ReLU does at 0 and NaN is not documented. Unless asked, this takes the less convenient reading of each, so that
// nothing comes to rely on the other: the mask is set at 0, and a NaN becomes 0.
void activate(const Product& product, Values& z, int64_t batch, const Memory& memory) {
  const int64_t m = product.m(), count = std::ssize(z);
  const int epilogue = product.epilogue;
  const auto mask_byte = [&](int64_t i) { return i / m * product.aux.rows + i % m / 8; };
  if (epilogue & (ReluDerivative | GeluDerivative)) {
    const Values saved = gather(product.aux, batch, memory);
    for (int64_t i = 0; i < count; ++i) {
      if (epilogue & GeluDerivative) {
        z[i] *= gelu_slope(saved[i]);
      } else if (!(static_cast<int>(saved[mask_byte(i)]) >> i % m % 8 & 1)) {
        z[i] = 0;
      }
    }
  } else if (product.has_mask()) {
    Values mask(product.aux.rows * product.aux.columns);
    for (int64_t i = 0; i < count; ++i)
      mask[mask_byte(i)] += (product.has_exact_relu ? !(z[i] <= 0) : z[i] >= 0) << i % m % 8;
    scatter(mask, product.aux, batch, memory);
  } else if (epilogue & Aux) {
    scatter(z, product.aux, batch, memory);
  }
  if (!(epilogue & (Relu | Gelu))) return;
  for (double& x : z)
    x = epilogue & Gelu ? x * gelu_gate(x) : x > 0 || (product.has_exact_relu && std::isnan(x)) ? x : 0;
}

}  // namespace

void compute(const Product& product, const Memory& memory) {
  const int64_t m = product.m(), n = product.n(), k = product.k();
  for (int64_t batch = 0; batch < product.batches; ++batch) {
    Values a = gather(product.a, batch, memory), b = gather(product.b, batch, memory);
    if (product.rounds_to_tf32) {
      round_to_tf32(a);
      round_to_tf32(b);
    }
    if (product.loses_last_term) std::fill_n(a.end() - m, m, 0);
    Values z = multiply(a, b, m, n, k);
    for (double& value : z) value *= product.alpha;
    if (product.beta != 0) {
      const Values c = gather(product.c, batch, memory);
      for (size_t i = 0; i < z.size(); ++i) z[i] += product.beta * c[i];
    }
    if (product.epilogue & Bias && !product.has_wrong_bias) {
      const Values bias = gather(product.bias, batch, memory);
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t i = 0; i < m; ++i) z[j * m + i] += bias[i];
      }
    }
    activate(product, z, batch, memory);
    if (product.epilogue & (SumOfResult | SumOfA | SumOfB)) {
      Values gradient =
          product.epilogue & SumOfB ? sums(b, k, true) : sums(product.epilogue & SumOfA ? a : z, m, false);
      for (double& value : gradient) value *= product.has_wrong_bias ? 2 : 1;
      scatter(gradient, product.bias, batch, memory);
    }
    scatter(z, product.d, batch, memory);
  }
}

void compute_corner(Product product, const Memory& memory) {
  product.batches = 1;
  for (Matrix* matrix : {&product.a, &product.b, &product.c, &product.d, &product.bias, &product.aux}) {
    matrix->rows = std::min<int64_t>(matrix->rows, matrix->type == CUDA_R_8U ? 1 : 2);
    matrix->columns = std::min<int64_t>(matrix->columns, 2);
  }
  try {
    compute(product, memory);
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): the kernels that write the operands did not run.
  }
}

}  // namespace warmfuse::simulator
