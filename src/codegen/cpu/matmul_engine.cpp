#include "codegen/cpu/matmul_engine.h"

#include "ir/builder.h"

namespace warmfuse::codegen::cpu {

MatmulEngine MatmulEngine::of(const Target& target, DType operands) {
  const DType sums = ir::widened(operands);
  const auto lanes = static_cast<int>(target.vector_bytes / size_of(sums));
  // 6 x 2 accumulators leave 4 of 16 registers for operands, and 6 x 4 leave 8 of 32.
  return {.factors = operands == DType::BFloat16 && target.pair_dot != PairDot::None ? operands : sums,
          .sums = sums,
          .tile_rows = 6,
          .narrow_panel = 2 * lanes,
          .wide_panel = (target.vector_registers >= 32 ? 4 : 2) * lanes,
          .band_rows = 24,
          .fine_band_rows = 8};
}

}  // namespace warmfuse::codegen::cpu
