#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "jit/cuda/gemm_call.h"
#include "jit/cuda/launch.h"

namespace warmfuse::exec::cuda {

/// One call of cuBLASLt, with its algorithm chosen.
class Gemm final : public Launch {
 public:
  /// Names for the algorithms that the library offers, its favourite first.
  static std::vector<std::string> algorithms(Gpu& gpu, const GemmProblem& problem);
  /// With the first algorithm that runs and gives warmfuse's values, trying `preferred` before the rest. Null if there
  /// is none.
  static std::unique_ptr<Gemm> plan(Gpu& gpu, const GemmProblem& problem, std::string_view preferred);
  Gemm(Gpu& gpu, const GemmProblem& problem) : problem_(problem), call_(gpu, problem) {}

  const GemmProblem& problem() const { return problem_; }

  void enqueue(Frame frame, const RunContext& context) const override;
  std::string name() const override { return describe(problem_); }

 private:
  GemmProblem problem_;
  GemmCall call_;
  Algorithm algorithm_{};
};

}  // namespace warmfuse::exec::cuda
