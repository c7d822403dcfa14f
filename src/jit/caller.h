#pragma once

#include <cstdint>

#include "jit/executable.h"

namespace warmfuse::exec {

/// Another library, for which this thread uses one GPU until the end of the scope. The thread's work there is queued on
/// that library's stream, runs take their results and workspace from it, and its memory is borrowed as it is.
class Caller {
 public:
  /// `word` is the error word: zeroed memory for a `codegen::cuda::Failure`, which outlives the queued work.
  Caller(Device gpu, void* its_stream, Address word);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  virtual ~Caller();

  /// This thread's, if it is for that device.
  static Caller* on(Device device);

  /// Memory for work on `stream`, aligned to 256 bytes. It is never called under a lock, so it may run any code.
  virtual Buffer allocate(std::int64_t bytes) = 0;

  const Device device;
  void* const stream;
  const Address error_word;
  /// Whether a check has been queued since the error word was last read. The library must then look at the word.
  bool has_unread_checks = false;

 private:
  Caller* outer_;
};

/// Memory from the device's `Caller`, or else from its pool. Not for what later calls use, which may be on other
/// streams.
Buffer memory_for_call(std::int64_t bytes, Device device);

/// The context of one run for a caller, with its workspace.
class CallersContext final : Allocator {
 public:
  CallersContext(Caller& caller, std::int64_t workspace_bytes)
      : caller_(caller), workspace_(workspace_bytes == 0 ? Buffer() : caller.allocate(workspace_bytes)) {}

  RunContext get() { return {.stream = caller_.stream, .allocator = this, .error_word = caller_.error_word}; }

 private:
  Address workspace(std::int64_t bytes) override;

  const Caller& caller_;
  Buffer workspace_;
};

}  // namespace warmfuse::exec
