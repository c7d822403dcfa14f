#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "jit/memory.h"
#include "warmfuse/device.h"

namespace warmfuse::passes {
struct Target;
}

namespace warmfuse::exec {

struct Built;
struct PlanOptions;
struct Planned;
struct RunContext;

/// All that shared code knows of one device. It lives to the end of the process, and is thread-safe.
class Backend {
 public:
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  /// Whether a run only queues its work. A failure is then heard of later, and voids what was queued behind it.
  const bool queues_work;
  /// What kernels take for granted of the address of each input's first element. A power of two.
  const std::int64_t input_alignment;

  /// The device's own stream, allocator and error word. Throws an Error that gives the reason if it cannot be used.
  virtual RunContext context() const = 0;

  // What `build` asks, in this order.
  virtual passes::Target target() const = 0;
  virtual PlanOptions plan_options() const = 0;
  /// Gives the executable, and the report's instructions and workspace.
  virtual Built lower(const Planned& planned) const = 0;

  /// A freed block may be handed out again at once, as its next use is queued after its last.
  virtual std::byte* allocate(std::int64_t bytes) const = 0;
  virtual void deallocate(std::byte* block, std::int64_t bytes) const noexcept = 0;
  /// From the CPU's memory. Returns as soon as `from` may be changed.
  virtual void upload(std::byte* to, const std::byte* from, std::int64_t bytes) const = 0;
  /// To the CPU's memory. Synchronises.
  virtual void download(std::byte* to, const std::byte* from, std::int64_t bytes) const = 0;
  virtual void copy(std::byte* to, const std::byte* from, std::int64_t bytes) const = 0;
  virtual void zero(std::byte* to, std::int64_t bytes) const = 0;

  // The rest matter only where work is queued.

  /// Waits for the work, and throws the Error of a check that has failed since the last time.
  virtual void synchronize() const {}
  /// Whether such a failure has voided the results of `run`.
  virtual bool is_void(RunNumber /*run*/) const { return false; }
  /// While it is held, no other thread queues work on the device or hears of a failure there.
  virtual std::unique_lock<std::recursive_mutex> hold() const { return {}; }
  /// A number for work that is queued outside any core, so that a failure voids it too.
  virtual RunNumber next_run() const { return 0; }
  /// For another library's memory. Later work follows what `stream` has now; without one, it waits for all streams.
  /// Once the result has been dropped, `owner` is kept until the work queued by then is done.
  virtual std::shared_ptr<const void> borrow(std::shared_ptr<const void> owner, std::optional<void*> /*stream*/) const {
    return owner;
  }
  /// For memory that another library is to use. Later work on `stream` follows what is queued now. Without a stream, or
  /// if a check may have failed, it synchronises. Once the result has been dropped, later work follows that library's.
  virtual std::shared_ptr<const void> lend(std::shared_ptr<const void> owner, std::optional<void*> /*stream*/) const {
    return owner;
  }
  /// At the end of a `Caller`, whose `stream` may be destroyed afterwards. Later work follows what was queued there.
  virtual void leave(void* /*stream*/) const noexcept {}

 protected:
  constexpr Backend(bool queues, std::int64_t alignment) : queues_work(queues), input_alignment(alignment) {}
  ~Backend() = default;
};

namespace cpu {
extern const Backend& backend;
}

namespace cuda {
/// Opens no GPU, and throws only if warmfuse was built without CUDA.
const Backend& backend(Device device);
int device_count();
/// Returns the workspaces and the idle blocks of every GPU in use to the driver.
void release_idle_memory();
}  // namespace cuda

inline const Backend& backend_of(Device device) { return device.is_cpu() ? cpu::backend : cuda::backend(device); }

}  // namespace warmfuse::exec
