// A matmul with its epilogue, and what the documentation says that it gives. Matrices are packed and column-major.
#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <vector>

namespace warmfuse::probe {

using Values = std::vector<double>;

struct Precision {
  const char* name;
  cudaDataType input;
  cudaDataType output;
  cublasComputeType_t compute;
  double limit;  ///< The largest error, over the largest value, that rounding explains.
};

enum class Activation : uint8_t { None, Relu, Gelu, ReluDerivative, GeluDerivative };
/// What the bias pointer is for.
enum class Vector : uint8_t { None, Bias, SumOfResult, SumOfA, SumOfB };

struct Epilogue {
  const char* name;
  cublasLtEpilogue_t value;
  Activation activation;
  Vector vector;
  bool saves;

  bool reads_saved() const { return activation >= Activation::ReluDerivative; }
  bool has_mask() const {
    return activation == Activation::ReluDerivative || (saves && activation == Activation::Relu);
  }
  bool sums() const { return vector >= Vector::SumOfResult; }
};

const std::vector<Precision>& precisions();
const std::vector<Epilogue>& epilogues();
const Epilogue& epilogue(cublasLtEpilogue_t value);

struct Problem {
  Precision precision;
  Epilogue epilogue;
  int64_t m, n, k;
  bool transpose_a = false, transpose_b = false;
  double alpha = 1, beta = 0;
  bool in_place = true;

  int64_t vector_length() const { return epilogue.vector == Vector::SumOfB ? n : m; }
  /// In bits for a mask.
  int64_t saved_ld() const { return epilogue.has_mask() ? (m + 127) / 128 * 128 : (m + 7) / 8 * 8; }
};

/// `saved` holds the activation's input, m by n. Of a mask only the signs count.
struct Inputs {
  Values a, b, c, vector, saved;
};
struct Outputs {
  Values d, vector, saved;
};

/// Values that the problem's types hold exactly. Sums are given a `vector` too, which they must overwrite.
Inputs random_inputs(const Problem& problem);
Outputs reference(const Problem& problem, const Inputs& inputs);

/// The largest difference over the largest expected value; infinite for a NaN.
double relative_error(const Values& actual, const Values& expected);
/// The worst over all that the epilogue writes. A mask's bit may differ where the input is within rounding of 0.
double relative_error(const Problem& problem, const Outputs& actual, const Outputs& expected);

size_t size_of(cudaDataType type);
std::vector<std::byte> encode(const Values& values, cudaDataType type);
Values decode(const std::vector<std::byte>& bytes, cudaDataType type);

}  // namespace warmfuse::probe
