#pragma once

#include <memory>
#include <optional>

#include "jit/cuda/launch.h"

namespace warmfuse::exec::cuda {

/// A stack of row-major matrices. Strides are in elements.
struct Matrix {
  Place place;
  DType dtype = DType::Float32;
  /// From row to row; or, if it is stored transposed, from column to column.
  std::int64_t stride = 0;
  std::int64_t batch_stride = 0;
  bool transposed = false;
};

/// d = epilogue(a·b + c), where d has `rows` by `columns`.
struct GemmProblem {
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  Matrix a;
  Matrix b;
  std::optional<Matrix> c = {};
  Matrix d = {};
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  /// The bias, or its gradient: dense, of d's dtype, and aligned to 16.
  std::optional<Place> bias = {};
  /// GELU's input; or ReLU's mask, whose stride is in bits.
  std::optional<Matrix> aux = {};
};

/// One call of cuBLASLt, with its algorithm chosen.
class Gemm final : public Launch {
 public:
  /// Null if the library refuses, or if its activation does not give warmfuse's values.
  static std::unique_ptr<Gemm> plan(Gpu& gpu, const GemmProblem& problem);

  const GemmProblem& problem() const { return problem_; }
  /// Becomes the same call as `other`.
  void replace_with(Gemm&& other);

  void enqueue(Frame frame, const RunContext& context) const override;
  std::string name() const override;

 private:
  struct Library;
  struct Plan;

  cublasStatus_t call(const GemmProblem& places, Frame frame, CUstream stream) const;
  bool passes_trial(Gpu& gpu) const;

  GemmProblem problem_;
  std::shared_ptr<Plan> plan_;
};

}  // namespace warmfuse::exec::cuda
