#include "jit/cpu/thin_product.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "codegen/loop_builder.h"
#include "ir/builder.h"
#include "jit/cpu/folds.h"
#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

// With more rows, the loop's arithmetic takes longer than packing B for the tile does.
constexpr std::int64_t most_thin_rows = 6;
// The rows of B that are added up before the product is read and written again.
constexpr std::int64_t rows_at_once = 4;
// The columns of the product that are made at a time. Shorter runs of memory are fetched more slowly.
constexpr std::int64_t thin_columns = 4096;

/// The columns of a transposed B that are read at once. Memory serves several runs faster than one, but each needs
/// registers for each row.
std::int64_t columns_at_once(std::int64_t rows) { return rows == 1 ? rows_at_once : rows <= 4 ? 2 : 1; }

/// Its operands are those of B, and then for each row those of A and those of the product.
codegen::Loop thin_loop(const ir::Program& program, const Gemm::Form& form, std::int64_t rows) {
  using codegen::Access;
  using Kind = codegen::Step::Kind;
  const DType sums = ir::widened(form.dtype);
  codegen::LoopBuilder builder(program, {1, 1});
  const auto compute = [&](ir::Op op, int a, int b) {
    return builder.add({.kind = Kind::Compute, .dtype = sums, .op = op, .args = {a, b}});
  };
  const auto next_factor = [&](Access access) {
    const int value = builder.load(builder.add_private_operand(form.dtype, access));
    return form.dtype == sums
               ? value
               : builder.add({.kind = Kind::Compute, .dtype = sums, .op = ir::Op::Cast, .args = {value}});
  };
  std::array<int, rows_at_once> b = {};
  const std::int64_t runs = form.b_transposed ? columns_at_once(rows) : rows_at_once;
  for (std::int64_t i = 0; i < runs; ++i) b[i] = next_factor(Access::Dense);
  for (std::int64_t row = 0; row < rows; ++row) {
    if (form.b_transposed) {
      const int a = next_factor(Access::Dense);
      for (std::int64_t i = 0; i < runs; ++i) {
        const int sum = builder.add(
            {.kind = Kind::Reduce, .dtype = sums, .op = ir::Op::Add, .args = {compute(ir::Op::Mul, a, b[i])}});
        builder.loop.kernel.stores.push_back({builder.add_private_operand(sums, Access::Row), sum});
      }
      continue;
    }
    int sum = compute(ir::Op::Mul, next_factor(Access::Row), b[0]);
    for (std::int64_t i = 1; i < runs; ++i)
      sum = compute(ir::Op::Add, sum, compute(ir::Op::Mul, next_factor(Access::Row), b[i]));
    builder.loop.kernel.stores.push_back({builder.add_private_operand(sums, Access::Dense), sum, ir::Op::Add});
  }
  return std::move(builder.loop);
}

}  // namespace

bool ThinProduct::suits(const Gemm::Form& form, std::int64_t rows) {
  const bool has_long_runs = (form.b_transposed ? form.depth : form.columns) >= 256;
  return rows <= most_thin_rows && !form.a_transposed && has_long_runs && form.depth * form.columns >= 1 << 17 &&
         (form.b_transposed || form.depth % rows_at_once == 0);
}

ThinProduct::ThinProduct(const Context& context, const Gemm::Form& form, std::int64_t rows)
    : b_transposed_(form.b_transposed),
      sums_(ir::widened(form.dtype)),
      // Enough steps for the threads to share, and few enough that adding their products is cheap.
      depth_step_(b_transposed_ ? form.depth : round_up(std::max<std::int64_t>(96, form.depth / 16), rows_at_once)),
      loop_(context, thin_loop(context.program, form, rows)) {}

MatmulSplit ThinProduct::split(const MatmulSizes& sizes) const {
  const std::int64_t threads = divide_up(thread_count(), sizes.batches);
  const std::int64_t slices = divide_up(sizes.depth, depth_step_);
  if (sizes.batches == 1 && threads > 1 && slices >= threads && sizes.columns < threads * thin_columns)
    return {.rows = sizes.rows, .columns = sizes.columns, .slices = slices, .tasks = slices};
  // With several tasks for each thread, the faster ones take over.
  const std::int64_t pieces = b_transposed_ && threads > 1 ? 4 * threads : threads;
  MatmulSplit split{.rows = sizes.rows, .columns = round_up(divide_up(sizes.columns, pieces), 16)};
  split.blocks = split.across = divide_up(sizes.columns, split.columns);
  split.tasks = sizes.batches * split.blocks;
  return split;
}

void ThinProduct::multiply(const Gemm::Job& job, const Gemm::Listener& listener) const {
  const Block& block = job.block;
  const std::int64_t element = size_of(sums_);
  const std::int64_t stride = padded_stride(std::min(block.columns, thin_columns) * element);
  thread_local Scratch scratch;
  const Matrix own{address_of(scratch.reserve(2 * block.rows * stride)), stride, element};
  const Matrix partial = own.from(block.rows, 0);
  for (std::int64_t done = 0; done < block.columns; done += thin_columns) {
    const Block part{0, block.rows, block.column + done, std::min(thin_columns, block.columns - done)};
    const Matrix product = job.c.address != 0 ? job.c.from(0, part.column) : own;
    if (b_transposed_) {
      add_up_columns(job, part, product);
    } else {
      add_up_rows(job, part, job.first_depth, product);
    }
    for (std::int64_t depth = job.first_depth + depth_step_; depth < job.end_depth; depth += depth_step_) {
      add_up_rows(job, part, depth, partial);
      for (std::int64_t row = 0; row < part.rows; ++row)
        add_in_place(sums_, product.from(row, 0).address, partial.from(row, 0).address, part.columns);
    }
    listener.finished(part, product);
  }
}

void ThinProduct::add_up_columns(const Gemm::Job& job, const Block& part, const Matrix& product) const {
  const std::int64_t runs = columns_at_once(part.rows);
  const std::int64_t count = divide_up(part.columns, runs);
  // Runs may overlap at the end, and then write the same values twice.
  const auto start_of = [&](std::int64_t run) { return std::min(run * count, part.columns - count); };
  BoundLoop::Args args;
  auto* next = args.data();
  for (std::int64_t i = 0; i < runs; ++i)
    *next++ = {job.b.from(0, part.column + start_of(i)).address, job.b.column_stride, 0, 0};
  for (std::int64_t row = 0; row < part.rows; ++row) {
    *next++ = {job.a.from(row, 0).address, 0, 0, 0};
    for (std::int64_t i = 0; i < runs; ++i)
      *next++ = {product.from(row, start_of(i)).address, product.column_stride, 0, 0};
  }
  loop_.run(args, count, job.end_depth);
}

void ThinProduct::add_up_rows(const Gemm::Job& job, const Block& part, std::int64_t first_depth,
                              const Matrix& product) const {
  // The rows that are added at once lie far apart, so that each is the start of a long run of memory.
  const std::int64_t count = std::min(depth_step_, job.end_depth - first_depth) / rows_at_once;
  BoundLoop::Args args;
  auto* next = args.data();
  for (std::int64_t i = 0; i < rows_at_once; ++i)
    *next++ = {job.b.from(first_depth + i * count, part.column).address, job.b.row_stride, 0, 0};
  for (std::int64_t row = 0; row < part.rows; ++row) {
    for (std::int64_t i = 0; i < rows_at_once; ++i)
      *next++ = {job.a.from(row, first_depth + i * count).address, job.a.column_stride, 0, 0};
    const Address sums = product.from(row, 0).address;
    std::memset(pointer_to<void>(sums), 0, static_cast<std::size_t>(part.columns * size_of(sums_)));
    *next++ = {sums, 0, 0, 0};
  }
  loop_.run(args, count, part.columns);
}

}  // namespace warmfuse::exec::cpu
