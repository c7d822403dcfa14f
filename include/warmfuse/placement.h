#pragma once

#include <optional>

#include "warmfuse/device.h"

#pragma GCC visibility push(default)

// Choosing the device of new tensors, and waiting for a device.
namespace warmfuse {

/// The number of GPUs; 0 if none can be used, as when the driver or a library is missing. `warmfuse info` says why.
int cuda_device_count();

/// Where new tensors and modules are made: the device of this thread's innermost `DeviceScope`, or else the process's.
Device default_device();
/// Sets the process's default, which starts as WARMFUSE_DEVICE or the CPU. Throws if the device cannot be used.
void set_default_device(Device device);

/// Makes `device` this thread's default until the end of the scope. Throws if it cannot be used.
class DeviceScope {
 public:
  [[nodiscard]] explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  std::optional<Device> previous_;
};

/// Waits for the work queued on a GPU, and throws if any of it failed. Reading a tensor's value does the same.
void synchronize(Device device = default_device());

}  // namespace warmfuse

#pragma GCC visibility pop
