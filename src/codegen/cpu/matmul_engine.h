#pragma once

#include <cstdint>

#include "codegen/cpu/kernels.h"
#include "warmfuse/precision.h"

namespace warmfuse::codegen::cpu {

/// How a target multiplies matrices of one dtype: in what precision, in what tiles, and how the operands are packed
/// for them. Matmuls, chains and attention take all of that from here.
struct MatmulEngine {
  /// It depends on nothing else, so that a product has the same bits from run to run.
  static MatmulEngine of(const Target& target, DType operands);
  /// The same for AMX, which takes any operands but float64.
  static MatmulEngine on_amx(DType operands, Float32MatmulPrecision precision);
  /// Whether a product is large enough for AMX to pay for its packs, and deep enough for it to round less than FMA.
  static bool suits_amx(DType operands, std::int64_t rows, std::int64_t columns, std::int64_t depth);

  /// What the tile multiplies. Packing converts any other operand to it.
  DType factors;
  /// What the tile adds the products in.
  DType sums;
  /// The rows of the product that a tile holds in registers.
  int tile_rows;
  /// The columns that a tile may have. The two may be the same.
  int narrow_panel;
  int wide_panel;
  /// The rows that are multiplied before an epilogue gets them, a multiple of `tile_rows`.
  std::int64_t band_rows;
  /// What a chain of few rows is divided by, so that threads can still share it evenly. It divides `band_rows`.
  std::int64_t fine_band_rows;
  /// Nonzero on AMX: the bfloat16 parts of a factor, and the products of parts that stand for one of factors.
  int parts = 0;
  int products = 0;

  bool is_amx() const { return parts > 0; }
  /// Whether a lane holds two factors that are neighbours along the depth.
  bool paired() const { return factors != sums; }
  /// The panel that wastes least on a product of so many columns.
  int panel_width(std::int64_t columns) const { return columns > narrow_panel ? wide_panel : narrow_panel; }

  /// The kernels for a product of so many columns. Except on AMX, only a transposed A is packed.
  TileKernel tile(std::int64_t columns) const { return {factors, tile_rows, panel_width(columns), parts, products}; }
  PackKernel pack_a(DType source) const { return {source, tile_rows, false, paired(), parts, is_amx()}; }
  PackKernel pack_b(DType source, std::int64_t columns, bool transposed) const {
    return {source, panel_width(columns), transposed, paired(), parts};
  }
};

}  // namespace warmfuse::codegen::cpu
