#include "jit/cuda/handover.h"

#include <utility>
#include <vector>

#include "jit/caller.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

using Owner = std::shared_ptr<const void>;

/// An event that is reached when the work that `stream` has now is done. Needs the GPU's context to be current.
std::shared_ptr<CUevent_st> end_of_work(CUstream stream) {
  CUevent made = nullptr;
  check(driver().cuEventCreate(&made, CU_EVENT_DISABLE_TIMING), "making an event");
  std::shared_ptr<CUevent_st> event(made, driver().cuEventDestroy);
  check(driver().cuEventRecord(made, stream), "marking the end of a stream's work");
  return event;
}

void queue_behind(CUstream later, CUstream earlier) {
  if (later != earlier) check(driver().cuStreamWaitEvent(later, end_of_work(earlier).get(), 0), "ordering two streams");
}

/// The GPU's own later work follows what `stream` has now, or else what any stream has.
void follow_stream(Gpu& gpu, std::optional<void*> stream) {
  const Gpu::Use use(gpu);
  if (stream) return queue_behind(gpu.stream(), static_cast<CUstream>(*stream));
  check(driver().cuCtxSynchronize(), "waiting for another library's work");
}

/// `owner` under another pointer, whose last copy passes it to `then`.
template <class Then>
Owner with_release(Device device, Owner owner, Then then) {
  const void* const address = owner.get();
  return Owner(address, [device, owner = std::move(owner), then](const void*) mutable {
    try {
      if (Gpu* const open = Gpu::if_open(device)) then(*open, owner);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the GPU is lost, as at exit, so no work is left.
    }
    owner = nullptr;
  });
}

}  // namespace

// Its owner's allocator knows nothing of the GPU's own stream, and would hand the memory out again at once.
Owner borrow(Gpu& gpu, Owner owner, std::optional<void*> stream) {
  if (Caller::on(gpu.device) != nullptr) return owner;
  follow_stream(gpu, stream);
  return_borrowed(gpu);
  return with_release(gpu.device, std::move(owner), [](Gpu& open, const Owner& unused) {
    {
      const Gpu::Use use(open);
      open.returns.push_back({end_of_work(open.stream()), unused});
    }
    return_borrowed(open);
  });
}

void return_borrowed(Gpu& gpu) {
  std::vector<Owner> finished;  // Freed after the lock, as an owner may run any code.
  const Gpu::Use use(gpu);
  while (!gpu.returns.empty() && driver().cuEventQuery(gpu.returns.front().last_use.get()) != CUDA_ERROR_NOT_READY) {
    finished.push_back(std::move(gpu.returns.front().owner));
    gpu.returns.pop_front();
  }
}

Owner lend(Gpu& gpu, Owner owner, std::optional<void*> stream) {
  {
    const Gpu::Use use(gpu);
    if (!stream || gpu.has_unread_checks()) {
      gpu.download(nullptr, 0, 0);
    } else {
      queue_behind(static_cast<CUstream>(*stream), gpu.stream());
    }
  }
  // Any stream but the default one may have been destroyed by the time that its library lets go.
  constexpr Address legacy_stream = 1;  // The other name of the default stream.
  const bool lasts = stream && address_of(*stream) <= legacy_stream;
  return with_release(gpu.device, std::move(owner),
                      [last = lasts ? stream : std::nullopt](Gpu& open, const Owner&) { follow_stream(open, last); });
}

}  // namespace warmfuse::exec::cuda
