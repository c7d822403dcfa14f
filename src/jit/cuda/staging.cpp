#include "jit/cuda/staging.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/arithmetic.h"

namespace warmfuse::exec::cuda {

std::byte* Staging::take(std::int64_t bytes) {
  constexpr std::string_view doing = "staging a copy";
  if (used_ + bytes > slot_bytes) {
    check(driver().cuEventRecord(slots_[current_].drained, stream_), doing);
    current_ = (current_ + 1) % slots_.size();
    used_ = 0;
    if (slots_[current_].memory != nullptr) check(driver().cuEventSynchronize(slots_[current_].drained), doing);
  }
  Slot& slot = slots_[current_];
  if (slot.drained == nullptr) check(driver().cuEventCreate(&slot.drained, CU_EVENT_DISABLE_TIMING), doing);
  if (slot.memory == nullptr) check(driver().cuMemAllocHost(reinterpret_cast<void**>(&slot.memory), slot_bytes), doing);
  return slot.memory + std::exchange(used_, used_ + round_up(bytes, 64));
}

void Staging::upload(Address to, const std::byte* from, std::int64_t bytes) {
  for (std::int64_t done = 0; done < bytes; done += slot_bytes) {
    const std::int64_t size = std::min(slot_bytes, bytes - done);
    std::byte* const staged = take(size);
    std::memcpy(staged, from + done, static_cast<std::size_t>(size));
    check(driver().cuMemcpyHtoDAsync(static_cast<CUdeviceptr>(to + done), staged, static_cast<std::size_t>(size),
                                     stream_),
          "copying to the GPU");
  }
}

void Staging::download(const Download& data, const Download& extra) {
  const auto queue = [&](std::byte* to, Address from, std::int64_t bytes) {
    if (bytes == 0) return;
    check(driver().cuMemcpyDtoHAsync(to, static_cast<CUdeviceptr>(from), static_cast<std::size_t>(bytes), stream_),
          "copying from the GPU");
  };
  std::int64_t done = 0;
  do {
    const std::int64_t size = std::min(slot_bytes - extra.bytes, data.bytes - done);
    std::byte* const staged = take(size + extra.bytes);
    queue(staged, data.from + done, size);
    queue(staged + size, extra.from, extra.bytes);
    check(driver().cuStreamSynchronize(stream_), "waiting for the GPU");
    std::copy_n(staged, size, data.to + done);
    std::copy_n(staged + size, extra.bytes, extra.to);
    used_ = 0;
    done += size;
  } while (done < data.bytes);
}

}  // namespace warmfuse::exec::cuda
