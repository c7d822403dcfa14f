#pragma once

#include <string>
#include <string_view>

#include "cache/key.h"

namespace warmfuse::codegen::cpu {

/// The processor that code is generated for.
struct Target {
  std::string triple;
  std::string cpu;
  std::string features;
  int vector_bytes = 16;
  int vector_registers = 16;
};

/// This machine, held to the instruction set `limit`: "native", "avx512", "avx2" or "baseline".
Target detect_target(std::string_view limit);
/// This machine under WARMFUSE_CPU.
const Target& host_target();

/// Covers the target, and the versions of LLVM and of the emitters.
cache::Key toolchain_key(const Target& target);

}  // namespace warmfuse::codegen::cpu
