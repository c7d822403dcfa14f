// Work is queued, and runs only when the host waits for it. So a missing synchronisation always shows.
#pragma once

#include <cuda.h>

#include <functional>

#include "simulator/control.h"

namespace warmfuse::simulator {

/// One piece of work. Whatever it takes by value was fixed when it was made.
struct Node {
  enum Kind : uint8_t { Kernel, Upload, Download, DeviceCopy, Memset, Matmul };
  Kind kind;
  std::function<void()> run;
  bool runs_dry = false;
  Conduct conduct = {.milliseconds = 0.001};
};

/// Queues the node, or adds it to the stream's capture.
void enqueue(CUstream stream, Node node);
bool is_capturing(CUstream stream);

/// Fails, and spoils the captures, if any in progress forbids calls such as an allocation.
void forbid_during_capture();

/// Each runs the work, and fails with a sticky error if the work does.
void synchronize(CUstream stream);
void synchronize_device();
/// Waits, with the device locked, for the kernels that wait for other processes.
void await_waiting_kernels();

void drop_pending_work();

}  // namespace warmfuse::simulator
