// Allocations, copies and fills.
#include <algorithm>
#include <vector>

#include "simulator/driver/device.h"
#include "simulator/driver/streams.h"

namespace warmfuse::simulator {
namespace {

Memory& memory() { return device().memory; }
uint64_t address_of(const void* host) { return reinterpret_cast<uint64_t>(host); }

/// The driver checks a range when the call is made, and that error is not sticky.
void check_range(uint64_t address, size_t bytes) {
  try {
    memory().at(address).offset_of(address, bytes);
  } catch (const Fault& fault) {
    throw Fault(CUDA_ERROR_INVALID_VALUE, fault.what());
  }
}

/// Whether the host's side of a copy is pinned.
bool check_host_range(const void* host, size_t bytes, CUstream stream) {
  if (!host || Memory::is_device_address(address_of(host))) fail(CUDA_ERROR_INVALID_VALUE, "that is no host pointer");
  if (memory().find(address_of(host))) return check_range(address_of(host), bytes), true;
  if (is_capturing(stream)) fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a captured copy needs pinned memory");
  return false;
}

void enqueue_named(CUstream stream, Node::Kind kind, const char* name, std::function<void()> work,
                   bool runs_dry = false) {
  enqueue(stream, {kind,
                   [name, work = std::move(work)] {
                     try {
                       work();
                     } catch (const Fault& fault) {
                       fail(fault.code, "{}\n  in {}", fault.what(), name);
                     }
                   },
                   runs_dry});
}

constexpr size_t element_bytes = 8;

void upload(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check_range(to, bytes);
  if (check_host_range(from, bytes, stream)) {
    enqueue_named(
        stream, Node::Upload, "an upload",
        [=] { std::memcpy(memory().write(to, bytes), memory().read(address_of(from), bytes), bytes); },
        bytes <= element_bytes);
  } else {
    // Pageable memory is staged before the call returns.
    std::string staged(static_cast<const char*>(from), bytes);
    enqueue_named(
        stream, Node::Upload, "an upload",
        [=, staged = std::move(staged)] { std::memcpy(memory().write(to, bytes), staged.data(), bytes); },
        bytes <= element_bytes);
  }
  ++device().counters.uploads;
}

void download(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check_range(from, bytes);
  const bool is_pinned = check_host_range(to, bytes, stream);
  enqueue_named(stream, Node::Download, "a download", [=] {
    void* const host = is_pinned ? memory().write(address_of(to), bytes) : to;
    const Region& region = memory().at(from);
    const bool has_value = !device().is_dry || (bytes <= element_bytes && region.is_written(from - region.base, bytes));
    has_value ? std::memcpy(host, memory().read(from, bytes), bytes) : std::memset(host, 0, bytes);
  });
  ++device().counters.downloads;
  // A download to pageable memory returns only when it is complete.
  if (!is_pinned) synchronize(stream);
}

/// Bytes that were never written may be copied, and stay so.
void copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (bytes == 0) return;
  check_range(to, bytes);
  check_range(from, bytes);
  if (to != from && std::max(to, from) - std::min(to, from) < bytes)
    fail(CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
  enqueue_named(stream, Node::DeviceCopy, "a copy", [=] {
    const Region &source = memory().at(from), &target = memory().at(to);
    std::memmove(target.data + (to - target.base), source.data + (from - source.base), bytes);
    if (Memory::is_device_address(to))
      std::memmove(target.states + (to - target.base), source.states + (from - source.base), bytes);
  });
  ++device().counters.device_copies;
}

template <class T>
CUresult fill(const char* name, CUdeviceptr to, T value, size_t count, CUstream stream) {
  return entry_point(name, Needs::Context, [&] {
    if (count == 0) return;
    check_range(to, count * sizeof(T));
    if (to % sizeof(T) != 0) fail(CUDA_ERROR_INVALID_VALUE, "the address is not aligned to {} bytes", sizeof(T));
    const ByteState state = uint32_t{value} == poison_word ? ByteState::Unwritten : ByteState::Written;
    enqueue_named(stream, Node::Memset, "a fill", [=] {
      std::fill_n(reinterpret_cast<T*>(memory().write(to, count * sizeof(T), state)), count, value);
    });
    ++device().counters.memsets;
  });
}

void release(uint64_t address, bool on_device, int64_t& live_bytes) {
  if (address == 0) return;
  Region* region = memory().find(address);
  if (!region || region->base != address || Memory::is_device_address(address) != on_device) {
    fail(CUDA_ERROR_INVALID_VALUE, "{:#x} is not the start of a live allocation of this kind", address);
  }
  forbid_during_capture();
  synchronize_device();
  live_bytes -= static_cast<int64_t>(region->size);
  memory().release(*region);
}

}  // namespace
}  // namespace warmfuse::simulator

using namespace warmfuse::simulator;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return entry_point(__func__, Needs::Context, [&] {
    Counters& counters = device().counters;
    if (bytes == 0) fail(CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
    forbid_during_capture();
    await_waiting_kernels();
    if (bytes > static_cast<size_t>(std::max<int64_t>(device().memory_limit - counters.live_bytes, 0))) {
      fail(CUDA_ERROR_OUT_OF_MEMORY, "no room for {} bytes", bytes);
    }
    out(address) = memory().allocate(bytes).base;
    ++counters.allocations;
    counters.live_bytes += static_cast<int64_t>(bytes);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return entry_point(__func__, Needs::Context, [&] { release(address, true, device().counters.live_bytes); });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return entry_point(__func__, Needs::Context, [&] {
    out(available) = std::max<int64_t>(device().memory_limit - device().counters.live_bytes, 0);
    out(total) = device().memory_limit;
  });
}

CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned /*flags*/) {
  return entry_point(__func__, Needs::Context, [&] {
    if (bytes == 0) fail(CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
    forbid_during_capture();
    out(host) = memory().allocate_pinned(bytes).data;
    ++device().counters.pinned_allocations;
    device().counters.live_pinned_bytes += static_cast<int64_t>(bytes);
  });
}

CUresult cuMemAllocHost(void** host, size_t bytes) { return cuMemHostAlloc(host, bytes, 0); }

CUresult cuMemFreeHost(void* host) {
  return entry_point(__func__, Needs::Context,
                     [&] { release(address_of(host), false, device().counters.live_pinned_bytes); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned /*flags*/) {
  return entry_point(__func__, Needs::Context, [&] {
    check_range(address_of(host), 1);
    out(address) = address_of(host);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return entry_point(__func__, Needs::Context, [&] { upload(to, from, bytes, stream); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return entry_point(__func__, Needs::Context, [&] { download(to, from, bytes, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return entry_point(__func__, Needs::Context, [&] { copy(to, from, bytes, stream); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(__func__, to, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return fill(__func__, to, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return fill(__func__, to, value, count, stream);
}
