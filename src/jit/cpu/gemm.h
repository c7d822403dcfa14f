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
  struct Product {
    Matrix a;
    Matrix b;
    Panels packed_b;  ///< All of B, if it has an address.
    Matrix c;         ///< Scratch memory stands in if it has no address.
    std::int64_t depth;
  };

  /// `columns` is the width of the whole product.
  Gemm(KernelBatch& kernels, DType dtype, bool a_transposed, bool b_transposed, std::int64_t columns);

  std::int64_t panel_width() const { return pack_b_.width(); }
  const Packer& packer() const { return pack_b_; }
  /// The most depth that is multiplied at a time.
  std::int64_t depth_step(std::int64_t depth) const;
  /// The rough cycles that one `multiply` takes, for choosing how to split a product among threads.
  double cost(std::int64_t rows, std::int64_t columns, std::int64_t depth) const;

  /// Computes `block` of A·B. The callbacks get data while it is still in cache. `packed` gets each part of B
  /// (operand 1), and of a transposed A (0), once in the whole product, with the depth as its rows. `finished` gets
  /// each band of the product, and where it lies.
  void multiply(const Product& whole, const Block& block, FunctionRef<void(int operand, const Block& part)> packed,
                FunctionRef<void(const Block& part, const Matrix& product)> finished) const;

 private:
  /// The most depth and columns of B that are packed at a time.
  struct Blocking {
    std::int64_t depth;
    std::int64_t columns;
  };
  Blocking blocking(std::int64_t columns, std::int64_t depth) const;

  Packer pack_b_;
  std::int64_t element_bytes_;    ///< Of a packed operand.
  std::int64_t lane_bytes_;       ///< Of the product.
  std::optional<Packer> pack_a_;  ///< Only if A is transposed.
  Multiplier multiplier_;
};

}  // namespace warmfuse::exec::cpu
