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

MatmulEngine MatmulEngine::on_amx(DType operands, Float32MatmulPrecision precision) {
  if (operands != DType::Float32) precision = Float32MatmulPrecision::Highest;
  const bool rounds = operands == DType::BFloat16 || precision == Float32MatmulPrecision::Medium;
  // Three products read only two parts, but the third has the bits of an unsafe value.
  return {.factors = DType::BFloat16,
          .sums = DType::Float32,
          .tile_rows = amx_block,
          .narrow_panel = amx_block,
          .wide_panel = amx_block,
          .band_rows = amx_block,
          .fine_band_rows = amx_block / 2,
          .parts = rounds ? 1 : 3,
          .products = rounds                                      ? 1
                      : precision == Float32MatmulPrecision::High ? 3
                                                                  : 6};
}

bool MatmulEngine::suits_amx(DType operands, std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  if (operands == DType::BFloat16) return rows >= 16 && columns >= 16 && depth >= 16;
  // Splitting an element takes about as long as 32 FMAs with it, and each is used for all rows or for all columns.
  return operands != DType::Float64 && rows >= 64 && columns >= 64 && depth >= 64;
}

}  // namespace warmfuse::codegen::cpu
