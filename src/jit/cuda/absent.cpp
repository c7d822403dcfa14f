// Stands in for the rest of this folder where WARMFUSE_CUDA is off.

#include "jit/backend.h"
#include "jit/cuda/info.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr std::string_view reason = "this warmfuse was built with WARMFUSE_CUDA off";

}  // namespace

const Backend& backend(Device device) { fail("cannot use {}: {}", device, reason); }
int device_count() { return 0; }
std::vector<std::string> describe_devices() { return {fmt::format("none: {}", reason)}; }
void search_python_folders(PythonFolders /*folders*/) {}  // NOLINT(performance-unnecessary-value-param)
void release_idle_memory() {}

}  // namespace warmfuse::exec::cuda
