#include "jit/cuda/info.h"

#include <array>

#include "jit/backend.h"
#include "jit/cuda/compiler.h"
#include "jit/cuda/gpu.h"
#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

int count_or_throw() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting the GPUs");
  return count;
}

std::string describe(int ordinal) {
  constexpr std::string_view doing = "describing the GPU";
  CUdevice handle = 0;
  std::array<char, 256> name{};
  std::size_t bytes = 0;
  check(driver().cuDeviceGet(&handle, ordinal), doing);
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), doing);
  check(driver().cuDeviceTotalMem(&bytes, handle), doing);
  const GpuProperties properties = properties_of(ordinal);
  return fmt::format("cuda:{}: {}, sm_{}, {} multiprocessors, {} MiB", ordinal, name.data(), properties.architecture,
                     properties.multiprocessors, bytes >> 20);
}

std::string describe_found(std::string_view title, const Found& found) {
  return fmt::format("{} {}, from {}", title, version_text(found.version), found.path.string());
}

/// Throws unless some GPU could run any program.
void require_one_gpu() {
  const int count = count_or_throw();
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    try {
      target_for(properties_of(ordinal).architecture);
      break;
    } catch (const Error&) {
      if (ordinal == count - 1) throw;
    }
  }
  blas();
}

}  // namespace

int device_count() {
  try {
    require_one_gpu();
    return count_or_throw();
  } catch (const Error&) {
    return 0;
  }
}

std::vector<std::string> describe_devices() {
  std::vector<std::string> lines;
  try {
    for (int ordinal = 0; ordinal < count_or_throw(); ++ordinal) lines.push_back(describe(ordinal));
    lines.push_back("driver for CUDA " + version_text(driver().version));
    lines.push_back(describe_found("NVRTC", nvrtc()));
    lines.push_back(describe_found("cuBLASLt", blas()));
    require_one_gpu();
  } catch (const Error& error) {
    lines.push_back(fmt::format("none usable: {}", error.what()));
  }
  return lines;
}

}  // namespace warmfuse::exec::cuda
