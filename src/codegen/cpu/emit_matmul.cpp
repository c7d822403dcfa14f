#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/cpu/emitter.h"
#include "ir/builder.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

class TileEmitter {
 public:
  TileEmitter(llvm::Module& module, const TileKernel& kernel, const Target& target)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        target_(target),
        paired_(kernel.dtype == DType::BFloat16),
        dtype_(ir::widened(kernel.dtype)),
        width_(kernel.width),
        vector_bytes_(target.vector_bytes),
        lanes_(static_cast<int>(vector_bytes_ / size_of(dtype_))),
        vectors_(width_ / lanes_) {}

  void run() {
    // Rows past the last repeat it, and are never stored.
    Value* const last_row = emit_.CreateSub(emit_.integer_field(offsetof(TileArgs, rows)), emit_.index(1));
    Value* const a = emit_.pointer_field(offsetof(TileArgs, a));
    Value* const a_row_stride = emit_.integer_field(offsetof(TileArgs, a_row_stride));
    for (int row = 0; row < tile_rows; ++row) {
      a_rows_.push_back(emit_.advance(a, emit_.min_index(emit_.index(row), last_row), a_row_stride));
    }
    emit_.loop(emit_.index(0), emit_.integer_field(offsetof(TileArgs, columns)), width_,
               {emit_.pointer_field(offsetof(TileArgs, panels))}, [&](Value* column, const Values& panel) {
                 for (Value* const row : c_rows(column)) emit_.prefetch(row);
                 write_tile(multiply(panel[0]), column);
                 return Values{emit_.CreatePtrAdd(panel[0], emit_.integer_field(offsetof(TileArgs, panel_stride)))};
               });
    emit_.CreateRetVoid();
  }

 private:
  /// Read afresh at each use, so that nothing of C holds a register during the inner loop.
  Values c_rows(Value* column) {
    Value* const stride = emit_.integer_field(offsetof(TileArgs, c_row_stride));
    Values rows{emit_.advance(emit_.pointer_field(offsetof(TileArgs, c)), column, emit_.index(size_of(dtype_)))};
    while (std::ssize(rows) < tile_rows) rows.push_back(emit_.CreatePtrAdd(rows.back(), stride));
    return rows;
  }

  Values multiply(Value* panel) {
    constexpr int unroll = 4;
    Value* const elements = emit_.integer_field(offsetof(TileArgs, depth));
    Value* const depth = emit_.CreateLShr(elements, paired_ ? 1 : 0);
    Value* const a_stride = emit_.CreateShl(emit_.integer_field(offsetof(TileArgs, a_depth_stride)), paired_ ? 1 : 0);
    const std::int64_t b_stride = width_ * size_of(dtype_);
    // Carried: the accumulators, the offset into A's rows, and the row of the panel.
    const auto steps = [&](int count) {
      return [&, count](Value*, Values state) {
        Value*& a_offset = state[state.size() - 2];
        for (int step = 0; step < count; ++step) {
          accumulate(state, a_offset, emit_.advance(state.back(), step * b_stride), false);
          // Freezing hides the recurrence from strength reduction, which would give each row of each step a
          // pointer of its own and spill most of them.
          a_offset = emit_.CreateFreeze(emit_.CreateAdd(a_offset, a_stride));
        }
        state.back() = emit_.advance(state.back(), count * b_stride);
        return state;
      };
    };
    Values state(static_cast<std::size_t>(tile_rows) * vectors_, emit_.constant(0, dtype_, lanes_));
    state.insert(state.end(), {emit_.index(0), panel});
    Value* const unrolled = emit_.CreateAnd(depth, emit_.index(-unroll));
    state = emit_.loop(emit_.index(0), unrolled, unroll, state, steps(unroll));
    state = emit_.loop(unrolled, depth, 1, state, steps(1));
    if (!paired_) return state;
    const auto half_step = [&] {
      Values sums = state;
      accumulate(sums, state[state.size() - 2], state.back(), true);
      return sums;
    };
    return emit_.branch(emit_.CreateIsNotNull(emit_.CreateAnd(elements, 1)), half_step, [&] { return state; });
  }

  /// One element of A, or a pair. A `lone` one is the last of an odd depth, and what follows it is not read.
  Value* load_a(Value* address, bool lone) {
    if (!paired_) return emit_.load(dtype_, 1, address);
    Value* const stored = emit_.load_stored(DType::BFloat16, lone ? 1 : 2, address);
    llvm::Type* const pair = emit_.vector_type(DType::Int32, 1);
    return lone ? emit_.CreateZExt(stored, pair) : emit_.CreateBitCast(stored, pair);
  }

  void accumulate(Values& sums, Value* a_offset, Value* b_row, bool lone) {
    Values b;
    for (int v = 0; v < vectors_; ++v)
      b.push_back(emit_.load(paired_ ? DType::Int32 : dtype_, lanes_, emit_.advance(b_row, v * vector_bytes_)));
    for (int row = 0; row < tile_rows; ++row) {
      Value* const a = emit_.widen(load_a(emit_.CreatePtrAdd(a_rows_[row], a_offset), lone), lanes_);
      for (int v = 0; v < vectors_; ++v) {
        Value*& sum = sums[row * vectors_ + v];
        sum = paired_ ? emit_pair_dot(emit_, target_, sum, a, b[v])
                      : emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {a->getType()}, {a, b[v], sum});
      }
    }
  }

  void write_tile(const Values& sums, Value* column) {
    const Values rows = c_rows(column);
    Value* const row_count = emit_.integer_field(offsetof(TileArgs, rows));
    Value* const left =
        emit_.min_index(emit_.CreateSub(emit_.integer_field(offsetof(TileArgs, columns)), column), emit_.index(width_));
    Value* const adds = emit_.CreateIsNotNull(emit_.integer_field(offsetof(TileArgs, accumulate)));

    const auto write = [&](bool add, bool masked) {
      for (int row = 0; row < tile_rows; ++row) {
        const auto write_row = [&] {
          for (int v = 0; v < vectors_; ++v) {
            Value* const mask =
                masked ? emit_.first_lanes(emit_.CreateSub(left, emit_.index(std::int64_t{v} * lanes_)), lanes_)
                       : nullptr;
            Value* const address = emit_.advance(rows[row], v * vector_bytes_);
            Value* const sum = sums[row * vectors_ + v];
            emit_.store(dtype_, add ? emit_.CreateFAdd(emit_.load(dtype_, lanes_, address, mask), sum) : sum, address,
                        mask);
          }
          return Values();
        };
        emit_.branch(emit_.CreateICmpSGT(row_count, emit_.index(row)), write_row, [] { return Values(); });
      }
      return Values();
    };
    const auto either = [&](bool masked) {
      return emit_.branch(adds, [&] { return write(true, masked); }, [&] { return write(false, masked); });
    };
    emit_.branch(
        emit_.CreateICmpEQ(left, emit_.index(width_)), [&] { return either(false); }, [&] { return either(true); });
  }

  Emitter emit_;
  const Target& target_;
  bool paired_;
  DType dtype_;  ///< Of the sums.
  int width_;
  std::int64_t vector_bytes_;
  int lanes_;
  int vectors_;
  Values a_rows_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const TileKernel& kernel, const Target& target) {
  TileEmitter(module, kernel, target).run();
}

}  // namespace warmfuse::codegen::cpu
