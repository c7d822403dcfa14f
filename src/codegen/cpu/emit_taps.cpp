#include <llvm/IR/Module.h>

#include <algorithm>
#include <cstddef>

#include "codegen/cpu/emitter.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

// The pixels that a vector of channels goes through before the next has its turn. More would load the weights less
// often, and read memory further out of order.
constexpr std::int64_t tap_block = 16;

class TapEmitter {
 public:
  TapEmitter(llvm::Module& module, const TapKernel& kernel, const Target& target)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        kernel_(kernel),
        element_bytes_(size_of(kernel.dtype)),
        lanes_(std::max(static_cast<int>(target.vector_bytes / element_bytes_), kernel.group)) {}

  void run() {
    Value* const pixels = emit_.integer_field(offsetof(TapArgs, pixels));
    emit_.repeat(emit_.index(0), pixels, emit_.index(tap_block), {}, [&](Value* first, const Values&) {
      Value* const count = emit_.min_index(emit_.CreateSub(pixels, first), emit_.index(tap_block));
      return emit_.sweep(emit_.index(0), emit_.integer_field(offsetof(TapArgs, channels)), lanes_, {},
                         [&](Value* channel, Value* mask, const Values&) {
                           emit_block(first, count, emit_.CreateMul(channel, emit_.index(element_bytes_)), mask);
                           return Values();
                         });
    });
    emit_.CreateRetVoid();
  }

 private:
  bool is_for_weights() const { return kernel_.form == TapKernel::Form::AddsToWeights; }
  Value* load(Value* address, Value* mask) { return emit_.load(kernel_.dtype, lanes_, address, mask); }
  Value* multiply_add(Value* a, Value* b, Value* sum) {
    return emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {sum->getType()}, {a, b, sum});
  }
  /// Each lane gets the channel of its group that it meets in a row of the weights.
  Value* partners(Value* channels, int row) {
    std::vector<int> picks(static_cast<std::size_t>(lanes_));
    for (int lane = 0; lane < lanes_; ++lane) picks[lane] = lane ^ row;
    return row == 0 ? channels : emit_.CreateShuffleVector(channels, picks);
  }

  Value* address_of_weights(int row, Value* offset) {
    Value* const first = emit_.CreatePtrAdd(emit_.pointer_field(offsetof(TapArgs, weights)), offset);
    return emit_.advance(first, emit_.integer_field(offsetof(TapArgs, channels)), emit_.index(row * element_bytes_));
  }

  /// One vector of channels, `offset` bytes into each pixel.
  void emit_block(Value* first, Value* count, Value* offset, Value* mask) {
    const int rows = kernel_.taps * kernel_.group;
    Values weights;
    for (int row = 0; row < rows; ++row) weights.push_back(load(address_of_weights(row, offset), mask));
    Values sources;
    for (int tap = 0; tap < kernel_.taps; ++tap)
      sources.push_back(emit_.pointer_field(offsetof(TapArgs, sources) + (tap * sizeof(Address))));
    Value* const source_stride = emit_.integer_field(offsetof(TapArgs, source_stride));
    Value* const target_stride = emit_.integer_field(offsetof(TapArgs, target_stride));
    Value* const target = emit_.CreatePtrAdd(emit_.pointer_field(offsetof(TapArgs, target)), offset);

    // What goes from pixel to pixel: the sums, if it makes any, then the place in the target, and that in each source.
    Values carried = is_for_weights() ? weights : Values();
    carried.push_back(emit_.advance(target, first, target_stride));
    carried.push_back(emit_.CreateAdd(emit_.CreateMul(first, source_stride), offset));
    carried = emit_.repeat(emit_.index(0), count, emit_.index(1), carried, [&](Value*, Values next) {
      Value*& pixel = next[next.size() - 2];
      Value*& along = next.back();
      // For the next block. The last tap is the first to come to a pixel of the source.
      Value* const newest = emit_.CreatePtrAdd(sources.back(), along);
      emit_.prefetch(emit_.advance(newest, source_stride, emit_.index(tap_block)), false);
      emit_.prefetch(emit_.advance(pixel, target_stride, emit_.index(tap_block)), false);
      Value* total =
          kernel_.form == TapKernel::Form::SetsTarget ? emit_.constant(0, kernel_.dtype, lanes_) : load(pixel, mask);
      for (int tap = 0; tap < kernel_.taps; ++tap) {
        Value* const channels = load(emit_.CreatePtrAdd(sources[tap], along), mask);
        for (int within = 0, row = tap * kernel_.group; within < kernel_.group; ++within, ++row) {
          if (is_for_weights()) {
            next[row] = multiply_add(partners(channels, within), total, next[row]);
          } else {
            total = multiply_add(partners(channels, within), weights[row], total);
          }
        }
      }
      if (!is_for_weights()) emit_.store(kernel_.dtype, total, pixel, mask);
      pixel = emit_.CreatePtrAdd(pixel, target_stride);
      along = emit_.CreateAdd(along, source_stride);
      return next;
    });
    for (int row = 0; is_for_weights() && row < rows; ++row)
      emit_.store(kernel_.dtype, carried[row], address_of_weights(row, offset), mask);
  }

  Emitter emit_;
  TapKernel kernel_;
  std::int64_t element_bytes_;
  int lanes_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const TapKernel& kernel, const Target& target) {
  TapEmitter(module, kernel, target).run();
}

}  // namespace warmfuse::codegen::cpu
