#include "jit/cpu/folds.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "jit/cpu/dispatch.h"
#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "support/arithmetic.h"

namespace warmfuse::exec::cpu {
namespace {

constexpr std::int64_t combine_width = 256;

/// Combines `count` rows of up to `combine_width` elements.
template <class T>
void combine(ir::Op op, Address first, std::int64_t stride, std::int64_t count, std::int64_t width, T* result) {
  const auto row = [&](std::int64_t i) { return pointer_to<const T>(first + i * stride); };
  if (op == ir::Op::Add) {
    std::array<Accumulator<T>, combine_width> sums;
    std::fill_n(sums.begin(), width, 0);
    for (std::int64_t i = 0; i < count; ++i) {
      for (std::int64_t j = 0; j < width; ++j) sums[j] += static_cast<Accumulator<T>>(row(i)[j]);
    }
    for (std::int64_t j = 0; j < width; ++j) result[j] = static_cast<T>(sums[j]);
    return;
  }
  std::copy_n(row(0), width, result);
  for (std::int64_t i = 1; i < count; ++i) {
    for (std::int64_t j = 0; j < width; ++j) {
      const T value = row(i)[j];
      if (std::isnan(value) || (op == ir::Op::Maximum ? value > result[j] : value < result[j])) result[j] = value;
    }
  }
}

}  // namespace

Folds::Folds(const Context& context, const codegen::Loop& loop, const Grid& grid)
    : grid_(grid), columns_(loop.dims.back()) {
  for (const codegen::Store& store : loop.kernel.stores) {
    const codegen::Binding& binding = loop.bindings[store.operand];
    if (!binding.folded) continue;
    Fold fold{.operand = store.operand,
              .op = store.op,
              .dtype = loop.kernel.operands[store.operand].dtype,
              .result = context.place_of(binding.layout),
              .total = !is_per_element(loop.kernel, store),
              .offset = bytes_};
    const std::int64_t count = grid.spans * grid.blocks * (fold.total ? grid.chunks : 1);
    // Whole cache lines, so that two threads never write to the same one.
    if (count > (fold.total ? 1 : grid.spans))
      fold.stride = round_up((fold.total ? 1 : columns_) * size_of(fold.dtype), 64);
    bytes_ += count * fold.stride;
    folds_.push_back(fold);
  }
}

Address Folds::reserve() const {
  thread_local Scratch scratch;
  return bytes_ == 0 ? 0 : address_of(scratch.reserve(bytes_));
}

Address Folds::address_of_cell(Frame frame, Address partials, const Fold& fold, const Cell& cell) const {
  if (fold.stride == 0) return fold.result.in(frame) + (cell.block * columns_ + cell.column) * size_of(fold.dtype);
  if (fold.total) return partials + fold.offset + (cell.block * grid_.chunks + cell.chunk) * fold.stride;
  return partials + fold.offset + cell.block * fold.stride + cell.column * size_of(fold.dtype);
}

void Folds::start(Frame frame, Address partials, const Cell& cell) const {
  for (const Fold& fold : folds_) {
    with_wide_type(fold.dtype, [&]<class T>(T identity) {
      store_element(&identity, fold.dtype, codegen::identity_of(fold.op, fold.dtype));
      std::fill_n(pointer_to<T>(address_of_cell(frame, partials, fold, cell)), fold.total ? 1 : cell.columns, identity);
    });
  }
}

void Folds::aim(Frame frame, Address partials, const Cell& cell, BoundLoop::Args& args) const {
  for (const Fold& fold : folds_) args[fold.operand].address = address_of_cell(frame, partials, fold, cell);
}

void Folds::finish(Frame frame, Address partials) const {
  for (const Fold& fold : folds_) {
    if (fold.stride == 0) continue;
    const std::int64_t width = fold.total ? 1 : columns_;
    const std::int64_t count = fold.total ? grid_.spans * grid_.blocks * grid_.chunks : grid_.blocks;
    const std::int64_t pieces = divide_up(width, combine_width);
    with_wide_type(fold.dtype, [&]<class T>(T) {
      parallel_for(pieces * (fold.total ? 1 : grid_.spans), [&](std::int64_t task) {
        const std::int64_t span = task / pieces;
        const std::int64_t column = task % pieces * combine_width;
        combine(fold.op, partials + fold.offset + span * count * fold.stride + column * size_of(fold.dtype),
                fold.stride, count, std::min(combine_width, width - column),
                pointer_to<T>(fold.result.in(frame)) + span * width + column);
      });
    });
  }
}

void add_in_place(DType dtype, Address to, Address from, std::int64_t count) {
  with_wide_type(dtype, [&]<class T>(T) {
    std::transform(pointer_to<T>(to), pointer_to<T>(to) + count, pointer_to<const T>(from), pointer_to<T>(to),
                   std::plus());
  });
}

}  // namespace warmfuse::exec::cpu
