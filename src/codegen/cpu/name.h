#pragma once

#include "codegen/cpu/kernels.h"
#include "codegen/kernel_name.h"

namespace warmfuse::codegen::cpu {

inline std::string name_of(const Kernel& kernel, const cache::Key& key) {
  const auto* const loop = std::get_if<LoopKernel>(&kernel);
  return loop != nullptr ? kernel_name(*loop, key) : kernel_name(to_string(kernel), key);
}

}  // namespace warmfuse::codegen::cpu
