#pragma once

#include <cstdint>
#include <optional>

#include "jit/cpu/instructions.h"
#include "jit/cpu/lookahead.h"
#include "support/arithmetic.h"

// The generated kernels of a matmul, as operations on matrices that fit in cache.
namespace warmfuse::exec::cpu {

/// Strides are in bytes.
struct Matrix {
  Address address = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  Matrix from(std::int64_t row, std::int64_t column) const {
    return {address + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {address, column_stride, row_stride}; }
  /// The memory of its first rows and columns. One of the two must be neighbours, or there must be only one.
  Region region(std::int64_t rows, std::int64_t columns, std::int64_t element_bytes) const {
    return column_stride == element_bytes || (columns == 1 && row_stride != element_bytes)
               ? Region{address, row_stride, rows, columns * element_bytes, nullptr}
               : Region{address, column_stride, columns, rows * element_bytes, nullptr};
  }
};

void copy_rows(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t row_bytes);
void clear_rows(const Matrix& matrix, std::int64_t rows, std::int64_t row_bytes);

/// A left operand, cut into strips of as many rows as a tile has.
struct Strips {
  Matrix first;
  std::int64_t stride;
};

/// A value whose last two dimensions are matrices.
class Stack {
 public:
  /// `shape` gives the dimensions before the matrices.
  Stack(const Context& context, const ir::Layout& layout, const Shape& shape);
  Stack(const Context& context, ir::Id id);

  Matrix at(Frame frame, std::int64_t batch) const;

 private:
  Place place_;
  Shape shape_;
  Shape strides_;
};

/// A matrix cut into panels of columns, each stored row by row.
struct Panels {
  Address address = 0;
  std::int64_t stride = 0;
  std::int64_t width = 0;
  std::int64_t element_bytes = 0;

  /// `column` is the first of a panel, and `row` the first of a pair.
  Panels from(std::int64_t row, std::int64_t column) const {
    return {address + row * width * element_bytes + (column == 0 ? 0 : column / width * stride), stride, width,
            element_bytes};
  }
  Region region(std::int64_t rows, std::int64_t columns) const {
    return {address, stride, divide_up(columns, width), rows * width * element_bytes, nullptr};
  }
  /// The transpose, if a panel is as wide as a tile is high.
  Strips as_strips(std::int64_t lane_bytes) const { return {{address, lane_bytes, width * element_bytes}, stride}; }
};

class Packer {
 public:
  Packer(KernelBatch& kernels, const codegen::cpu::PackKernel& kernel);

  const KernelHandle& code() const { return code_; }
  std::int64_t width() const { return width_; }
  /// What one element takes in a panel, and what a lane does, which holds one element or a pair.
  std::int64_t element_bytes() const { return element_bytes_; }
  std::int64_t lane_bytes() const { return lane_bytes_; }
  /// The memory that `pack` needs, a multiple of 64.
  std::int64_t bytes(std::int64_t rows, std::int64_t columns) const;
  Panels pack(const Matrix& source, std::int64_t rows, std::int64_t columns, Address memory) const;
  /// One thread's share of that: the columns from `first`, which starts a panel, up to `end`.
  void pack_share(const Matrix& source, std::int64_t rows, std::int64_t first, std::int64_t end, Address memory) const;
  /// Where `pack` puts the panels of so many rows.
  Panels panels_at(Address memory, std::int64_t rows) const;
  /// Lays the panels side by side, which makes a plain matrix. It takes `rows * plain_stride(columns)` bytes.
  Matrix pack_plainly(const Matrix& source, std::int64_t rows, std::int64_t columns, Address memory) const;
  std::int64_t plain_stride(std::int64_t columns) const;

 private:
  std::int64_t panel_stride(std::int64_t rows) const;
  void run(const Matrix& source, std::int64_t rows, std::int64_t columns, const Matrix& panels) const;

  KernelHandle code_;
  std::int64_t lane_bytes_;
  std::int64_t element_bytes_;
  std::int64_t width_;
  bool transposed_;
  /// A panel has room for a multiple of so many steps of the depth.
  std::int64_t depth_multiple_;
};

class Multiplier {
 public:
  struct Sizes {
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t depth;
  };

  /// For an A of `dtype`, and a B that `engine` has packed for so many `columns`. If `packed_a`, the caller
  /// packs A wherever the tile could not read it as it lies.
  Multiplier(KernelBatch& kernels, const MatmulEngine& engine, DType dtype, std::int64_t columns,
             bool packed_a = false);

  /// The memory for the copy that `strips_of` makes of A; 0 if the tile reads A where it lies.
  std::int64_t copy_bytes(std::int64_t rows, std::int64_t depth) const;
  /// A as the tile reads it. Any copy goes to `memory`, unless it `is_there` from an earlier call.
  Strips strips_of(const Matrix& a, std::int64_t rows, std::int64_t depth, Address memory, bool is_there = false) const;

  /// C = A·B, or C += A·B. The columns of C are neighbours, and so are those of a bfloat16 A, at least in pairs.
  /// Meanwhile it fetches the pieces `ahead`.
  void multiply(const Strips& a, const Panels& b, const Matrix& c, const Sizes& sizes, bool accumulate,
                std::span<const Address> ahead = {}) const;
  void multiply(const Matrix& a, const Panels& b, const Matrix& c, const Sizes& sizes, bool accumulate,
                std::span<const Address> ahead = {}) const;

 private:
  KernelHandle code_;
  std::int64_t tile_rows_;
  std::int64_t lane_bytes_;
  int products_;  ///< As in the engine.
  /// Widens A, or lays it out for AMX.
  std::optional<Packer> convert_;
};

/// The row stride for a private matrix. One more cache line spreads its rows over the cache's sets.
constexpr std::int64_t padded_stride(std::int64_t row_bytes) { return round_up(row_bytes, 64) + 64; }

/// The size of `total`'s pieces when it is cut evenly into the fewest of about `limit` at most.
constexpr std::int64_t even_size(std::int64_t total, std::int64_t limit, std::int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, limit)), multiple);
}

}  // namespace warmfuse::exec::cpu
