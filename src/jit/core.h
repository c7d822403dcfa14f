#pragma once

#include <memory>
#include <vector>

#include "jit/instruction.h"
#include "jit/memory_plan.h"
#include "passes/pipeline.h"
#include "support/element.h"

namespace warmfuse::exec {

/// What a core is made of, and what making it took.
struct CoreReport {
  std::int64_t instructions = 0;
  std::int64_t matmuls = 0;
  std::int64_t workspace_bytes = 0;
  /// The memory that the core keeps alive, counting shared machine code in full.
  std::int64_t bytes = 0;
  std::int64_t kernels_compiled = 0;
  std::int64_t kernels_loaded = 0;
};

/// A program that is ready to run: instructions in order, and a static memory plan. It never changes, so
/// calls, threads and backward nodes share it. The workspace is the running thread's, shared by all cores.
class Core {
 public:
  Core(ir::Program program, passes::PassMask disabled);

  const CoreReport& report() const { return report_; }
  const std::vector<std::int64_t>& result_bytes() const { return result_bytes_; }
  const std::vector<OutputView>& outputs() const { return outputs_; }

  /// `frame` has `first_input_slot` spare entries, then the address of each input and of each result buffer.
  /// If it throws, no input has changed.
  void run(std::span<Address> frame, std::span<const Bits> scalars) const;

 private:
  std::vector<std::unique_ptr<const Instruction>> instructions_;
  std::vector<LateCopy> late_copies_;
  std::vector<std::int64_t> result_bytes_;
  std::vector<OutputView> outputs_;
  CoreReport report_;
};

/// Returns this thread's workspace to the system.
void release_workspace();

}  // namespace warmfuse::exec
