#pragma once

#include <cstddef>
#include <vector>

#include "jit/cuda/choice.h"

namespace warmfuse::exec::cuda {

/// What one way has written, to check another against: some runs of each result, from its first element to its last.
/// The GPU must be in use. Reading them waits for it.
class ResultSample {
 public:
  ResultSample(Gpu& gpu, const Choice& choice, Frame frame);

  /// Overwrites the runs, so that a way which leaves them alone does not pass.
  void spoil() const;
  /// Whether they hold the same values again, to rounding.
  bool is_restored() const;

 private:
  struct Part {
    DType dtype;
    double tolerance;
    std::int64_t run_bytes;
    std::vector<Address> runs = {};
    std::vector<std::byte> expected = {};
  };
  std::vector<std::byte> read(const Part& part) const;

  Gpu& gpu_;
  std::vector<Part> parts_;
};

}  // namespace warmfuse::exec::cuda
