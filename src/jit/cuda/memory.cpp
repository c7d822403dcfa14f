// The functions of backend.h that move and hold memory.

#include "jit/cuda/backend.h"
#include "jit/cuda/gpu.h"
#include "support/trace.h"

namespace warmfuse::exec::cuda {
namespace {

template <class Body>
auto with_gpu(Device device, const Body& body) {
  Gpu& gpu = Gpu::of(device);
  const Gpu::Use use(gpu);
  return body(gpu);
}

}  // namespace

void require(Device device) { Gpu::of(device); }

std::byte* allocate(Device device, std::int64_t bytes) {
  return pointer_to<std::byte>(Gpu::of(device).allocate(bytes));
}

void deallocate(Device device, std::byte* block, std::int64_t bytes) noexcept {
  if (Gpu* const gpu = Gpu::if_open(device)) gpu->deallocate(address_of(block), bytes);
}

void release_idle_memory() {
  for (Gpu* const gpu : Gpu::all_open()) gpu->release_idle_memory();
}

void upload(Device device, std::byte* to, const std::byte* from, std::int64_t bytes) {
  trace::Span span(trace::Category::Transfer, "copy to the GPU");
  if (span) span.args().add("bytes", bytes);
  with_gpu(device, [&](Gpu& gpu) { gpu.upload(address_of(to), from, bytes); });
}

void download(Device device, std::byte* to, const std::byte* from, std::int64_t bytes) {
  with_gpu(device, [&](Gpu& gpu) { gpu.download(to, address_of(from), bytes); });
}

void copy(Device device, std::byte* to, const std::byte* from, std::int64_t bytes) {
  with_gpu(device, [&](Gpu& gpu) {
    check(
        driver().cuMemcpyDtoDAsync(static_cast<CUdeviceptr>(address_of(to)), static_cast<CUdeviceptr>(address_of(from)),
                                   static_cast<std::size_t>(bytes), gpu.stream()),
        "copying on the GPU");
  });
}

void zero(Device device, std::byte* to, std::int64_t bytes) {
  with_gpu(device, [&](Gpu& gpu) { gpu.fill(address_of(to), 0, bytes); });
}

void synchronize(Device device) { download(device, nullptr, nullptr, 0); }

std::unique_lock<std::recursive_mutex> hold(Device device) { return std::unique_lock(Gpu::of(device).mutex()); }

RunNumber next_run(Device device) {
  return with_gpu(device, [](Gpu& gpu) { return gpu.begin_run(false); });
}

bool is_void(Device device, RunNumber run) { return Gpu::of(device).is_void(run); }

}  // namespace warmfuse::exec::cuda
