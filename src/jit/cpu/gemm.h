#pragma once

#include <cstdint>
#include <optional>

#include "jit/cpu/tiles.h"
#include "support/function_ref.h"

namespace warmfuse::exec::cpu {

/// A rectangle of a matrix.
struct Block {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;
};

/// Multiplies matrices on one thread, in blocks that fit its caches, with generated kernels.
/// Each element's sum is taken in an order that depends only on the depth and on whether A is transposed.
class Gemm {
 public:
  /// Finished parts of the product have at most this many rows, and start at multiples of it.
  static constexpr std::int64_t band_rows = 24;

  /// `columns` is the width of the whole product.
  Gemm(KernelBatch& kernels, DType dtype, bool a_transposed, bool b_transposed, std::int64_t columns);

  std::int64_t panel_width() const { return pack_b_.width(); }
  /// The rough cycles that one `multiply` takes, for choosing how to split a product among threads.
  double cost(std::int64_t rows, std::int64_t columns, std::int64_t depth) const;

  /// Computes `block` of A·B into C, or into scratch memory if C has no address. `finished` gets each part
  /// and where it lies, while that is still in cache.
  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Block& block, std::int64_t depth,
                FunctionRef<void(const Block& part, const Matrix& product)> finished) const;

 private:
  /// The most depth and columns of B that are packed at a time.
  struct Blocking {
    std::int64_t depth;
    std::int64_t columns;
  };
  Blocking blocking(std::int64_t columns, std::int64_t depth) const;

  std::int64_t element_bytes_;
  Packer pack_b_;
  std::optional<Packer> pack_a_;  ///< Only if A is transposed.
  Multiplier multiplier_;
};

}  // namespace warmfuse::exec::cpu
