#include "jit/cpu/tiles.h"

#include <algorithm>

#include "jit/cpu/bound_loop.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {

using namespace codegen::cpu;

Stack::Stack(const Context& context, const ir::Layout& layout, const Shape& shape)
    : place_(context.place_of(layout)),
      shape_(shape),
      strides_(in_bytes(layout.strides, size_of(context.program[layout.base].dtype))) {}

Stack::Stack(const Context& context, ir::Id id)
    : Stack(context, context.schedule.placement.layout(id), context.program[id].shape) {}

Matrix Stack::at(Frame frame, std::int64_t batch) const {
  const int rank = shape_.size();
  return {place_.in(frame) + offset_of(batch, shape_, strides_, rank - 2), strides_[rank - 2], strides_[rank - 1]};
}

Packer::Packer(KernelBatch& kernels, DType dtype, int width, bool transposed)
    : code_(kernels.request(PackKernel{dtype, width, transposed})),
      element_bytes_(size_of(dtype)),
      width_(width),
      transposed_(transposed) {}

std::int64_t Packer::panel_stride(std::int64_t rows) const {
  return padded_stride(round_up(rows, pack_depth_multiple) * width_ * element_bytes_);
}

std::int64_t Packer::bytes(std::int64_t rows, std::int64_t columns) const {
  return divide_up(columns, width_) * panel_stride(rows);
}

Panels Packer::pack(const Matrix& source, std::int64_t rows, std::int64_t columns, Address memory) const {
  const PackArgs args{.source = source.address,
                      .source_stride = transposed_ ? source.column_stride : source.row_stride,
                      .panels = memory,
                      .panel_stride = panel_stride(rows),
                      .depth = rows,
                      .columns = columns};
  code_->as<PackFunction>()(&args);
  return {.address = memory, .stride = args.panel_stride, .width = width_, .element_bytes = element_bytes_};
}

Multiplier::Multiplier(KernelBatch& kernels, DType dtype, int width)
    : code_(kernels.request(TileKernel{dtype, width})) {}

void Multiplier::multiply(const Matrix& a, const Panels& b, const Matrix& c, const Sizes& sizes,
                          bool accumulate) const {
  for (std::int64_t row = 0; row < sizes.rows; row += tile_rows) {
    const TileArgs args{.a = a.from(row, 0).address,
                        .a_row_stride = a.row_stride,
                        .a_depth_stride = a.column_stride,
                        .panels = b.address,
                        .panel_stride = b.stride,
                        .c = c.from(row, 0).address,
                        .c_row_stride = c.row_stride,
                        .rows = std::min<std::int64_t>(tile_rows, sizes.rows - row),
                        .columns = sizes.columns,
                        .depth = sizes.depth,
                        .accumulate = accumulate ? 1 : 0};
    code_->as<TileFunction>()(&args);
  }
}

}  // namespace warmfuse::exec::cpu
