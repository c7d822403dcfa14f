#include "jit/cuda/libraries.h"

#include <algorithm>
#include <string>

#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

// A driver runs the cubins and libraries of any minor version of its CUDA. But a wave's arguments take up to 32 KiB,
// which came with 12.1.
constexpr int oldest_driver = 12010;
constexpr int oldest_library = 12040;
constexpr int newest_known_major = 13;

std::string describe(const Driver& table, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  table.cuGetErrorName(result, &name);
  table.cuGetErrorString(result, &text);
  if (result == CUDA_ERROR_STUB_LIBRARY) return "libcuda.so.1 is the toolkit's stub, and not a driver";
  return name == nullptr || text == nullptr ? fmt::format("error {}", static_cast<int>(result))
                                            : fmt::format("{} ({})", text, name);
}

Library open_driver() {
  try {
    return Library("libcuda.so.1");
  } catch (const Error& error) {
    fail(
        "NVIDIA's driver was not found ({}). On Ubuntu, `sudo ubuntu-drivers install` installs it; a container needs "
        "`docker run --gpus all`",
        error.what());
  }
}

/// The version comes first, as an old library also lacks functions.
template <class Table>
Table search_toolkit(std::string_view title, std::string_view stem, int (*version_of)(const Library&),
                     void (*fill)(const Library&, Table&)) {
  Table table;
  Library::Wanted wanted;
  wanted.title = fmt::format("{} {} or later, for a driver of CUDA {},", title, version_text(oldest_library),
                             version_text(driver().version));
  for (int major = newest_major_version(); major >= oldest_library / 1000; --major)
    wanted.names.push_back(fmt::format("{}.so.{}", stem, major));
  wanted.examine = [&](const Library& library) {
    table.version = version_of(library);
    if (table.version < oldest_library) fail("it is version {}", version_text(table.version));
    table.path = library.path();
    fill(library, table);
  };
  // Both at once, as in the extras of pyproject.toml: who lacks one usually lacks the other.
  wanted.packages = newest_major_version() == 12 ? "'nvidia-cuda-nvrtc-cu12>=12.4' 'nvidia-cublas-cu12>=12.4'"
                                                 : "'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*'";
  Library::search(wanted);
  return table;
}

int version_of_nvrtc(const Library& library) {
  decltype(&nvrtcVersion) ask = nullptr;
  library.find(ask, "nvrtcVersion");
  int major = 0;
  int minor = 0;
  ask(&major, &minor);
  return 1000 * major + 10 * minor;
}

/// NVRTC opens this part of itself by a bare name, which some of its builds find beside them only once it is loaded.
void load_builtins(const Found& found) {
  const std::string name = "libnvrtc-builtins.so." + version_text(found.version);
  std::error_code ignored;
  const std::filesystem::path beside = canonical(found.path, ignored).replace_filename(name);
  const Library builtins(exists(beside, ignored) ? beside.string() : name);
}

int version_of_blas(const Library& library) {
  decltype(&cublasLtGetVersion) ask = nullptr;
  library.find(ask, "cublasLtGetVersion");
  const auto version = static_cast<int>(ask());  // 120405 is 12.4.5.
  return version / 10000 * 1000 + version / 100 % 100 * 10;
}

}  // namespace

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

int newest_major_version() { return std::min(driver().version / 1000, newest_known_major); }

const Driver& driver() {
  static const Driver functions = [] {
    const Library library = open_driver();
    Driver table;
    // The version comes first, as an old driver also lacks functions. The stub has none, and cuInit says what it is.
    WARMFUSE_FIND(cuDriverGetVersion)
    if (table.cuDriverGetVersion(&table.version) == CUDA_SUCCESS && table.version < oldest_driver) {
      fail(
          "the driver is for CUDA {}, and warmfuse needs {} or later, which is NVIDIA's driver 530. On Ubuntu, "
          "`sudo ubuntu-drivers install` installs a newer one",
          version_text(table.version), version_text(oldest_driver));
    }
    WARMFUSE_DRIVER_FUNCTIONS(WARMFUSE_FIND)
    if (const CUresult result = table.cuInit(0); result != CUDA_SUCCESS) fail("{}", describe(table, result));
    return table;
  }();
  return functions;
}

const Nvrtc& nvrtc() {
  static const auto functions =
      search_toolkit<Nvrtc>("NVRTC", "libnvrtc", version_of_nvrtc, [](const Library& library, Nvrtc& table) {
        WARMFUSE_NVRTC_FUNCTIONS(WARMFUSE_FIND)
        load_builtins(table);
      });
  return functions;
}

const Blas& blas() {
  static const auto functions =
      search_toolkit<Blas>("cuBLASLt", "libcublasLt", version_of_blas,
                           [](const Library& library, Blas& table) { WARMFUSE_BLAS_FUNCTIONS(WARMFUSE_FIND) });
  return functions;
}

// A push fails only once the driver has shut down or the GPU is lost, and the next call then reports that.
CurrentContext::CurrentContext(CUcontext context) : pushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

void check(CUresult result, std::string_view doing) {
  if (result == CUDA_SUCCESS) return;
  // A kernel's fault shows at some later call, and at every call from then on.
  const bool from_kernel = result == CUDA_ERROR_ILLEGAL_ADDRESS ||
                           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED);
  fail("CUDA failed while {}: {}{}", doing, describe(driver(), result),
       from_kernel ? "; the GPU cannot be used again in this process, and WARMFUSE_CUDA_SYNC=1 names the kernel" : "");
}

void check(nvrtcResult result, std::string_view doing) {
  if (result != NVRTC_SUCCESS) fail("NVRTC failed while {}: {}", doing, nvrtc().nvrtcGetErrorString(result));
}

void check(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed while {}: status {}", doing, static_cast<int>(status));
}

}  // namespace warmfuse::exec::cuda
