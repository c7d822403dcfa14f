#include "jit/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>

#include "ir/builder.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;

// Six rows of A of this depth stay in the first-level cache while B's panels stream past.
constexpr std::int64_t max_depth_bytes = 2048;
// A transposed A is packed this many rows at a time, so that its cache lines are read whole.
constexpr std::int64_t packed_rows = 4 * band_rows;
static_assert(band_rows % tile_rows == 0);

/// Packed B gets half of the second-level cache.
std::int64_t packed_bytes() {
  static const std::int64_t bytes = std::clamp<std::int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2048 << 10) / 2;
  return bytes;
}

/// The size of `total`'s pieces when it is cut evenly into the fewest of at most `limit`.
std::int64_t even_piece(std::int64_t total, std::int64_t limit, std::int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, limit)), multiple);
}

}  // namespace

Gemm::Gemm(KernelBatch& kernels, DType dtype, bool a_transposed, bool b_transposed, std::int64_t columns)
    : pack_b_(kernels,
              {dtype, codegen::cpu::panel_width(host_target(), dtype, columns), b_transposed, multiplies_pairs(dtype)}),
      element_bytes_(pack_b_.element_bytes()),
      lane_bytes_(pack_b_.lane_bytes()),
      // Packing has widened a transposed A already.
      multiplier_(kernels, a_transposed && !multiplies_pairs(dtype) ? ir::widened(dtype) : dtype,
                  static_cast<int>(pack_b_.width())) {
  if (a_transposed) pack_a_.emplace(kernels, PackKernel{dtype, tile_rows, false, multiplies_pairs(dtype)});
}

std::int64_t Gemm::depth_step(std::int64_t depth) const {
  // Packed rows of A share the second-level cache with B, and less depth leaves room for more columns to use them.
  const std::int64_t depth_limit = max_depth_bytes / element_bytes_ / (pack_a_ ? 2 : 1);
  return even_piece(depth, depth_limit, pack_depth_multiple);
}

Gemm::Blocking Gemm::blocking(std::int64_t columns, std::int64_t depth) const {
  const std::int64_t step = depth_step(depth);
  const std::int64_t panels = std::max<std::int64_t>(1, packed_bytes() / (step * panel_width() * element_bytes_));
  return {.depth = step, .columns = even_piece(columns, panels * panel_width(), panel_width())};
}

double Gemm::cost(std::int64_t rows, std::int64_t columns, std::int64_t depth) const {
  const auto multiply_adds = static_cast<double>(round_up(rows, tile_rows) * round_up(columns, panel_width()));
  const auto reads_of_a = static_cast<double>(rows * divide_up(columns, blocking(columns, depth).columns));
  const double per_cycle = 2.0 * host_target().vector_bytes / static_cast<double>(element_bytes_);
  return static_cast<double>(depth) *
         (multiply_adds / per_cycle + 0.5 * static_cast<double>(columns) + (pack_a_ ? 0.7 : 0.25) * reads_of_a);
}

void Gemm::multiply(const Product& whole, const Block& block, FunctionRef<void(int, const Block&)> packed,
                    FunctionRef<void(const Block&, const Matrix&)> finished) const {
  const auto& [a, b, all_of_b, c, depth] = whole;
  const Blocking step = blocking(block.columns, depth);
  const bool one_pass = depth <= step.depth;
  const std::int64_t product_stride = padded_stride(step.columns * lane_bytes_);
  const std::int64_t b_bytes = all_of_b.address != 0 ? 0 : pack_b_.bytes(step.depth, step.columns);
  const std::int64_t a_bytes = pack_a_ ? pack_a_->bytes(step.depth, packed_rows) : 0;
  const std::int64_t product_bytes = c.address != 0 ? 0 : (one_pass ? band_rows : block.rows) * product_stride;
  thread_local Scratch scratch;
  const Address memory = address_of(scratch.reserve(b_bytes + a_bytes + product_bytes));
  const Matrix own_product{memory + b_bytes + a_bytes, product_stride, lane_bytes_};

  const std::int64_t row_end = block.row + block.rows;
  for (std::int64_t column = block.column; column < block.column + block.columns; column += step.columns) {
    const std::int64_t columns = std::min(step.columns, block.column + block.columns - column);
    for (std::int64_t k = 0; k < depth; k += step.depth) {
      const std::int64_t count = std::min(step.depth, depth - k);
      const Panels packed_b =
          all_of_b.address != 0 ? all_of_b.from(k, column) : pack_b_.pack(b.from(k, column), count, columns, memory);
      if (block.row == 0) packed(1, {.row = k, .rows = count, .column = column, .columns = columns});
      Panels packed_a;
      for (std::int64_t row = block.row; row < row_end; row += band_rows) {
        const Block band{.row = row, .rows = std::min(band_rows, row_end - row), .column = column, .columns = columns};
        const std::int64_t packed_row = (row - block.row) % packed_rows;
        if (pack_a_ && packed_row == 0) {
          const std::int64_t rows = std::min(packed_rows, row_end - row);
          packed_a = pack_a_->pack(a.from(row, k).transposed(), count, rows, memory + b_bytes);
          if (column == 0) packed(0, {.row = k, .rows = count, .column = row, .columns = rows});
        }
        const Matrix product =
            c.address != 0 ? c.from(row, column) : own_product.from(one_pass ? 0 : row - block.row, 0);
        for (std::int64_t i = 0; i < band.rows; i += tile_rows) {
          const Matrix strip =
              pack_a_ ? Matrix{packed_a.from(0, packed_row + i).address, lane_bytes_, tile_rows * element_bytes_}
                      : a.from(row + i, k);
          multiplier_.multiply(strip, packed_b, product.from(i, 0),
                               {std::min<std::int64_t>(tile_rows, band.rows - i), columns, count}, k > 0);
        }
        if (k + count == depth) finished(band, product);
      }
    }
  }
}

}  // namespace warmfuse::exec::cpu
