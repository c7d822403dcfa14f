// The one simulated device, and the frame around every entry point.
#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "simulator/control.h"
#include "simulator/fault.h"
#include "simulator/memory.h"

namespace warmfuse::simulator {

/// All of it is guarded by `mutex`.
struct Device {
  Device();

  /// Prints the message, and keeps it for tests.
  void report(const std::string& message);

  int architecture;
  int multiprocessors;
  int count;
  int64_t memory_limit;
  Algorithms algorithms;
  bool is_dry;
  int max_shared_bytes;  ///< For one block, after opting in.

  std::mutex mutex;
  Memory memory;
  Counters counters;
  std::vector<std::function<bool()>> waiting_kernels;
  std::function<Conduct(const Work&)> conduct;
  /// The made-up times of all the work that has run.
  double milliseconds = 0;
  int context_references = 0;
  CUresult sticky_error = CUDA_SUCCESS;
  std::string diagnosis;
};

Device& device();

enum class Needs : uint8_t {
  Nothing,
  Driver,   ///< cuInit has been called, in this process.
  Context,  ///< The calling thread has a current context, and that has no sticky error.
};

/// Runs the body of an entry point under the device's lock, and reports a Fault as its result.
CUresult entry_point(const char* name, Needs needs, const std::function<void()>& body);

/// Where an entry point puts a result.
template <class T>
T& out(T* pointer) {
  if (!pointer) fail(CUDA_ERROR_INVALID_VALUE, "a null pointer for a result");
  return *pointer;
}

/// The live objects of one kind. No handle is given twice, so one that was destroyed is always noticed.
template <class Handle, class T>
class Handles {
 public:
  static Handles& all() {
    static auto& instance = *new Handles;
    return instance;
  }

  Handle add(std::shared_ptr<T> object) {
    const auto handle = reinterpret_cast<Handle>(next_ += 16);  // NOLINT(performance-no-int-to-ptr)
    objects_[handle] = std::move(object);
    return handle;
  }
  const std::shared_ptr<T>& at(Handle handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) fail(CUDA_ERROR_INVALID_HANDLE, "a handle that is null, destroyed or of another kind");
    return found->second;
  }
  std::shared_ptr<T> remove(Handle handle) {
    std::shared_ptr<T> object = at(handle);
    objects_.erase(handle);
    return object;
  }

 private:
  std::map<Handle, std::shared_ptr<T>> objects_;
  uintptr_t next_ = reinterpret_cast<uintptr_t>(this) << 16;
};

}  // namespace warmfuse::simulator
