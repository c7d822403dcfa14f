// Stands in for the rest of this folder where the CUDA headers are missing.

#include "jit/backend.h"
#include "jit/cuda/info.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view reason = "this warmfuse was built without the headers of CUDA";

}  // namespace

const Backend& backend(Device device) { fail("cannot use {}: {}", device, reason); }
int device_count() { return 0; }
std::vector<std::string> describe_devices() { return {fmt::format("none: {}", reason)}; }
void release_idle_memory() {}

}  // namespace warmfuse::exec::cuda
