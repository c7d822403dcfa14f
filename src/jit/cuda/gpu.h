#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "jit/cuda/libraries.h"
#include "jit/cuda/pool.h"
#include "jit/cuda/staging.h"
#include "jit/executable.h"

namespace warmfuse::exec::cuda {

struct GpuProperties {
  int architecture = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  int most_shared_bytes = 0;
};
GpuProperties properties_of(int ordinal);

inline CUstream stream_of(const RunContext& context) { return static_cast<CUstream>(context.stream); }
// These need their GPU's context to be current.
void copy_on(CUstream stream, Address to, Address from, std::int64_t bytes);
void zero_on(CUstream stream, Address to, std::int64_t bytes);

/// What the process holds of one GPU. It lives to the end, so that tensors in statics may be freed at any time.
class Gpu final : public Allocator {
 public:
  /// Opens it at first use. Throws an Error that says why if it cannot be used.
  static Gpu& of(Device device);
  /// Null if it has not been opened, or was opened before this process was forked.
  static Gpu* if_open(Device device);
  static std::vector<Gpu*> all_open();

  /// Makes the GPU's context current, and gives the thread the stream and the workspace to itself. May be nested.
  ///
  /// The stream is that of the thread's `Caller`, or else the GPU's own, and it first waits for the one that was used
  /// before. So all work is in one order, and may share the pool's blocks, a core's scalars and cuBLASLt's workspace.
  class Use {
   public:
    explicit Use(Gpu& gpu);

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    CurrentContext context_;
  };

  const Device device;
  const GpuProperties properties;
  /// While set, the thread that has the lock is waiting for kernels, so those that load them must not ask for it.
  std::atomic<bool> is_tuning = false;

  std::recursive_mutex& mutex() { return mutex_; }
  CUcontext context() const { return context_; }
  /// The one that has the latest work.
  CUstream stream() const { return stream_; }
  /// Graphs are captured here, so that an error cannot leave the real stream capturing.
  CUstream capture_stream() const { return capture_stream_; }
  /// Its error word is a `codegen::cuda::Failure`.
  RunContext run_context() { return {.stream = own_stream_, .allocator = this, .error_word = failure_}; }
  bool is_void(RunNumber run);
  Address allocate(std::int64_t bytes);
  void deallocate(Address block, std::int64_t bytes);
  void release_idle_memory();
  /// See `Backend::leave`.
  void leave(CUstream stream) noexcept;

  // The rest need a `Use`.

  /// One block that all cores share, since they run in turn. Growing it loses its contents, and so may any allocation.
  Address workspace(std::int64_t bytes) override;

  void upload(Address to, const std::byte* from, std::int64_t bytes) { staging_.upload(to, from, bytes); }
  /// Waits for the stream. If a check has failed, it voids every run from that one on, and throws the check's Error.
  void download(std::byte* to, Address from, std::int64_t bytes);
  /// The same, leaving any failure for later.
  void peek(std::byte* to, Address from, std::int64_t bytes) { staging_.download({to, from, bytes}, {}); }
  RunNumber begin_run(bool may_fail);
  /// Whether a check has been queued since the failure was last read.
  bool has_unread_checks() { return unread_checks(); }

  /// Another library's memory that only queued work still uses, oldest first. See handover.h.
  struct Return {
    std::shared_ptr<CUevent_st> last_use;
    std::shared_ptr<const void> owner;
  };
  std::deque<Return> returns;

 private:
  explicit Gpu(Device which);
  void release_workspace();
  CUresult move_to(CUstream next);
  /// The flag for the error word that this thread's runs use.
  bool& unread_checks();

  std::recursive_mutex mutex_;
  CUcontext context_;
  CUstream own_stream_;
  std::atomic<CUstream> stream_;
  /// Marks the end of all work while `is_marked_`. So calls on one stream in a row never wait for another.
  CUevent end_ = nullptr;
  bool is_marked_ = false;
  CUstream capture_stream_;
  Pool pool_;
  Staging staging_;
  Address workspace_ = 0;
  std::int64_t workspace_bytes_ = 0;

  Address failure_;
  RunNumber last_run_ = 0;
  bool unverified_ = false;
  std::vector<std::pair<RunNumber, RunNumber>> void_runs_;  ///< First and last, in order.
  std::atomic<bool> any_void_ = false;
};

}  // namespace warmfuse::exec::cuda
