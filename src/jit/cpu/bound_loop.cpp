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
    : code_(context.kernels.request(loop.kernel)), dims_(loop.dims), stashes_(stage(loop.kernel).stash_count) {
  if (loop.bindings.size() > std::tuple_size_v<Args>) internal_error("a kernel has {} operands", loop.bindings.size());
  for (std::size_t i = 0; i < loop.bindings.size(); ++i) {
    const codegen::Binding& binding = loop.bindings[i];
    const std::int64_t element = size_of(loop.kernel.operands[i].dtype);
    operands_.push_back(
        {.place = binding.position ? Place{zero_slot, binding.layout.offset} : context.place_of(binding.layout),
         .strides = in_bytes(binding.layout.strides, element),
         .index_stride = binding.index_stride * element,
         .streams = !binding.position && binding.index_stride == 0 && binding.layout.strides.back() == 1 &&
                    binding.layout.strides[dims_.size() - 2] != 0});
  }
}

void BoundLoop::locate(Frame frame, std::int64_t row, std::int64_t column, Args& args) const {
  const int last = dims_.size() - 1;
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const auto& [place, strides, index_stride, streams] = operands_[i];
    args[i] = {.address = place.in(frame) + offset_of(row, dims_, strides, last) + column * strides[last],
               .row_stride = strides[last - 1],
               .column_stride = strides[last],
               .index_stride = index_stride};
  }
}

void BoundLoop::prefetch(const Args& args, std::int64_t rows, std::int64_t columns) const {
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    if (!operands_[i].streams) continue;
    for (std::int64_t row = 0; row < rows; ++row) {
      const Address first = args[i].address + row * args[i].row_stride;
      for (Address line = first; line < first + columns * args[i].column_stride; line += 64) {
        __builtin_prefetch(pointer_to<const void>(line), 0, 2);
      }
    }
  }
}

void BoundLoop::run(const Args& args, std::int64_t rows, std::int64_t columns) const {
  thread_local Scratch stash;
  void* const scratch = stashes_ == 0 ? nullptr : stash.reserve(stashes_ * codegen::cpu::stash_bytes(columns));
  code_->as<codegen::cpu::LoopFunction>()(args.data(), rows, columns, scratch);
}

}  // namespace warmfuse::exec::cpu
