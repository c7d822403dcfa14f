#pragma once

#include "codegen/cpu/kernels.h"
#include "jit/kernel_cache.h"

namespace warmfuse::exec::cpu {

/// A batch whose kernels LLVM compiles for this machine.
class KernelBatch : public exec::KernelBatch {
 public:
  KernelBatch();

  using exec::KernelBatch::request;
  KernelHandle request(const codegen::cpu::Kernel& kernel);

 private:
  cache::Key toolchain_;
};

}  // namespace warmfuse::exec::cpu
