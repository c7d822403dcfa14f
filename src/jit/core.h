#pragma once

#include <utility>

#include "jit/build.h"
#include "warmfuse/device.h"

namespace warmfuse::exec {

/// A program that is ready to run: instructions in order, and a static memory plan. It never changes, so
/// calls, threads and backward nodes share it.
class Core {
 public:
  Core(ir::Program program, passes::PassMask disabled, Device device);
  /// From parts that no back end has made.
  explicit Core(Built built) : built_(std::move(built)) {}

  const CoreReport& report() const { return built_.report; }
  /// What its next run is likely to ask for.
  std::int64_t workspace_bytes() const { return report().workspace_bytes + built_.executable->added_workspace_bytes(); }
  const std::vector<std::int64_t>& result_bytes() const { return built_.result_bytes; }
  const std::vector<OutputView>& outputs() const { return built_.outputs; }

  /// `frame` has `first_input_slot` spare entries, then the address of each input and of each result buffer.
  /// If it throws, no input has changed.
  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars, const RunContext& context) const {
    return built_.executable->run(frame, scalars, context);
  }
  /// In the device's own context.
  RunNumber run(std::span<Address> frame, std::span<const Bits> scalars) const { return run(frame, scalars, context_); }

 private:
  RunContext context_;
  Built built_;
};

/// Returns this thread's workspace and scratch memory, and the idle memory of every device, to the system.
void release_unused_memory();

}  // namespace warmfuse::exec
