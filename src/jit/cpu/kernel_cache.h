#pragma once

#include "codegen/cpu/kernels.h"
#include "jit/kernel_cache.h"

namespace warmfuse::exec::cpu {

/// Adds a kernel that LLVM compiles for this machine.
KernelHandle request(KernelBatch& batch, const codegen::cpu::Kernel& kernel);

}  // namespace warmfuse::exec::cpu
