#pragma once

#include <string>

#include "codegen/cuda/kernels.h"
#include "jit/kernel_cache.h"

namespace warmfuse::exec::cuda {

class Gpu;

/// NVRTC's name for what suits a GPU: "sm_90", or for one newer than NVRTC "compute_N", which the driver finishes.
/// Throws for a GPU that is too old.
std::string target_for(int architecture);

/// The handle's entry is a CUfunction, once the batch has loaded.
KernelHandle request(KernelBatch& batch, Gpu& gpu, const codegen::cuda::Kernel& kernel);

}  // namespace warmfuse::exec::cuda
