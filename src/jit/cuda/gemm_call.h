#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/key.h"
#include "jit/cuda/gpu.h"
#include "jit/instruction.h"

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
  /// Whether float32 operands may be rounded to TF32.
  bool tf32 = false;
};

std::string describe(const GemmProblem& problem);

/// Whether its rows are less than 2 GiB apart. Past that, cuBLASLt 12.6 to 13.1 may give wrong results from sm_90 on.
bool library_can_step_over(const Matrix& matrix);

/// Covers all of a problem but its sizes, strides and places.
cache::Hasher hash_kind(const GemmProblem& problem);

using Algorithm = cublasLtMatmulAlgo_t;

/// cuBLASLt's descriptors for a problem. Its GPU must be in use for each call.
class GemmCall {
 public:
  GemmCall(Gpu& gpu, const GemmProblem& problem);

  /// What the library offers, its favourite first, less what it is known to get wrong.
  std::vector<Algorithm> algorithms(const GemmProblem& problem) const;
  /// `places` differs from the problem only in its places.
  cublasStatus_t enqueue(const Algorithm& algorithm, const GemmProblem& places, Frame frame, CUstream stream) const;

  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

 private:
  struct Session;
  void point_at(const GemmProblem& problem, Address bias, Address aux) const;

  const Session* session_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_;
  Owned<cublasLtMatrixLayout_t> b_;
  Owned<cublasLtMatrixLayout_t> c_;
  Owned<cublasLtMatrixLayout_t> d_;
};

}  // namespace warmfuse::exec::cuda
