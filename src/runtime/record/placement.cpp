#include "warmfuse/placement.h"

#include <atomic>
#include <utility>

#include "jit/backend.h"
#include "jit/executable.h"
#include "runtime/record/modes.h"
#include "runtime/record/recorder.h"
#include "support/settings.h"

namespace warmfuse {
namespace {

Device checked(Device device) {
  exec::backend_of(device).context();  // Which throws if the device cannot be used.
  return device;
}

std::atomic<Device>& process_default() {
  static std::atomic<Device> device = settings().device < 0 ? Device::cpu() : Device::cuda(settings().device);
  return device;
}

}  // namespace

int cuda_device_count() { return exec::cuda::device_count(); }

Device default_device() {
  const std::optional<Device>& scoped = runtime::thread_modes.device;
  return scoped ? *scoped : process_default().load(std::memory_order_relaxed);
}

void set_default_device(Device device) { process_default() = checked(device); }

DeviceScope::DeviceScope(Device device) : previous_(std::exchange(runtime::thread_modes.device, checked(device))) {}

DeviceScope::~DeviceScope() { runtime::thread_modes.device = previous_; }

void synchronize(Device device) {
  const exec::Backend& backend = exec::backend_of(device);
  if (!backend.queues_work) return;
  if (runtime::recording().depth > 0) runtime::end_segment("it calls synchronize");
  backend.synchronize();
}

Tensor Tensor::to(Device device) const {
  if (runtime::impl_of("to", *this).device() == checked(device)) return *this;
  return runtime::record([&] {
    const ir::Value value = runtime::value_of("to", *this);
    return runtime::tensor_of(runtime::builder().add(ir::Op::Alias, value.dtype(), value.shape(), {value.id}), device);
  });
}

}  // namespace warmfuse
