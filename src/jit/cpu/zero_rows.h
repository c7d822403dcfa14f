#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "jit/cpu/gemm.h"

// With padding, ignored labels or a pooled output, most rows of a gradient are zeros. A matmul finds them in the data
// and leaves them out. The other rows are "live".
namespace warmfuse::exec::cpu {

/// The rows of a matrix whose columns are neighbours.
struct RowsOf {
  Matrix matrix;
  std::int64_t rows;
  std::int64_t columns;
  DType dtype;

  /// Zeros of either sign count.
  bool is_zero(std::int64_t row) const;
  bool is_finite(std::int64_t row) const;
};

/// Numbers of rows, in order.
using RowList = std::vector<std::int64_t>;

/// Whether a product is so large that a look for zero rows costs a negligible share of it.
bool is_worth_a_look(std::int64_t rows, std::int64_t columns, std::int64_t depth);

/// The live rows of a left operand, unless too few are zeros for skipping to pay. Dense data costs a look at the start
/// of a few rows: the more, the more `columns` the product has.
std::optional<RowList> live_rows(const RowsOf& a, std::int64_t columns);
/// The same for the steps of the depth of aᵀ·b. A step is left out if it is zeros on one side and finite on the other.
/// At least one stays. This depends on the data alone, as the bits of the product depend on it.
std::optional<RowList> live_steps(const RowsOf& a, const RowsOf& b);

/// The work on `rows` rows of which `live` are, counted in live rows. The others still have an epilogue.
std::int64_t weighed_rows(std::int64_t rows, std::int64_t live);
/// Cuts rows into `pieces` of about equal work, at multiples of `multiple`. It gives their starts and then `rows`.
/// Some may be empty.
RowList cut_evenly(std::int64_t rows, std::span<const std::int64_t> live, std::int64_t pieces, std::int64_t multiple);

/// `gemm.multiply`, to the same bits, for an A that is not transposed and whose rows are zeros but for `live`.
/// One zero row is multiplied for all, which carries any NaN or infinity in B to them. The listener hears of every
/// band, but not of what is packed.
void multiply_live_rows(const Gemm& gemm, const Gemm::Job& job, std::span<const std::int64_t> live,
                        const Gemm::Listener& listener, Gemm::Far far, const Regions* later);

/// The arithmetic that this thread's instructions have left out so far, at two operations for a multiply-add.
std::int64_t skipped_flops();
/// Adds to that. An instruction calls it on the thread that runs it, and not in its parallel tasks.
void note_skipped(std::int64_t flops);

}  // namespace warmfuse::exec::cpu
