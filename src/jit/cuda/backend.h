#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "jit/executable.h"
#include "passes/pipeline.h"
#include "warmfuse/device.h"

// All that the rest of warmfuse knows of CUDA. Each GPU has one stream, on which these queue their work in order.
namespace warmfuse::exec::cuda {

int device_count();
/// Throws an Error that gives the reason if `device` cannot be used.
void require(Device device);

/// Aligned to 256 bytes. A freed block may be handed out again at once, as its next use is queued after its last.
std::byte* allocate(Device device, std::int64_t bytes);
void deallocate(Device device, std::byte* block, std::int64_t bytes) noexcept;
/// Returns the workspaces and the idle blocks of every GPU in use to the driver.
void release_idle_memory();

/// Returns as soon as `from` may be changed.
void upload(Device device, std::byte* to, const std::byte* from, std::int64_t bytes);
/// Synchronises.
void download(Device device, std::byte* to, const std::byte* from, std::int64_t bytes);
void copy(Device device, std::byte* to, const std::byte* from, std::int64_t bytes);
void zero(Device device, std::byte* to, std::int64_t bytes);

/// Waits for the stream, and throws the Error of a check that has failed since the last time.
void synchronize(Device device);
/// Whether such a failure has voided the results of `run`.
bool is_void(Device device, RunNumber run);

/// While it is held, no other thread queues work on the GPU or hears of a failure there.
std::unique_lock<std::recursive_mutex> hold(Device device);
/// A number for work that is queued outside any core, so that a failure voids it too.
RunNumber next_run(Device device);

Built build(Device device, ir::Program&& program, passes::PassMask disabled);

}  // namespace warmfuse::exec::cuda
