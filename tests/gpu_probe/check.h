#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <fmt/core.h>

#include <stdexcept>

namespace warmfuse::probe {

inline void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  throw std::runtime_error(
      fmt::format("{} failed with error {} ({})", call, static_cast<int>(result), name ? name : "no driver"));
}

inline void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(fmt::format("{} failed: {}", call, cublasLtGetStatusName(status)));
}

#define CHECK(call) check(call, #call)

// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace warmfuse::probe
