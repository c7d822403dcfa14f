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

}  // namespace

int device_count() {
  try {
    return count_or_throw();
  } catch (const Error&) {
    return 0;
  }
}

std::vector<std::string> describe_devices() {
  std::vector<std::string> lines;
  try {
    for (int ordinal = 0; ordinal < count_or_throw(); ++ordinal) lines.push_back(describe(ordinal));
    lines.push_back(fmt::format("driver for CUDA {}.{}, NVRTC {}", driver().version / 1000,
                                driver().version % 1000 / 10, nvrtc_version()));
  } catch (const Error& error) {
    lines.push_back(fmt::format("none usable: {}", error.what()));
  }
  return lines;
}

}  // namespace warmfuse::exec::cuda
