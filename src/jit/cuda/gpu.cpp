#include "jit/cuda/gpu.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <limits>

#include "codegen/cuda/fixed_kernels.h"
#include "ir/check.h"
#include "jit/caller.h"
#include "jit/cuda/compiler.h"
#include "jit/cuda/nccl.h"
#include "jit/cuda/timeline.h"
#include "support/error.h"
#include "support/settings.h"
#include "support/trace.h"

namespace warmfuse::exec::cuda {
namespace {

using codegen::cuda::Failure;

constinit std::array<std::atomic<Gpu*>, std::numeric_limits<std::int8_t>::max() + 1> opened{};
constinit std::mutex opening;
constinit bool forked = false;

CUdevice handle_of(int ordinal) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting the GPUs");
  if (ordinal >= count) fail("the driver finds {} GPU{}", count, count == 1 ? "" : "s");
  CUdevice handle = 0;
  check(driver().cuDeviceGet(&handle, ordinal), "finding the GPU");
  return handle;
}

CUcontext primary_context(int ordinal, const GpuProperties& properties) {
  target_for(properties.architecture);  // A GPU that nothing can be compiled for is refused before it holds tensors.
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, handle_of(ordinal)), "opening the GPU");
  return context;
}

CUstream make_stream(CUcontext context) {
  const CurrentContext current(context);
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
  return stream;
}

}  // namespace

GpuProperties properties_of(int ordinal) {
  const auto attribute = [handle = handle_of(ordinal)](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle), "describing the GPU");
    return value;
  };
  return {.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .most_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

void copy_on(CUstream stream, Address to, Address from, std::int64_t bytes) {
  check(driver().cuMemcpyDtoDAsync(static_cast<CUdeviceptr>(to), static_cast<CUdeviceptr>(from),
                                   static_cast<std::size_t>(bytes), stream),
        "copying on the GPU");
}

void zero_on(CUstream stream, Address to, std::int64_t bytes) {
  check(driver().cuMemsetD8Async(static_cast<CUdeviceptr>(to), 0, static_cast<std::size_t>(bytes), stream),
        "filling memory");
}

Gpu* Gpu::if_open(Device device) { return forked ? nullptr : opened[device.index()].load(); }

std::vector<Gpu*> Gpu::all_open() {
  std::vector<Gpu*> all;
  for (Gpu* const gpu : opened) {
    if (gpu != nullptr && !forked) all.push_back(gpu);
  }
  return all;
}

Gpu& Gpu::of(Device device) {
  if (Gpu* const gpu = if_open(device)) return *gpu;
  if (forked) fail("cannot use {}: this process was forked after CUDA had started; start workers with exec", device);
  const std::scoped_lock lock(opening);
  try {
    if (opened[device.index()] == nullptr) opened[device.index()] = new Gpu(device);
  } catch (const Error& error) {
    fail("cannot use {}: {}", device, error.what());
  }
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return *opened[device.index()];
}

Gpu::Gpu(Device which)
    : device(which),
      properties(properties_of(which.index())),
      context_(primary_context(which.index(), properties)),
      own_stream_(make_stream(context_)),
      stream_(own_stream_),
      capture_stream_(make_stream(context_)),
      pool_(which, context_, stream_, settings().cuda_sync),
      staging_(stream_),
      failure_(pool_.acquire(sizeof(Failure))) {
  const CurrentContext current(context_);
  zero_on(stream_, failure_, sizeof(Failure));
  check(driver().cuEventCreate(&end_, CU_EVENT_DISABLE_TIMING), "making an event");
  mirror_spans_to_nvtx();
}

Gpu::Use::Use(Gpu& gpu) : lock_(gpu.mutex_), context_(gpu.context_) {
  const Caller* const caller = Caller::on(gpu.device);
  check(gpu.move_to(caller != nullptr ? static_cast<CUstream>(caller->stream) : gpu.own_stream_),
        "ordering two streams");
  gpu.is_marked_ = false;
}

CUresult Gpu::move_to(CUstream next) {
  if (next == stream_) return CUDA_SUCCESS;
  CUresult result = is_marked_ ? CUDA_SUCCESS : driver().cuEventRecord(end_, stream_);
  if (result == CUDA_SUCCESS) result = driver().cuStreamWaitEvent(next, end_, 0);
  stream_ = next;
  is_marked_ = true;
  return result;
}

void Gpu::leave(CUstream stream) noexcept {
  const std::scoped_lock lock(mutex_);
  if (stream != stream_) return;
  const CurrentContext current(context_);
  move_to(own_stream_);  // It fails only once the GPU is lost, and then so does all later work.
}

bool& Gpu::unread_checks() {
  Caller* const caller = Caller::on(device);
  return caller != nullptr ? caller->has_unread_checks : unverified_;
}

Address Gpu::allocate(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  try {
    return pool_.acquire(bytes);
  } catch (const Error&) {
    if (workspace_ == 0) throw;
    release_workspace();  // The next core to run takes one of its own size.
    return pool_.acquire(bytes);
  }
}

void Gpu::deallocate(Address block, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  pool_.recycle(block, bytes);
}

void Gpu::release_idle_memory() {
  const std::scoped_lock lock(mutex_);
  release_workspace();
  pool_.release_idle();
}

Address Gpu::workspace(std::int64_t bytes) {
  if (bytes > workspace_bytes_) {
    release_workspace();
    workspace_ = pool_.acquire(bytes);
    workspace_bytes_ = bytes;
  }
  return workspace_;
}

void Gpu::release_workspace() {
  if (workspace_ != 0) pool_.discard(std::exchange(workspace_, 0), std::exchange(workspace_bytes_, 0));
}

RunNumber Gpu::begin_run(bool may_fail) {
  if (may_fail) unread_checks() = true;
  return ++last_run_;
}

void Gpu::download(std::byte* to, Address from, std::int64_t bytes) {
  const trace::Span span(trace::Category::Wait, "wait for the GPU");
  const Caller* const caller = Caller::on(device);
  const Address word = caller != nullptr ? caller->error_word : failure_;
  Failure failure;
  staging_.download({to, from, bytes}, {reinterpret_cast<std::byte*>(&failure), word,
                                        unread_checks() ? std::int64_t{sizeof(Failure)} : 0});
  unread_checks() = false;
  if (failure.run == 0) return;
  void_runs_.emplace_back(failure.run, last_run_);
  any_void_ = true;
  zero_on(stream_, word, sizeof(Failure));
  try {
    ir::check_element(failure.check, failure.value);
  } catch (const Error& error) {
    // Only this rank's updates were held back, and the others have used what it computed since.
    if (has_exchanged()) ranks::end_job(error.what());
    throw;
  }
  internal_error("a check failed on {}, and passes on the CPU", device);
}

bool Gpu::is_void(RunNumber run) {
  if (!any_void_) return false;
  const std::scoped_lock lock(mutex_);
  const auto range = std::ranges::lower_bound(void_runs_, run, {}, &std::pair<RunNumber, RunNumber>::second);
  return range != void_runs_.end() && range->first <= run;
}

}  // namespace warmfuse::exec::cuda
