#include "jit/cuda/gemm_trial.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "support/arithmetic.h"
#include "support/element.h"

namespace warmfuse::exec::cuda {
namespace {

/// The tanh form, or its derivative.
double tanh_gelu_of(double x, bool slope) {
  constexpr double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const double gate = (1 + std::tanh(scale * x * (1 + 0.044715 * x * x))) / 2;
  return slope ? gate + 2 * gate * (1 - gate) * scale * x * (1 + 3 * 0.044715 * x * x) : x * gate;
}

/// Values for the first two rows and columns of a problem, and what should come of them. Every product and sum is exact
/// in bfloat16.
class Corner {
 public:
  /// The problem has at least two rows, columns and terms.
  Corner(Gpu& gpu, const GemmProblem& problem, Frame frame) : gpu_(gpu), problem_(problem), frame_(frame) {}

  void write() const {
    for (int k = 0; k < side; ++k) {
      for (int row = 0; row < side; ++row) put(problem_.a, row, k, a(row, k));
      for (int column = 0; column < side; ++column) put(problem_.b, k, column, b(k, column));
    }
    for (int row = 0; row < side; ++row) {
      for (int column = 0; column < side; ++column) {
        if (problem_.c) put(*problem_.c, row, column, residual(row, column));
        if (is(CUBLASLT_EPILOGUE_DGELU)) put(*problem_.aux, row, column, saved(row, column));
      }
      if (is(CUBLASLT_EPILOGUE_DRELU)) put(mask(), row, 0, 1 << row);
    }
    // A bias gradient must replace what is there.
    for (int i = 0; problem_.bias && i < side; ++i) put(bias_row(), 0, i, is(CUBLASLT_EPILOGUE_BIAS) ? bias(i) : 1);
  }

  bool has_right_results() const {
    for (int row = 0; row < side; ++row) {
      for (int column = 0; column < side; ++column) {
        if (!holds(problem_.d, row, column, result(row, column))) return false;
        if (is(CUBLASLT_EPILOGUE_GELU_AUX) && !holds(*problem_.aux, row, column, sum(row, column))) return false;
        // The gradient passes at NaN, and not at 0.
        if (is(CUBLASLT_EPILOGUE_RELU_AUX) && (get(mask(), row, 0).integer() >> column & 1) == (sum(row, column) <= 0))
          return false;
      }
    }
    if (!problem_.bias || is(CUBLASLT_EPILOGUE_BIAS)) return true;
    return holds(bias_row(), 0, 0, bias_gradient(0)) && holds(bias_row(), 0, 1, bias_gradient(1));
  }

 private:
  static constexpr int side = 2;

  bool is(cublasLtEpilogue_t part) const { return (problem_.epilogue & part) == part; }

  // Before a ReLU the first row is NaN, and the second is 0 and a positive number.
  double a(int row, int k) const {
    constexpr std::array<std::array<double, side>, side> values{{{-1.25, 0.5}, {0.75, 0.25}}};
    return is(CUBLASLT_EPILOGUE_RELU) && row == 0 ? std::nan("") : values[row][k];
  }
  double b(int k, int column) const {
    constexpr std::array<std::array<double, side>, side> values{{{1, -0.5}, {0.5, 1}}};
    return is(CUBLASLT_EPILOGUE_RELU) && column == 0 ? 0 : values[column][k];
  }
  static double bias(int column) { return 0.375 * column; }
  static double residual(int row, int column) { return (0.5 - 0.25 * row) * column; }
  static double saved(int row, int column) { return 0.75 * row + 0.5 * column - 1.25; }

  double sum(int row, int column) const {
    double total = (is(CUBLASLT_EPILOGUE_BIAS) ? bias(column) : 0) + (problem_.c ? residual(row, column) : 0);
    for (int k = 0; k < side; ++k) total += a(row, k) * b(k, column);
    return total;
  }

  double result(int row, int column) const {
    const double x = sum(row, column);
    if (is(CUBLASLT_EPILOGUE_DGELU)) return x * tanh_gelu_of(saved(row, column), true);
    if (is(CUBLASLT_EPILOGUE_DRELU)) return row == column ? x : 0;
    if (is(CUBLASLT_EPILOGUE_GELU)) return tanh_gelu_of(x, false);
    return is(CUBLASLT_EPILOGUE_RELU) && x < 0 ? 0 : x;
  }

  /// The library's A is this problem's b.
  double bias_gradient(int i) const {
    if (!is(CUBLASLT_EPILOGUE_BGRADA) && !is(CUBLASLT_EPILOGUE_BGRADB)) return result(0, i) + result(1, i);
    double total = 0;
    for (int k = 0; k < side; ++k) total += is(CUBLASLT_EPILOGUE_BGRADA) ? b(k, i) : a(i, k);
    return total;
  }

  Matrix bias_row() const { return {.place = *problem_.bias, .dtype = problem_.d.dtype}; }
  Matrix mask() const {
    return {.place = problem_.aux->place, .dtype = DType::UInt8, .stride = problem_.aux->stride / 8};
  }

  Address address(const Matrix& matrix, std::int64_t row, std::int64_t column) const {
    if (matrix.transposed) std::swap(row, column);
    return matrix.place.in(frame_) + (row * matrix.stride + column) * size_of(matrix.dtype);
  }
  void put(const Matrix& matrix, std::int64_t row, std::int64_t column, Scalar value) const {
    const Bits bits = encode(value, matrix.dtype);
    gpu_.upload(address(matrix, row, column), reinterpret_cast<const std::byte*>(&bits), size_of(matrix.dtype));
  }
  Scalar get(const Matrix& matrix, int row, int column) const {
    Bits bits = 0;
    gpu_.peek(reinterpret_cast<std::byte*>(&bits), address(matrix, row, column), size_of(matrix.dtype));
    return decode(bits, matrix.dtype);
  }
  bool holds(const Matrix& matrix, int row, int column, double expected) const {
    const double found = get(matrix, row, column).real();
    return std::isnan(expected) ? std::isnan(found)
                                : std::abs(found - expected) <= (is_half(matrix.dtype) ? 1e-2 : 1e-6);
  }

  Gpu& gpu_;
  const GemmProblem& problem_;
  Frame frame_;
};

}  // namespace

GemmTrial::GemmTrial(Gpu& gpu, const GemmCall& call, const GemmProblem& problem)
    : gpu_(gpu), call_(call), problem_(problem) {
  const auto relocate = [&](Place& place, std::int64_t size) {
    place = {workspace_slot, bytes_ + (place.offset & (gpu_input_alignment - 1))};
    bytes_ = round_up(place.offset + size, 256);
  };
  const auto relocate_matrix = [&](Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    const std::int64_t span = (matrix.transposed ? columns : rows) * matrix.stride;
    relocate(matrix.place, ((problem.batches - 1) * matrix.batch_stride + span) * size_of(matrix.dtype));
  };
  relocate_matrix(problem_.a, problem.rows, problem.depth);
  relocate_matrix(problem_.b, problem.depth, problem.columns);
  relocate_matrix(problem_.d, problem.rows, problem.columns);
  if (problem_.c) relocate_matrix(*problem_.c, problem.rows, problem.columns);
  if (problem_.aux) relocate_matrix(*problem_.aux, problem.rows, problem.columns);
  if (problem_.bias) relocate(*problem_.bias, std::max(problem.rows, problem.columns) * size_of(problem.d.dtype));
  frame_[workspace_slot] = gpu.workspace(bytes_);
  zero_on(gpu.stream(), frame_[workspace_slot], bytes_);
}

bool GemmTrial::launches(const Algorithm& algorithm) const {
  return call_.enqueue(algorithm, problem_, frame_, gpu_.stream()) == CUBLAS_STATUS_SUCCESS;
}

bool GemmTrial::is_right(const Algorithm& algorithm) const {
  const Corner corner(gpu_, problem_, frame_);
  corner.write();
  return launches(algorithm) && corner.has_right_results();
}

}  // namespace warmfuse::exec::cuda
