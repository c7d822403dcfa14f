#include "gpu_probe/problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <random>

#include "simulator/halves.h"

namespace warmfuse::probe {
namespace {

simulator::HalfFormat format_of(cudaDataType type) {
  return type == CUDA_R_16BF ? simulator::bfloat16 : simulator::float16;
}

double largest(const Values& values) {
  double result = 0;
  for (const double value : values) result = std::max(result, std::abs(value));
  return result;
}

double activate(Activation activation, double z, double saved) {
  const double scale = std::sqrt(2 / std::numbers::pi);
  const auto inner = [&](double x) { return scale * (x + 0.044715 * x * x * x); };
  switch (activation) {
    case Activation::None: return z;
    case Activation::Relu: return std::max(z, 0.0);
    case Activation::Gelu: return z / 2 * (1 + std::tanh(inner(z)));
    case Activation::ReluDerivative: return saved > 0 ? z : 0;
    case Activation::GeluDerivative:
      return z / 2 *
             (1 + std::tanh(inner(saved)) +
              saved * scale * (1 + 0.134145 * saved * saved) / std::pow(std::cosh(inner(saved)), 2));
  }
  return z;
}

}  // namespace

const std::vector<Precision>& precisions() {
  static const std::vector<Precision> all = {
      {"f32", CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1e-5},
      {"tf32", CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32, 3e-3},
      {"bf16", CUDA_R_16BF, CUDA_R_16BF, CUBLAS_COMPUTE_32F, 1e-2},
      {"bf16>f32", CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F, 1e-5},
      {"f16", CUDA_R_16F, CUDA_R_16F, CUBLAS_COMPUTE_32F, 2e-3},
      {"f64", CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F, 1e-13},
  };
  return all;
}

const std::vector<Epilogue>& epilogues() {
#define EPILOGUE(name, activation, vector, saves) \
  Epilogue { #name, CUBLASLT_EPILOGUE_##name, Activation::activation, Vector::vector, saves }
  static const std::vector<Epilogue> all = {
      EPILOGUE(DEFAULT, None, None, false),
      EPILOGUE(BIAS, None, Bias, false),
      EPILOGUE(RELU, Relu, None, false),
      EPILOGUE(RELU_BIAS, Relu, Bias, false),
      EPILOGUE(RELU_AUX, Relu, None, true),
      EPILOGUE(RELU_AUX_BIAS, Relu, Bias, true),
      EPILOGUE(GELU, Gelu, None, false),
      EPILOGUE(GELU_BIAS, Gelu, Bias, false),
      EPILOGUE(GELU_AUX, Gelu, None, true),
      EPILOGUE(GELU_AUX_BIAS, Gelu, Bias, true),
      EPILOGUE(DRELU, ReluDerivative, None, false),
      EPILOGUE(DRELU_BGRAD, ReluDerivative, SumOfResult, false),
      EPILOGUE(DGELU, GeluDerivative, None, false),
      EPILOGUE(DGELU_BGRAD, GeluDerivative, SumOfResult, false),
      EPILOGUE(BGRADA, None, SumOfA, false),
      EPILOGUE(BGRADB, None, SumOfB, false),
  };
  return all;
}

const Epilogue& epilogue(cublasLtEpilogue_t value) {
  return *std::find_if(epilogues().begin(), epilogues().end(),
                       [&](const Epilogue& entry) { return entry.value == value; });
}

Inputs random_inputs(const Problem& problem) {
  std::minstd_rand generator(problem.m * problem.n + problem.k);
  const auto draw = [&](int64_t count, double range, cudaDataType type) {
    Values values(count);
    for (double& value : values) value = std::uniform_real_distribution(-range, range)(generator);
    return decode(encode(values, type), type);
  };
  const cudaDataType input = problem.precision.input, output = problem.precision.output;
  return {draw(problem.m * problem.k, 1, input), draw(problem.k * problem.n, 3 / std::sqrt(problem.k), input),
          draw(problem.m * problem.n, 1, output), draw(problem.vector_length(), 1, output),
          draw(problem.m * problem.n, 3, output)};
}

Outputs reference(const Problem& problem, const Inputs& inputs) {
  const int64_t m = problem.m, n = problem.n, k = problem.k;
  const Epilogue& own = problem.epilogue;
  const auto a = [&](int64_t i, int64_t p) { return inputs.a[problem.transpose_a ? i * k + p : p * m + i]; };
  const auto b = [&](int64_t p, int64_t j) { return inputs.b[problem.transpose_b ? p * n + j : j * k + p]; };
  Outputs result{Values(m * n), Values(own.sums() ? problem.vector_length() : 0), Values(own.saves ? m * n : 0)};
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = 0; i < m; ++i) {
      const int64_t at = j * m + i;
      double z = problem.beta * inputs.c[at] + (own.vector == Vector::Bias ? inputs.vector[i] : 0);
      for (int64_t p = 0; p < k; ++p) z += problem.alpha * a(i, p) * b(p, j);
      result.d[at] = activate(own.activation, z, inputs.saved[at]);
      if (own.saves) result.saved[at] = z;
      if (own.vector == Vector::SumOfResult) result.vector[i] += result.d[at];
    }
  }
  if (own.vector == Vector::SumOfA || own.vector == Vector::SumOfB) {
    for (int64_t i = 0; i < problem.vector_length(); ++i) {
      for (int64_t p = 0; p < k; ++p) result.vector[i] += own.vector == Vector::SumOfA ? a(i, p) : b(p, i);
    }
  }
  return result;
}

double relative_error(const Values& actual, const Values& expected) {
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (std::isnan(actual.at(i))) return INFINITY;
    worst = std::max(worst, std::abs(actual[i] - expected[i]));
  }
  return worst == 0 ? 0 : worst / largest(expected);
}

double relative_error(const Problem& problem, const Outputs& actual, const Outputs& expected) {
  Values saved = actual.saved;
  if (problem.epilogue.has_mask()) {
    for (size_t i = 0; i < saved.size(); ++i)
      saved[i] = (saved[i] > 0) == (expected.saved[i] > 0) ? expected.saved[i] : 0;
  }
  return std::max({relative_error(actual.d, expected.d), relative_error(actual.vector, expected.vector),
                   relative_error(saved, expected.saved)});
}

size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

std::vector<std::byte> encode(const Values& values, cudaDataType type) {
  const size_t size = size_of(type);
  std::vector<std::byte> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t bits = std::bit_cast<uint64_t>(values[i]);
    if (size == 4) bits = std::bit_cast<uint32_t>(static_cast<float>(values[i]));
    if (size == 2) bits = format_of(type).encode(values[i]);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

Values decode(const std::vector<std::byte>& bytes, cudaDataType type) {
  const size_t size = size_of(type);
  Values values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] = size == 8   ? std::bit_cast<double>(bits)
                : size == 4 ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                            : format_of(type).decode(bits);
  }
  return values;
}

}  // namespace warmfuse::probe
