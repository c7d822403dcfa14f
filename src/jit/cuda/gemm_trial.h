#pragma once

#include <array>

#include "jit/cuda/gemm_call.h"

namespace warmfuse::exec::cuda {

/// Runs a matmul of the real size on operands in the workspace, which are nearly all zeros. The GPU must be in use,
/// and between runs, for as long as this lives.
class GemmTrial {
 public:
  GemmTrial(Gpu& gpu, const GemmCall& call, const GemmProblem& problem);

  /// Whether the library takes the call. This does not wait for the GPU.
  bool launches(const Algorithm& algorithm) const;
  /// Whether it also gives warmfuse's values: in the result, the saved value and the bias gradient.
  bool is_right(const Algorithm& algorithm) const;

 private:
  Gpu& gpu_;
  const GemmCall& call_;
  GemmProblem problem_;
  std::array<Address, first_input_slot> frame_{};
  std::int64_t bytes_ = 0;
};

}  // namespace warmfuse::exec::cuda
