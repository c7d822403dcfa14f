#include "jit/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>

#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;

// A strip of A of this depth stays in the first-level cache while B's panels stream past.
constexpr std::int64_t max_depth_bytes = 2048;

/// The size of `total`'s pieces when it is cut evenly into the fewest of at most `limit`.
std::int64_t even_piece(std::int64_t total, std::int64_t limit, std::int64_t multiple) {
  return round_up(divide_up(total, divide_up(total, limit)), multiple);
}

}  // namespace

std::int64_t near_cache_bytes() {
  static const std::int64_t bytes = std::clamp<std::int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2048 << 10);
  return bytes;
}

Gemm::Form Gemm::Form::of(const Context& context, const ir::Node& product) {
  const auto is_transposed = [&](ir::Id operand) {
    return context.program[operand].shape.back() > 1 && context.schedule.placement.layout(operand).strides.back() != 1;
  };
  const ir::Node& a = context.program[product.inputs[0]];
  return {.dtype = a.dtype,
          .a_transposed = is_transposed(product.inputs[0]),
          .b_transposed = is_transposed(product.inputs[1]),
          .columns = product.shape.back(),
          .depth = a.shape.back()};
}

Gemm::Gemm(KernelBatch& kernels, const Form& form)
    : engine_(engine_for(form.dtype)),
      pack_b_(kernels, engine_.pack_b(form.dtype, form.columns, form.b_transposed)),
      // Packing has converted a transposed A already.
      multiplier_(kernels, engine_, form.a_transposed ? engine_.factors : form.dtype, form.columns),
      operand_bytes_(size_of(form.dtype)),
      // Packed rows of A share the second-level cache with B, and less depth leaves room for more columns to use them.
      depth_step_(even_piece(form.depth, max_depth_bytes / pack_b_.element_bytes() / (form.a_transposed ? 2 : 1),
                             pack_depth_multiple)),
      // A third of the cache for this part of B, a third for the next, and the rest for A and C.
      max_columns_(
          panel_width() *
          std::max<std::int64_t>(1, near_cache_bytes() / 3 / (depth_step_ * panel_width() * pack_b_.element_bytes()))) {
  if (form.a_transposed) pack_a_.emplace(kernels, engine_.pack_a(form.dtype));
}

double Gemm::cost(std::int64_t rows, std::int64_t columns, std::int64_t depth, bool packs_b) const {
  const auto multiply_adds = static_cast<double>(round_up(rows, 2) * round_up(columns, panel_width() / 2));
  const auto reads_of_a = static_cast<double>(rows * divide_up(columns, max_columns_));
  const double per_cycle = 2.0 * host_target().vector_bytes / static_cast<double>(pack_b_.element_bytes());
  return static_cast<double>(depth) *
         (multiply_adds / per_cycle + (packs_b ? 0.4 : 0.1) * static_cast<double>(columns) +
          (pack_a_ ? 0.6 : 0.2) * reads_of_a);
}

bool Gemm::packs_a(const Job& job) const {
  // At such a stride the lines of a strip would all compete for a few of the cache's sets.
  const bool collides = job.a.column_stride % 2048 == 0;
  return pack_a_ && (job.block.columns > 2 * panel_width() || collides || operand_bytes_ != pack_b_.lane_bytes());
}

Block Gemm::first_part(const Job& job) const {
  const std::int64_t columns = job.block.columns;
  return {.row = job.first_depth,
          .rows = std::min(depth_step_, job.end_depth - job.first_depth),
          .column = job.block.column,
          .columns = columns <= max_columns_ ? columns : even_piece(columns, max_columns_, panel_width())};
}

Block Gemm::next_part(const Job& job, const Block& part, std::int64_t column_step) const {
  const bool deeper = part.row + part.rows < job.end_depth;
  Block next{.row = deeper ? part.row + part.rows : job.first_depth,
             .column = deeper ? part.column : part.column + part.columns};
  next.rows = std::min(depth_step_, job.end_depth - next.row);
  next.columns = std::min(column_step, job.block.column + job.block.columns - next.column);
  return next;
}

void Gemm::announce(const Job& job, Far far, Regions& regions) const {
  announce_part(job, first_part(job), far, regions);
}

void Gemm::announce_part(const Job& job, const Block& part, Far far, Regions& regions) const {
  const std::int64_t rows = std::min(job.block.rows, pack_a_ ? packed_rows() : engine_.band_rows);
  if (far.a) regions.add(job.a.from(job.block.row, part.row).region(rows, part.rows, operand_bytes_));
  if (!far.b) return;
  regions.add(job.packed_b.address != 0
                  ? job.packed_b.from(part.row, part.column).region(part.rows, part.columns)
                  : job.b.from(part.row, part.column).region(part.rows, part.columns, operand_bytes_));
}

void Gemm::announce_band(const Job& job, const Block& part, const Block& band, Far far, Regions& regions) const {
  if (far.c && job.c.address != 0)
    regions.add(job.c.from(band.row, band.column).region(band.rows, band.columns, pack_b_.lane_bytes()));
  // The bands that are packed together each fetch a share of the next such rows.
  const std::int64_t together = pack_a_ ? packed_rows() : engine_.band_rows;
  const std::int64_t done = pack_a_ ? (band.row - job.block.row) % packed_rows() : 0;
  const std::int64_t next = band.row - done + together;
  const std::int64_t rows = std::min(together, job.block.row + job.block.rows - next);
  if (!far.a || rows <= 0) return;
  const Region region = job.a.from(next, part.row).region(rows, part.rows, operand_bytes_);
  regions.add(pack_a_ ? region.part(done / engine_.band_rows, packed_bands) : region);
}

void Gemm::multiply(const Job& job, const Listener& listener, Far far, const Regions* later) const {
  const Block& block = job.block;
  const Block first = first_part(job);
  const std::int64_t lane_bytes = pack_b_.lane_bytes();
  const bool one_pass = first.row + first.rows == job.end_depth;
  const std::int64_t product_stride = padded_stride(first.columns * lane_bytes);
  const std::int64_t b_bytes = job.packed_b.address != 0 ? 0 : pack_b_.bytes(first.rows, first.columns);
  const bool copies_a = packs_a(job);
  const std::int64_t a_bytes = copies_a ? pack_a_->bytes(first.rows, packed_rows()) : 0;
  const std::int64_t product_bytes =
      job.c.address != 0 ? 0 : (one_pass ? engine_.band_rows : block.rows) * product_stride;
  thread_local Scratch scratch;
  const Address memory = address_of(scratch.reserve(b_bytes + a_bytes + product_bytes));
  const Matrix own_product{memory + b_bytes + a_bytes, product_stride, lane_bytes};
  const std::int64_t bands = divide_up(block.rows, engine_.band_rows);
  Lookahead lookahead;

  for (Block part = first, next; part.columns > 0; part = next) {
    next = next_part(job, part, first.columns);
    const bool finishes = part.row + part.rows == job.end_depth;
    Regions upcoming;
    if (later != nullptr && next.columns > 0) announce_part(job, next, far, upcoming);
    const Panels packed_b = job.packed_b.address != 0
                                ? job.packed_b.from(part.row, part.column)
                                : pack_b_.pack(job.b.from(part.row, part.column), part.rows, part.columns, memory);
    if (block.row == 0) listener.packed(1, part);

    Panels packed_a;
    for (std::int64_t index = 0; index < bands; ++index) {
      const std::int64_t done = index * engine_.band_rows;
      const Block band{block.row + done, std::min(engine_.band_rows, block.rows - done), part.column, part.columns};
      if (pack_a_ && index % packed_bands == 0) {
        const Block rows{part.row, part.rows, band.row, std::min(packed_rows(), block.rows - done)};
        if (copies_a)
          packed_a =
              pack_a_->pack(job.a.from(band.row, part.row).transposed(), rows.rows, rows.columns, memory + b_bytes);
        if (part.column == 0) listener.packed(0, rows);
      }
      lookahead.clear();
      if (later != nullptr) {
        Regions urgent;
        announce_band(job, part, band, far, urgent);
        if (finishes) listener.announce(band, urgent);
        for (const Region& region : urgent) lookahead.add(region);
        for (const Region& region : next.columns > 0 ? upcoming : *later) lookahead.add(region.part(index, bands));
      }
      const Matrix product =
          job.c.address != 0 ? job.c.from(band.row, band.column) : own_product.from(one_pass ? 0 : done, 0);
      const Strips a = copies_a ? packed_a.from(0, index % packed_bands * engine_.band_rows).as_strips(lane_bytes)
                                : multiplier_.strips_of(job.a.from(band.row, part.row));
      multiplier_.multiply(a, packed_b, product, {band.rows, band.columns, part.rows}, part.row > job.first_depth,
                           lookahead.all());
      if (finishes) listener.finished(band, product);
    }
  }
}

}  // namespace warmfuse::exec::cpu
