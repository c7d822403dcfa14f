// Runs a problem on the device, by the raw libraries alone.
#pragma once

#include <cuda.h>

#include <map>
#include <optional>
#include <string>

#include "gpu_probe/problem.h"

namespace warmfuse::probe {

enum class Way : uint8_t {
  Fused,
  Twin,   ///< A plain matmul, and then one simple kernel.
  Plain,  ///< The plain matmul alone, which no twin can beat.
};

struct Attempt {
  int algorithms = 0;
  std::string refusal;
  std::optional<Outputs> outputs;
};

/// Device 0. It lives as long as the process, which frees what it holds. Driver errors are thrown.
class Gpu {
 public:
  /// No operand will have more than `elements`.
  explicit Gpu(size_t elements);

  const std::string& description() const { return description_; }
  bool supports(const Precision& precision) const { return precision.input != CUDA_R_16BF || architecture_ >= 80; }

  Attempt run(const Problem& problem, const Inputs& inputs, Way way = Way::Fused);

  /// Fills the operands with random numbers, for timing.
  void fill(const Precision& precision);
  /// Microseconds a call, unless it is refused.
  std::optional<double> time(const Problem& problem, Way way, int repeats);

  /// The bytes that a plain copy reads and writes, in GB a second.
  double copy_gbps(size_t bytes);
  /// On one rank, launched plainly and from a graph. Empty where NCCL is missing.
  std::optional<bool> all_reduce_is_right();

 private:
  class Matmul;

  void compile_twins();
  void upload(CUdeviceptr to, const std::vector<std::byte>& bytes);
  std::vector<std::byte> download(CUdeviceptr from, size_t count);
  void upload_saved(const Problem& problem, const Values& saved);
  Values download_saved(const Problem& problem);
  void launch_twin(const Problem& problem);

  size_t elements_;
  int architecture_ = 0;
  std::string description_;
  CUstream stream_ = nullptr;
  CUevent start_ = nullptr, end_ = nullptr;
  cublasLtHandle_t library_ = nullptr;
  std::map<cudaDataType, CUfunction> twins_;
  CUdeviceptr a_ = 0, b_ = 0, c_ = 0, d_ = 0, vector_ = 0, saved_ = 0, workspace_ = 0;
};

}  // namespace warmfuse::probe
