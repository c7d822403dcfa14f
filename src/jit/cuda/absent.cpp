// Stands in for the rest of this folder where the CUDA headers are missing.

#include "jit/cuda/backend.h"
#include "jit/cuda/info.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view reason = "this warmfuse was built without the headers of CUDA";

[[noreturn]] void refuse(Device device) { fail("cannot use {}: {}", device, reason); }

}  // namespace

int device_count() { return 0; }
std::vector<std::string> describe_devices() { return {fmt::format("none: {}", reason)}; }
void require(Device device) { refuse(device); }

std::byte* allocate(Device device, std::int64_t /*bytes*/) { refuse(device); }
void deallocate(Device /*device*/, std::byte* /*block*/, std::int64_t /*bytes*/) noexcept {}
void release_idle_memory() {}

void upload(Device device, std::byte* /*to*/, const std::byte* /*from*/, std::int64_t /*bytes*/) { refuse(device); }
void download(Device device, std::byte* /*to*/, const std::byte* /*from*/, std::int64_t /*bytes*/) { refuse(device); }
void copy(Device device, std::byte* /*to*/, const std::byte* /*from*/, std::int64_t /*bytes*/) { refuse(device); }
void zero(Device device, std::byte* /*to*/, std::int64_t /*bytes*/) { refuse(device); }

void synchronize(Device device) { refuse(device); }
bool is_void(Device device, RunNumber /*run*/) { refuse(device); }

std::unique_lock<std::recursive_mutex> hold(Device device) { refuse(device); }
RunNumber next_run(Device device) { refuse(device); }

Built build(Device device, ir::Program&& /*program*/, passes::PassMask /*disabled*/) { refuse(device); }

}  // namespace warmfuse::exec::cuda
