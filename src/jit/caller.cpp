#include "jit/caller.h"

#include "jit/backend.h"

namespace warmfuse::exec {
namespace {

constinit thread_local Caller* innermost_caller = nullptr;

}  // namespace

Caller::Caller(Device gpu, void* its_stream, Address word)
    : device(gpu), stream(its_stream), error_word(word), outer_(innermost_caller) {
  backend_of(device).context();  // Which throws if the device cannot be used.
  innermost_caller = this;
}

Caller::~Caller() {
  innermost_caller = outer_;
  backend_of(device).leave(stream);
}

Caller* Caller::on(Device device) {
  return !device.is_cpu() && innermost_caller != nullptr && innermost_caller->device == device ? innermost_caller
                                                                                               : nullptr;
}

Buffer memory_for_call(std::int64_t bytes, Device device) {
  Caller* const caller = Caller::on(device);
  return caller != nullptr ? caller->allocate(bytes) : Buffer(bytes, device);
}

Address CallersContext::workspace(std::int64_t bytes) {
  // A run that tunes may want more, and the caller cannot be asked while it has the lock.
  if (bytes > workspace_.size()) return backend_of(caller_.device).context().allocator->workspace(bytes);
  return address_of(workspace_.data());
}

}  // namespace warmfuse::exec
