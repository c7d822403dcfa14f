#include "jit/cuda/libraries.h"

#include <dlfcn.h>

#include <string>

#include "support/error.h"

namespace warmfuse::exec::cuda {
namespace {

constexpr int toolkit_major = CUDA_VERSION / 1000;

std::string describe(const Driver& table, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  table.cuGetErrorName(result, &name);
  table.cuGetErrorString(result, &text);
  if (result == CUDA_ERROR_STUB_LIBRARY) return "libcuda.so.1 is the toolkit's stub, and not a driver";
  return name == nullptr || text == nullptr ? fmt::format("error {}", static_cast<int>(result))
                                            : fmt::format("{} ({})", text, name);
}

}  // namespace

Library::Library(std::string name) : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) fail("{}", dlerror());
}

void* Library::address_of(const char* symbol) const {
  void* const found = dlsym(handle_, symbol);
  if (found == nullptr) fail("{} has no {}", name_, symbol);
  return found;
}

const Driver& driver() {
  static const Driver functions = [] {
    const Library library("libcuda.so.1");
    Driver table;
    WARMFUSE_DRIVER_FUNCTIONS(WARMFUSE_FIND)
    if (const CUresult result = table.cuInit(0); result != CUDA_SUCCESS) fail("{}", describe(table, result));
    table.cuDriverGetVersion(&table.version);
    if (table.version / 1000 < toolkit_major) {
      fail("the driver is for CUDA {}.{}, and this warmfuse needs one for CUDA {}", table.version / 1000,
           table.version % 1000 / 10, toolkit_major);
    }
    return table;
  }();
  return functions;
}

const Nvrtc& nvrtc() {
  static const Nvrtc functions = [] {
    const Library library(fmt::format("libnvrtc.so.{}", toolkit_major));
    Nvrtc table;
    WARMFUSE_NVRTC_FUNCTIONS(WARMFUSE_FIND)
    return table;
  }();
  return functions;
}

const Blas& blas() {
  static const Blas functions = [] {
    const Library library(fmt::format("libcublasLt.so.{}", toolkit_major));
    Blas table;
    WARMFUSE_BLAS_FUNCTIONS(WARMFUSE_FIND)
    return table;
  }();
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
