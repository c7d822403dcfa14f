#include "jit/cpu/bound_loop.h"

#include "jit/memory.h"
#include "support/error.h"

namespace warmfuse::exec::cpu {

Shape in_bytes(Shape strides, std::int64_t element_bytes) {
  for (std::int64_t& stride : strides) stride *= element_bytes;
  return strides;
}

std::int64_t offset_of(std::int64_t index, const Shape& dims, const Shape& strides, int rank) {
  std::int64_t offset = 0;
  for (int i = rank - 1; i > 0; --i) {
    offset += index % dims[i] * strides[i];
    index /= dims[i];
  }
  return rank > 0 ? offset + index * strides[0] : 0;
}

BoundLoop::BoundLoop(const Context& context, const codegen::Loop& loop)
    : code_(request(context.kernels, loop.kernel)), dims_(loop.dims), stashes_(stage(loop.kernel).stash_count) {
  if (loop.bindings.size() > std::tuple_size_v<Args>) internal_error("a kernel has {} operands", loop.bindings.size());
  operands_.reserve(loop.bindings.size());
  for (std::size_t i = 0; i < loop.bindings.size(); ++i) {
    const codegen::Binding& binding = loop.bindings[i];
    const std::int64_t element = size_of(loop.kernel.operands[i].dtype);
    const bool far = context.may_be_far(binding.layout);
    const Place place = binding.position ? Place{zero_slot, binding.layout.offset} : context.place_of(binding.layout);
    const Shape strides = in_bytes(binding.layout.strides, element);
    const codegen::cpu::OperandArgs args{.address = place.offset,
                                         .row_stride = strides[dims_.size() - 2],
                                         .column_stride = strides.back(),
                                         .index_stride = binding.index_stride * element};
    const bool has_rows = args.index_stride == 0 && args.column_stride == element && args.row_stride != 0;
    operands_.push_back({.args = args, .slot = place.slot, .streams = far && has_rows});
    if (dims_.size() > 2) strides_.push_back(strides);
  }
}

inline Address BoundLoop::offset_of_row(std::size_t operand, std::int64_t row) const {
  return dims_.size() == 2 ? row * operands_[operand].args.row_stride
                           : offset_of(row, dims_, strides_[operand], dims_.size() - 1);
}

void BoundLoop::locate(Frame frame, std::int64_t row, std::int64_t column, Args& args) const {
  auto* next = args.data();
  for (const Operand& operand : operands_) {
    *next = operand.args;
    next++->address += frame[operand.slot];
  }
  if (row == 0 && column == 0) return;
  for (std::size_t i = 0; i < operands_.size(); ++i)
    args[i].address += offset_of_row(i, row) + column * operands_[i].args.column_stride;
}

void BoundLoop::announce(Frame frame, std::int64_t row, std::int64_t rows, std::int64_t column, std::int64_t columns,
                         Regions& regions) const {
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const auto& [first, slot, streams] = operands_[i];
    if (!streams) continue;
    regions.add({.address = frame[slot] + first.address + offset_of_row(i, row) + column * first.column_stride,
                 .stride = first.row_stride,
                 .rows = rows,
                 .bytes = columns * first.column_stride,
                 .picks = nullptr});
  }
}

void BoundLoop::run(const Args& args, std::int64_t rows, std::int64_t columns) const {
  thread_local Scratch stash;
  void* const scratch = stashes_ == 0 ? nullptr : stash.reserve(stashes_ * codegen::cpu::stash_bytes(columns));
  code_->as<codegen::cpu::LoopFunction>()(args.data(), rows, columns, scratch);
}

}  // namespace warmfuse::exec::cpu
