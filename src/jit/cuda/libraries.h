#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

#include <string>
#include <string_view>

// NVIDIA's libraries, opened at first use. Each accessor throws an Error that says why if its library is missing.
namespace warmfuse::exec::cuda {

// cuda.h renames functions by macro, so a member, its type and its symbol all come from one expanded token.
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
  X(cublasLtMatmulDescCreate) X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) X(cublasLtMatrixLayoutSetAttribute) \
  X(cublasLtMatmulPreferenceCreate) X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute)
// clang-format on
#define WARMFUSE_MEMBER(function) decltype(&::function) function = nullptr;  // NOLINT(bugprone-macro-parentheses)

#define WARMFUSE_NAME_OF(token) #token
#define WARMFUSE_FIND(function) library.find(table.function, WARMFUSE_NAME_OF(function));

class Library {
 public:
  explicit Library(std::string name);

  template <class Function>
  void find(Function& function, const char* symbol) const {
    function = reinterpret_cast<Function>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::string name_;
  void* handle_;  ///< Never closed.
};

struct Driver {
  WARMFUSE_DRIVER_FUNCTIONS(WARMFUSE_MEMBER)
  int version = 0;
};
struct Nvrtc {
  WARMFUSE_NVRTC_FUNCTIONS(WARMFUSE_MEMBER)
};
struct Blas {
  WARMFUSE_BLAS_FUNCTIONS(WARMFUSE_MEMBER)
};

/// Initialised, and new enough for the cubins of this build's NVRTC.
const Driver& driver();
const Nvrtc& nvrtc();
/// The library is half a gigabyte, so only a matmul opens it.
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
