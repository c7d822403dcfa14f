#pragma once

#include <vector>

#include "jit/cuda/choice.h"
#include "jit/cuda/gemm_call.h"
#include "jit/cuda/lowering.h"

namespace warmfuse::exec::cuda {

/// A matmul and its epilogue, divided between cuBLASLt and generated kernels.
struct MatmulDivision {
  std::vector<PlacedLoop> before;
  GemmProblem problem;
  std::vector<PlacedLoop> after;
  /// What its places take of the scratch memory, from where that ended when the choice was made.
  std::int64_t scratch_bytes = 0;
};

/// Its ways are each of the library's algorithms for each division. These differ in their epilogues, and the first is
/// the usual one.
Choice matmul_choice(Gpu& gpu, std::vector<MatmulDivision> divisions, std::vector<Written> results);

}  // namespace warmfuse::exec::cuda
