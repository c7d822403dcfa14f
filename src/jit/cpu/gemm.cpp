#include "jit/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;

// A strip of A of this depth stays in the first-level cache while B's panels stream past.
constexpr std::int64_t max_depth_bytes = 2048;

// So much of a product can build up in the last-level cache, beside those of the other threads.
constexpr std::int64_t max_stretch_bytes = 2 << 20;

/// The listed rows of a matrix, which are in order.
Region picked_rows(const Matrix& matrix, std::span<const std::int64_t> picks, std::int64_t bytes) {
  const std::int64_t count = std::ssize(picks);
  if (picks.back() - picks.front() < count)
    return {matrix.from(picks[0], 0).address, matrix.row_stride, count, bytes, nullptr};
  return {matrix.address, matrix.row_stride, count, bytes, picks.data()};
}

std::int64_t depth_step_of(const Gemm::Form& form, std::int64_t element_bytes) {
  // A strip of AMX has 32 rows, and then takes up to 36 of the first-level cache's 48 KiB.
  if (form.engine.is_amx()) return even_size(form.depth, form.engine.parts == 1 ? 512 : 192, amx_block);
  // Packed rows of A share the second-level cache with B, and less depth leaves room for more columns to use them.
  // Narrow panels leave room for more depth, with which the product is read and written less often.
  const bool is_narrow = form.engine.wide_panel * size_of(form.engine.sums) <= 64;
  const std::int64_t bytes = form.a_transposed ? max_depth_bytes / 2
                             : is_narrow       ? max_depth_bytes * 3 / 2
                                               : max_depth_bytes;
  return even_size(form.depth, bytes / element_bytes, pack_depth_multiple);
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
          .depth = a.shape.back(),
          .engine = context.engine_of(product)};
}

Gemm::Gemm(KernelBatch& kernels, const Form& form)
    : engine_(form.engine),
      pack_b_(kernels, engine_.pack_b(form.dtype, form.columns, form.b_transposed)),
      multiplier_(kernels, engine_, form.dtype, form.columns, form.a_transposed),
      operand_bytes_(size_of(form.dtype)),
      depth_step_(depth_step_of(form, pack_b_.element_bytes())),
      // A third of the cache for this part of B, a third for the next, and the rest for A and C.
      max_columns_(
          panel_width() *
          std::max<std::int64_t>(1, near_cache_bytes() / 3 / (depth_step_ * panel_width() * pack_b_.element_bytes()))) {
  if (form.a_transposed) pack_a_.emplace(kernels, engine_.pack_a(form.dtype));
}

double Gemm::cost(std::int64_t rows, std::int64_t columns, std::int64_t depth, bool packs_b) const {
  const auto multiply_adds =
      static_cast<double>(round_up(rows, engine_.is_amx() ? amx_block / 2 : 2) * round_up(columns, panel_width() / 2));
  const auto reads_of_a = static_cast<double>(rows * divide_up(columns, max_columns_));
  const auto packs_of_a =
      static_cast<double>(pack_a_ ? rows * divide_up(columns, stretch_columns(rows, columns, depth)) : 0);
  // AMX peaks at 512 multiply-adds of parts in a cycle.
  const double per_cycle = engine_.is_amx()
                               ? 320.0 / engine_.products
                               : 2.0 * host_target().vector_bytes / static_cast<double>(pack_b_.element_bytes());
  return static_cast<double>(depth) *
         (multiply_adds / per_cycle + (packs_b ? 0.4 : 0.1) * static_cast<double>(columns) + 0.2 * reads_of_a +
          0.4 * packs_of_a);
}

bool Gemm::packs_a(const Job& job) const {
  // At such a stride the lines of a strip would all compete for a few of the cache's sets.
  const bool collides = job.a.column_stride % 2048 == 0;
  return pack_a_ && (engine_.is_amx() || job.block.columns > 2 * panel_width() || collides || !job.steps.empty() ||
                     operand_bytes_ != pack_b_.lane_bytes());
}

std::int64_t Gemm::part_columns(std::int64_t columns) const {
  return columns <= max_columns_ ? columns : even_size(columns, max_columns_, panel_width());
}

std::int64_t Gemm::stretch_columns(std::int64_t rows, std::int64_t columns, std::int64_t depth) const {
  if (depth <= depth_step_ || rows * columns * pack_b_.lane_bytes() <= max_stretch_bytes) return columns;
  const std::int64_t part = part_columns(columns);
  const std::int64_t most_parts = std::max<std::int64_t>(1, max_stretch_bytes / (rows * part * pack_b_.lane_bytes()));
  return even_size(columns, most_parts * part, part);
}

Block Gemm::first_part(const Job& job) const {
  return {.row = job.first_depth,
          .rows = std::min(depth_step_, job.end_depth - job.first_depth),
          .column = job.block.column,
          .columns = part_columns(job.block.columns)};
}

Region Gemm::region_of_a(const Job& job, const Block& part, std::int64_t row) const {
  const std::int64_t rows = std::min(group_rows(), job.block.row + job.block.rows - row);
  if (!job.rows.empty())
    return picked_rows(job.a.from(0, part.row), job.rows.subspan(row, rows), part.rows * operand_bytes_);
  if (!job.steps.empty())
    return picked_rows(job.a.from(row, 0).transposed(), job.steps.subspan(part.row, part.rows), rows * operand_bytes_);
  return job.a.from(row, part.row).region(rows, part.rows, operand_bytes_);
}

Region Gemm::region_of_b(const Job& job, const Block& part) const {
  if (job.packed_b.address != 0) return job.packed_b.from(part.row, part.column).region(part.rows, part.columns);
  if (job.steps.empty()) return job.b.from(part.row, part.column).region(part.rows, part.columns, operand_bytes_);
  return picked_rows(job.b.from(0, part.column), job.steps.subspan(part.row, part.rows), part.columns * operand_bytes_);
}

void Gemm::announce(const Job& job, Far far, Regions& regions) const {
  const Block part = first_part(job);
  if (far.a) regions.add(region_of_a(job, part, job.block.row));
  if (far.b) regions.add(region_of_b(job, part));
}

/// One job, with its scratch memory. For each step of the depth it goes through the parts of a stretch, which share its
/// copy of A. Each part of B is packed, and then multiplies all the bands of A.
class Gemm::Run {
 public:
  Run(const Gemm& gemm, const Job& job, const Listener& listener, Far far, const Regions* later)
      : gemm_(gemm),
        job_(job),
        listener_(listener),
        far_(far),
        later_(later),
        first_(gemm.first_part(job)),
        stretch_(gemm.stretch_columns(job.block.rows, job.block.columns, job.end_depth - job.first_depth)),
        band_rows_(gemm.engine_.band_rows),
        packs_a_(gemm.packs_a(job)),
        one_pass_(first_.row + first_.rows == job.end_depth) {
    const std::int64_t lane_bytes = gemm.pack_b_.lane_bytes();
    if (packs_a_) copy_bytes_ = gemm.pack_a_->bytes(first_.rows, gemm.group_rows());
    const std::int64_t picked_bytes =
        job.rows.empty() ? 0 : band_rows_ * padded_stride(first_.rows * gemm.operand_bytes_);
    const std::int64_t converted_bytes = gemm.multiplier_.copy_bytes(band_rows_, first_.rows);
    converts_a_ = converted_bytes > 0;
    if (!packs_a_) copy_bytes_ = converts_a_ ? converted_bytes : picked_bytes;
    keeps_a_ = copy_bytes_ > 0 && stretch_ > first_.columns;
    is_sum_far_ = !one_pass_ && job.block.rows * stretch_ * lane_bytes > near_cache_bytes() / 3;
    const std::int64_t a_bytes = copy_bytes_ * (keeps_a_ ? divide_up(job.block.rows, gemm.group_rows()) : 1);
    const std::int64_t b_bytes = job.packed_b.address != 0 ? 0 : gemm.pack_b_.bytes(first_.rows, first_.columns);
    const std::int64_t widest = std::max(first_.columns, gemm.group_rows());
    const std::int64_t step_bytes =
        job.steps.empty() ? picked_bytes : first_.rows * padded_stride(widest * gemm.operand_bytes_);
    const std::int64_t stride = padded_stride((one_pass_ ? first_.columns : stretch_) * lane_bytes);
    const std::int64_t product_bytes = job.c.address != 0 ? 0 : (one_pass_ ? band_rows_ : job.block.rows) * stride;
    thread_local Scratch scratch;
    b_memory_ = address_of(scratch.reserve(b_bytes + a_bytes + step_bytes + product_bytes));
    a_memory_ = b_memory_ + b_bytes;
    step_memory_ = a_memory_ + a_bytes;
    own_product_ = {step_memory_ + step_bytes, stride, lane_bytes};
  }

  void multiply() {
    for (Block part = first_, next; part.columns > 0; part = next) {
      next = part_after(part);
      Regions upcoming;
      if (later_ != nullptr && next.columns > 0) {
        if (far_.a || keeps_a_) upcoming.add(source_of_a(next, job_.block.row));
        if (far_.b) upcoming.add(gemm_.region_of_b(job_, next));
      }
      multiply_part(part, next.columns > 0 ? &upcoming : later_);
    }
  }

 private:
  bool tells_of_packs() const { return job_.rows.empty() && job_.steps.empty(); }
  /// The columns of its stretch that come before a part.
  std::int64_t place_of(const Block& part) const {
    return part.column == first_.column ? 0 : (part.column - first_.column) % stretch_;
  }
  bool has_copied_a(const Block& part) const { return keeps_a_ && place_of(part) > 0; }

  /// It has no columns after the last.
  Block part_after(const Block& part) const {
    const std::int64_t end = job_.block.column + job_.block.columns;
    const std::int64_t start = part.column - place_of(part);
    Block next{.row = part.row, .column = part.column + part.columns};
    if (next.column == std::min(end, start + stretch_)) {
      const bool deeper = part.row + part.rows < job_.end_depth;
      next.row = deeper ? part.row + part.rows : first_.row;
      if (deeper) next.column = start;
    }
    next.rows = std::min(gemm_.depth_step_, job_.end_depth - next.row);
    next.columns = std::min(first_.columns, end - next.column);
    return next;
  }

  Matrix product_at(const Block& part, const Block& band) const {
    if (job_.c.address != 0) return job_.c.from(band.row, band.column);
    return one_pass_ ? own_product_ : own_product_.from(band.row - job_.block.row, place_of(part));
  }

  /// Where the group of A's rows from `row` on is copied to.
  Address copy_of_a(std::int64_t row) const {
    return a_memory_ + (keeps_a_ ? (row - job_.block.row) / gemm_.group_rows() * copy_bytes_ : 0);
  }

  /// What is read for that group.
  Region source_of_a(const Block& part, std::int64_t row) const {
    const Region region = gemm_.region_of_a(job_, part, row);
    const bool is_copy = has_copied_a(part) && (packs_a_ || converts_a_ || region.picks != nullptr);
    return is_copy ? Region{copy_of_a(row), 0, 1, copy_bytes_, nullptr} : region;
  }

  /// A region as a matrix. Picked rows are copied together into `memory`, unless they are there already.
  Matrix together(const Region& region, Address memory, bool are_there = false) const {
    if (region.picks == nullptr) return {region.address, region.stride, gemm_.operand_bytes_};
    const Matrix copy{memory, padded_stride(region.bytes), gemm_.operand_bytes_};
    for (std::int64_t row = 0; row < region.rows && !are_there; ++row) {
      std::memcpy(pointer_to<void>(copy.from(row, 0).address), pointer_to<void>(region.address_of_row(row)),
                  static_cast<std::size_t>(region.bytes));
    }
    return copy;
  }

  Panels panels_of_b(const Block& part) const {
    if (job_.packed_b.address != 0) return job_.packed_b.from(part.row, part.column);
    const Matrix source =
        job_.steps.empty() ? job_.b.from(part.row, part.column) : together(gemm_.region_of_b(job_, part), step_memory_);
    return gemm_.pack_b_.pack(source, part.rows, part.columns, b_memory_);
  }

  /// Packs the group of a transposed A that starts with `band`.
  Panels panels_of_a(const Block& part, const Block& band) const {
    const Block group{part.row, part.rows, band.row,
                      std::min(gemm_.group_rows(), job_.block.row + job_.block.rows - band.row)};
    Panels panels;
    if (has_copied_a(part)) {
      panels = gemm_.pack_a_->panels_at(copy_of_a(band.row), part.rows);
    } else if (packs_a_) {
      const Matrix source = job_.steps.empty() ? job_.a.from(band.row, part.row).transposed()
                                               : together(gemm_.region_of_a(job_, part, band.row), step_memory_);
      panels = gemm_.pack_a_->pack(source, group.rows, group.columns, copy_of_a(band.row));
    }
    if (part.column == 0 && tells_of_packs()) listener_.packed(0, group);
    return panels;
  }

  /// A band of an A that is not packed.
  Strips rows_of_a(const Block& part, const Block& band) const {
    const Address copy = copy_of_a(band.row);
    const bool is_there = has_copied_a(part);
    const Matrix rows = job_.rows.empty() ? job_.a.from(band.row, part.row)
                                          : together(gemm_.region_of_a(job_, part, band.row),
                                                     converts_a_ ? step_memory_ : copy, is_there);
    return gemm_.multiplier_.strips_of(rows, band.rows, part.rows, copy, is_there);
  }

  /// Lists what is needed right after a band. The bands of a group each fetch a share of the next group.
  void announce(const Block& part, const Block& band, std::int64_t in_group, Regions& regions) const {
    if (is_sum_far_ || (far_.c && job_.c.address != 0))
      regions.add(product_at(part, band).region(band.rows, band.columns, gemm_.pack_b_.lane_bytes()));
    const std::int64_t next = band.row - in_group * band_rows_ + gemm_.group_rows();
    if ((!far_.a && !keeps_a_) || next >= job_.block.row + job_.block.rows) return;
    const Region region = source_of_a(part, next);
    regions.add(gemm_.pack_a_ ? region.part(in_group, packed_bands) : region);
  }

  void multiply_part(const Block& part, const Regions* upcoming) {
    const Block& block = job_.block;
    const bool finishes = part.row + part.rows == job_.end_depth;
    const Panels packed_b = panels_of_b(part);
    if (block.row == 0 && tells_of_packs()) listener_.packed(1, part);

    const std::int64_t bands = divide_up(block.rows, band_rows_);
    Panels packed_a;
    for (std::int64_t index = 0; index < bands; ++index) {
      const std::int64_t done = index * band_rows_;
      const std::int64_t in_group = gemm_.pack_a_ ? index % packed_bands : 0;
      const Block band{block.row + done, std::min(band_rows_, block.rows - done), part.column, part.columns};
      if (gemm_.pack_a_ && in_group == 0) packed_a = panels_of_a(part, band);
      lookahead_.clear();
      if (later_ != nullptr) {
        Regions urgent;
        announce(part, band, in_group, urgent);
        if (finishes) listener_.announce(band, urgent);
        for (const Region& region : urgent) lookahead_.add(region);
        for (const Region& region : *upcoming) lookahead_.add(region.part(index, bands));
      }
      const Matrix product = product_at(part, band);
      const Strips a = packs_a_ ? packed_a.from(0, in_group * band_rows_).as_strips(gemm_.pack_b_.lane_bytes())
                                : rows_of_a(part, band);
      gemm_.multiplier_.multiply(a, packed_b, product, {band.rows, band.columns, part.rows},
                                 part.row > job_.first_depth, lookahead_.all());
      if (finishes) listener_.finished(band, product);
    }
  }

  const Gemm& gemm_;
  const Job& job_;
  const Listener& listener_;
  Far far_;
  const Regions* later_;
  Block first_;
  std::int64_t stretch_;
  std::int64_t band_rows_;
  bool packs_a_;
  bool one_pass_;
  bool converts_a_ = false;
  bool keeps_a_ = false;
  /// Whether the product leaves the second-level cache between two steps of the depth.
  bool is_sum_far_ = false;
  std::int64_t copy_bytes_ = 0;  ///< Of a group of A's rows; 0 if A is read where it lies.
  Address b_memory_ = 0;
  Address a_memory_ = 0;
  Address step_memory_ = 0;  ///< For picked steps or rows, on their way to a pack.
  Matrix own_product_;
  Lookahead lookahead_;
};

void Gemm::multiply(const Job& job, const Listener& listener, Far far, const Regions* later) const {
  Run(*this, job, listener, far, later).multiply();
}

}  // namespace warmfuse::exec::cpu
