#pragma once

#include <memory>
#include <string>
#include <vector>

#include "jit/cuda/gpu.h"
#include "support/function_ref.h"
#include "support/trace.h"

namespace warmfuse::exec::cuda {

/// Times the instructions of one run with events, and adds them to the stream's track once the GPU has got there.
/// Its GPU must be in use.
class RunTimer {
 public:
  RunTimer(Gpu& gpu, CUstream stream);
  RunTimer(const RunTimer&) = delete;
  RunTimer& operator=(const RunTimer&) = delete;
  ~RunTimer();

  /// Ends a span that began at the last call.
  void lap(trace::Category category, std::string name, trace::Args args);

  struct Run;

 private:
  Gpu& gpu_;
  CUstream stream_;
  std::unique_ptr<Run> run_;
};

/// Has `work` queue its work `count` times, waits for it, and gives the least time that it took.
float least_milliseconds(CUstream stream, int count, FunctionRef<void()> work);

/// Under Nsight, repeats the trace's spans as NVTX ranges.
void mirror_spans_to_nvtx();

}  // namespace warmfuse::exec::cuda
