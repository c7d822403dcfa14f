#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "jit/cuda/search.h"

#ifdef WARMFUSE_TOOLKIT_HEADERS
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>
// From 12.8 on the headers name a second version of it, which earlier drivers lack. Every driver has the first.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);  // NOLINT(readability-identifier-naming)
#else
#include "jit/cuda/declarations.h"
#endif

// NVIDIA's libraries, opened at first use. Each accessor throws an Error that says why if its library is missing.
namespace warmfuse::exec::cuda {

// cuda.h renames functions by macro, so a member, its type and its symbol all come from one expanded token.
// A new one must be in CUDA 12.1's driver or 12.4's libraries, and needs a line in declarations.h.
// clang-format off
#define WARMFUSE_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
  X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxSynchronize) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemAllocHost) \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuMemsetD8Async) \
  X(cuStreamCreate) X(cuStreamSynchronize) X(cuStreamWaitEvent) X(cuEventQuery) \
  X(cuEventCreate) X(cuEventRecord) X(cuEventSynchronize) X(cuEventElapsedTime) X(cuEventDestroy) \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) X(cuFuncSetAttribute) X(cuLaunchKernel) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) \
  X(cuGraphInstantiate) X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy)
#define WARMFUSE_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs) \
  X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
#define WARMFUSE_BLAS_FUNCTIONS(X) \
  X(cublasLtCreate) X(cublasLtMatmul) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmulAlgoCapGetAttribute) \
  X(cublasLtGetVersion) X(cublasLtMatmulAlgoConfigGetAttribute) \
  X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) \
  X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute)
// clang-format on
#define WARMFUSE_MEMBER(function) decltype(&::function) function = nullptr;  // NOLINT(bugprone-macro-parentheses)

#define WARMFUSE_NAME_OF(token) #token
#define WARMFUSE_FIND(function) library.find(table.function, WARMFUSE_NAME_OF(function));

/// As CUDA counts: 12040 is 12.4.
std::string version_text(int version);
/// The newest major version of CUDA that both warmfuse and the driver can use.
int newest_major_version();

/// Which library was found.
struct Found {
  int version = 0;
  std::filesystem::path path;
};

struct Driver {
  WARMFUSE_DRIVER_FUNCTIONS(WARMFUSE_MEMBER)
  int version = 0;
};
struct Nvrtc : Found {
  WARMFUSE_NVRTC_FUNCTIONS(WARMFUSE_MEMBER)
};
struct Blas : Found {
  WARMFUSE_BLAS_FUNCTIONS(WARMFUSE_MEMBER)
};

/// Initialised. The other two are of its major version or an earlier one.
const Driver& driver();
const Nvrtc& nvrtc();
/// The library is half a gigabyte, so opening a GPU does not open it.
const Blas& blas();

/// Makes a context current on this thread until the end of the scope.
class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  bool pushed_;
};

/// These throw an Error that says what was being done.
void check(CUresult result, std::string_view doing);
void check(nvrtcResult result, std::string_view doing);
void check(cublasStatus_t status, std::string_view doing);

}  // namespace warmfuse::exec::cuda
