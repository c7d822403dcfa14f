#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace warmfuse::codegen::cpu {

/// How a target adds the products of pairs of bfloat16 to float32 sums.
enum class PairDot : std::uint8_t {
  None,      ///< It does not: operands are widened to float32 as they are packed.
  Native,    ///< With AMD's vdpbf16ps or NEON's bfdot, which treat subnormals as zero.
  Emulated,  ///< With other instructions that give the bits of vdpbf16ps, slowly.
};

/// Whether a target has Intel's matrix unit, or runs a slow model of it with the same bits.
enum class Amx : std::uint8_t { None, Native, Emulated };

/// The processor that code is generated for.
struct Target {
  std::string triple;
  std::string cpu;
  std::string features;
  int vector_bytes = 16;
  int vector_registers = 16;
  PairDot pair_dot = PairDot::None;
  Amx amx = Amx::None;

  bool has_avx512() const { return vector_bytes == 64; }
};

/// This machine, held to the instruction set `limit`: "native", "avx512", "avx2" or "baseline".
/// "emulate-bf16" is "native" with an emulated pair dot product, and "emulate-amx" with an emulated AMX.
Target detect_target(std::string_view limit);
/// This machine under WARMFUSE_CPU.
const Target& host_target();

/// Covers the target, and the versions of LLVM and of the emitters.
cache::Key toolchain_key(const Target& target);

}  // namespace warmfuse::codegen::cpu
