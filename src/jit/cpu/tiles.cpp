#include "jit/cpu/tiles.h"

#include <algorithm>
#include <cstring>

#include "ir/builder.h"
#include "jit/cpu/bound_loop.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {

using namespace codegen::cpu;

void copy_rows(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t row_bytes) {
  for (std::int64_t row = 0; row < rows; ++row) {
    std::memcpy(pointer_to<void>(to.from(row, 0).address), pointer_to<void>(from.from(row, 0).address),
                static_cast<std::size_t>(row_bytes));
  }
}

void clear_rows(const Matrix& matrix, std::int64_t rows, std::int64_t row_bytes) {
  for (std::int64_t row = 0; row < rows; ++row)
    std::memset(pointer_to<void>(matrix.from(row, 0).address), 0, static_cast<std::size_t>(row_bytes));
}

Stack::Stack(const Context& context, const ir::Layout& layout, const Shape& shape)
    : place_(context.place_of(layout)),
      shape_(shape),
      strides_(in_bytes(layout.strides, size_of(context.program[layout.base].dtype))) {}

Stack::Stack(const Context& context, ir::Id id)
    : Stack(context, context.schedule.placement.layout(id), context.program[id].shape) {}

Matrix Stack::at(Frame frame, std::int64_t batch) const {
  const int rank = shape_.size();
  return {place_.in(frame) + (batch == 0 ? 0 : offset_of(batch, shape_, strides_, rank - 2)), strides_[rank - 2],
          strides_[rank - 1]};
}

Packer::Packer(KernelBatch& kernels, const PackKernel& kernel)
    : code_(request(kernels, kernel)),
      lane_bytes_(size_of(ir::widened(kernel.dtype))),
      element_bytes_(kernel.parts > 0 ? 2 * kernel.parts
                     : kernel.paired  ? size_of(kernel.dtype)
                                      : lane_bytes_),
      width_(kernel.width),
      transposed_(kernel.transposed),
      depth_multiple_(kernel.parts > 0 ? amx_block : pack_depth_multiple * lane_bytes_ / element_bytes_) {}

std::int64_t Packer::panel_stride(std::int64_t rows) const {
  return padded_stride(round_up(rows, depth_multiple_) * element_bytes_ * width_);
}

std::int64_t Packer::bytes(std::int64_t rows, std::int64_t columns) const {
  return divide_up(columns, width_) * panel_stride(rows);
}

std::int64_t Packer::plain_stride(std::int64_t columns) const {
  return padded_stride(round_up(columns, width_) * element_bytes_);
}

void Packer::run(const Matrix& source, std::int64_t rows, std::int64_t columns, const Matrix& panels) const {
  const PackArgs args{.source = source.address,
                      .source_stride = transposed_ ? source.column_stride : source.row_stride,
                      .panels = panels.address,
                      .panel_stride = panels.column_stride,
                      .panel_row_stride = panels.row_stride,
                      .depth = rows,
                      .columns = columns};
  code_->as<PackFunction>()(&args);
}

Panels Packer::pack(const Matrix& source, std::int64_t rows, std::int64_t columns, Address memory) const {
  run(source, rows, columns, {memory, width_ * lane_bytes_, panel_stride(rows)});
  return panels_at(memory, rows);
}

void Packer::pack_share(const Matrix& source, std::int64_t rows, std::int64_t first, std::int64_t end,
                        Address memory) const {
  pack(source.from(0, first), rows, end - first, panels_at(memory, rows).from(0, first).address);
}

Panels Packer::panels_at(Address memory, std::int64_t rows) const {
  return {.address = memory, .stride = panel_stride(rows), .width = width_, .element_bytes = element_bytes_};
}

Matrix Packer::pack_plainly(const Matrix& source, std::int64_t rows, std::int64_t columns, Address memory) const {
  run(source, rows, columns, {memory, plain_stride(columns), width_ * element_bytes_});
  return {memory, plain_stride(columns), element_bytes_};
}

Multiplier::Multiplier(KernelBatch& kernels, const MatmulEngine& engine, DType dtype, std::int64_t columns,
                       bool packed_a)
    : code_(request(kernels, engine.tile(columns))),
      tile_rows_(engine.tile_rows),
      lane_bytes_(size_of(engine.sums)),
      products_(engine.products) {
  if (packed_a || (!engine.is_amx() && dtype == engine.factors)) return;
  PackKernel conversion = engine.is_amx() ? engine.pack_a(dtype) : engine.pack_b(dtype, columns, false);
  conversion.transposed = engine.is_amx();
  convert_.emplace(kernels, conversion);
}

std::int64_t Multiplier::copy_bytes(std::int64_t rows, std::int64_t depth) const {
  if (!convert_) return 0;
  return products_ > 0 ? convert_->bytes(depth, rows) : rows * convert_->plain_stride(depth);
}

Strips Multiplier::strips_of(const Matrix& a, std::int64_t rows, std::int64_t depth, Address memory,
                             bool is_there) const {
  if (!convert_) return {a, tile_rows_ * a.row_stride};
  if (products_ > 0) {
    if (!is_there) convert_->pack(a.transposed(), depth, rows, memory);
    return convert_->panels_at(memory, depth).as_strips(lane_bytes_);
  }
  if (!is_there) convert_->pack_plainly(a, rows, depth, memory);
  return {{memory, convert_->plain_stride(depth), lane_bytes_}, tile_rows_ * convert_->plain_stride(depth)};
}

void Multiplier::multiply(const Matrix& a, const Panels& b, const Matrix& c, const Sizes& sizes, bool accumulate,
                          std::span<const Address> ahead) const {
  Address memory = 0;
  if (convert_) {
    thread_local Scratch scratch;
    memory = address_of(scratch.reserve(copy_bytes(sizes.rows, sizes.depth)));
  }
  multiply(strips_of(a, sizes.rows, sizes.depth, memory), b, c, sizes, accumulate, ahead);
}

void Multiplier::multiply(const Strips& a, const Panels& b, const Matrix& c, const Sizes& sizes, bool accumulate,
                          std::span<const Address> ahead) const {
  TileArgs args{.a = a.first.address,
                .a_row_stride = a.first.row_stride,
                .a_depth_stride = a.first.column_stride,
                .a_strip_stride = a.stride,
                .panels = b.address,
                .panel_stride = b.stride,
                .c = c.address,
                .c_row_stride = c.row_stride,
                .rows = sizes.rows,
                .columns = sizes.columns,
                .depth = sizes.depth,
                .accumulate = accumulate ? 1 : 0};
  if (!ahead.empty()) {
    args.ahead = address_of(ahead.data());
    args.ahead_end = address_of(ahead.data() + ahead.size());
    if (products_ > 0) {
      const std::int64_t rounds =
          divide_up(sizes.rows, amx_block) * divide_up(sizes.columns, amx_block) * divide_up(sizes.depth, amx_block);
      // A round of one product takes 64 cycles, in which no more than one piece can arrive.
      args.ahead_period =
          std::min<std::int64_t>(products_, divide_up(std::ssize(ahead), std::max<std::int64_t>(rounds, 1)));
    } else {
      const std::int64_t rounds = sizes.rows / tile_rows_ * (sizes.columns / b.width) *
                                  divide_up(sizes.depth * b.element_bytes, tile_unroll * lane_bytes_);
      args.ahead_period = std::max<std::int64_t>(1, rounds / std::ssize(ahead));
    }
  }
  code_->as<TileFunction>()(&args);
}

}  // namespace warmfuse::exec::cpu
