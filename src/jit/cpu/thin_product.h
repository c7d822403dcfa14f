#pragma once

#include <cstdint>

#include "jit/cpu/bound_loop.h"
#include "jit/cpu/gemm.h"
#include "jit/cpu/matmul_split.h"

namespace warmfuse::exec::cpu {

/// Multiplies a few rows by a large matrix, as generating text does. That is as fast as B can be read, so a loop kernel
/// reads B once where it lies, and nothing is packed. Each element is the sum, in order, of one partial sum per
/// `depth_step`.
class ThinProduct {
 public:
  static bool suits(const Gemm::Form& form, std::int64_t rows);

  ThinProduct(const Context& context, const Gemm::Form& form, std::int64_t rows);

  std::int64_t depth_step() const { return depth_step_; }
  /// Tasks that each read long runs of B.
  MatmulSplit split(const MatmulSizes& sizes) const;
  /// As `Gemm::multiply`, for a job with all the rows. The listener hears only of what is finished.
  void multiply(const Gemm::Job& job, const Gemm::Listener& listener) const;

 private:
  /// For a transposed B: each of its columns gives one dot product for each row.
  void add_up_columns(const Gemm::Job& job, const Block& part, const Matrix& product) const;
  /// For any other: its rows of one step of the depth, each times an element of A.
  void add_up_rows(const Gemm::Job& job, const Block& part, std::int64_t first_depth, const Matrix& product) const;

  bool b_transposed_;
  DType sums_;
  std::int64_t depth_step_;
  BoundLoop loop_;
};

}  // namespace warmfuse::exec::cpu
