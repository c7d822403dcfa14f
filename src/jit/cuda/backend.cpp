#include "jit/backend.h"

#include <array>
#include <limits>
#include <utility>

#include "jit/cuda/executable.h"
#include "jit/cuda/gpu.h"
#include "jit/cuda/handover.h"
#include "support/log.h"
#include "support/settings.h"
#include "support/trace.h"

namespace warmfuse::exec::cuda {
namespace {

/// Queues all its work in one order, on the GPU's own stream or a caller's. Its blocks are aligned to 256 bytes.
class CudaBackend final : public Backend {
 public:
  constexpr explicit CudaBackend(int index) : Backend(true, gpu_input_alignment), index_(index) {}

  RunContext context() const override { return gpu().run_context(); }

  passes::Target target() const override {
    const auto fits_regions = [this](const ir::Program& program) {
      if (attention_fits(gpu(), program)) return true;
      log(Topic::Cuda, "attention's heads are too wide for this GPU's shared memory, so it runs unfused");
      return false;
    };
    return {.walks_rows = false, .fits_regions = fits_regions};
  }
  PlanOptions plan_options() const override {
    return {.alignment = 256, .gated = true, .separate = settings().cuda_sync};
  }
  Built lower(const Planned& planned) const override { return lower_tasks(gpu(), planned); }

  std::byte* allocate(std::int64_t bytes) const override { return pointer_to<std::byte>(gpu().allocate(bytes)); }
  void deallocate(std::byte* block, std::int64_t bytes) const noexcept override {
    if (Gpu* const open = Gpu::if_open(Device::cuda(index_))) open->deallocate(address_of(block), bytes);
  }
  void upload(std::byte* to, const std::byte* from, std::int64_t bytes) const override {
    trace::Span span(trace::Category::Transfer, "copy to the GPU");
    if (span) span.args().add("bytes", bytes);
    const Gpu::Use use(gpu());
    gpu().upload(address_of(to), from, bytes);
  }
  void download(std::byte* to, const std::byte* from, std::int64_t bytes) const override {
    {
      const Gpu::Use use(gpu());
      gpu().download(to, address_of(from), bytes);
    }
    return_borrowed(gpu());
  }
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes) const override {
    const Gpu::Use use(gpu());
    copy_on(gpu().stream(), address_of(to), address_of(from), bytes);
  }
  void zero(std::byte* to, std::int64_t bytes) const override {
    const Gpu::Use use(gpu());
    zero_on(gpu().stream(), address_of(to), bytes);
  }

  void synchronize() const override { download(nullptr, nullptr, 0); }
  bool is_void(RunNumber run) const override { return gpu().is_void(run); }
  std::unique_lock<std::recursive_mutex> hold() const override { return std::unique_lock(gpu().mutex()); }
  RunNumber next_run() const override {
    const Gpu::Use use(gpu());
    return gpu().begin_run(false);
  }
  std::shared_ptr<const void> borrow(std::shared_ptr<const void> owner, std::optional<void*> stream) const override {
    return cuda::borrow(gpu(), std::move(owner), stream);
  }
  std::shared_ptr<const void> lend(std::shared_ptr<const void> owner, std::optional<void*> stream) const override {
    return cuda::lend(gpu(), std::move(owner), stream);
  }
  void leave(void* stream) const noexcept override {
    if (Gpu* const open = Gpu::if_open(Device::cuda(index_))) open->leave(static_cast<CUstream>(stream));
  }

 private:
  Gpu& gpu() const { return Gpu::of(Device::cuda(index_)); }

  int index_;
};

constexpr auto backends = []<int... Index>(std::integer_sequence<int, Index...>) {
  return std::array<CudaBackend, sizeof...(Index)>{CudaBackend(Index)...};
}(std::make_integer_sequence<int, std::numeric_limits<std::int8_t>::max() + 1>());

}  // namespace

const Backend& backend(Device device) { return backends[device.index()]; }

void release_idle_memory() {
  for (Gpu* const gpu : Gpu::all_open()) gpu->release_idle_memory();
}

}  // namespace warmfuse::exec::cuda
