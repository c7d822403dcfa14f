#include <llvm/IR/Module.h>

#include <algorithm>
#include <cstddef>

#include "codegen/cpu/emitter.h"
#include "ir/builder.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

constexpr int cache_line = 64;

class TileEmitter {
 public:
  TileEmitter(llvm::Module& module, const TileKernel& kernel, const Target& target)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        dtype_(kernel.dtype),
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
    Value* const depth = emit_.integer_field(offsetof(TileArgs, depth));
    Value* const a_stride = emit_.integer_field(offsetof(TileArgs, a_depth_stride));
    const std::int64_t b_stride = width_ * size_of(dtype_);
    // Carried: the accumulators, the offset into A's rows, and the row of the panel.
    const auto steps = [&](int count) {
      return [&, count](Value*, Values state) {
        Value*& a_offset = state[state.size() - 2];
        for (int step = 0; step < count; ++step) {
          accumulate(state, a_offset, emit_.advance(state.back(), step * b_stride));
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
    return emit_.loop(unrolled, depth, 1, state, steps(1));
  }

  void accumulate(Values& sums, Value* a_offset, Value* b_row) {
    Values b;
    for (int v = 0; v < vectors_; ++v) b.push_back(emit_.load(dtype_, lanes_, emit_.advance(b_row, v * vector_bytes_)));
    for (int row = 0; row < tile_rows; ++row) {
      Value* const a = emit_.widen(emit_.load(dtype_, 1, emit_.CreatePtrAdd(a_rows_[row], a_offset)), lanes_);
      for (int v = 0; v < vectors_; ++v) {
        Value*& sum = sums[row * vectors_ + v];
        sum = emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {a->getType()}, {a, b[v], sum});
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
  DType dtype_;
  int width_;
  std::int64_t vector_bytes_;
  int lanes_;
  int vectors_;
  Values a_rows_;
};

/// Transposes a square of vectors by swapping ever larger blocks across the diagonal.
void transpose(Emitter& emit, Values& rows) {
  const auto size = static_cast<int>(rows.size());
  for (int block = 1; block < size; block *= 2) {
    std::vector<int> upper;
    std::vector<int> lower;
    for (int lane = 0; lane < size; ++lane) {
      upper.push_back((lane & block) == 0 ? lane : size + lane - block);
      lower.push_back((lane & block) == 0 ? lane + block : size + lane);
    }
    for (int row = 0; row < size; ++row) {
      if ((row & block) != 0) continue;
      Value* const a = rows[row];
      Value* const b = rows[row + block];
      rows[row] = emit.CreateShuffleVector(a, b, upper);
      rows[row + block] = emit.CreateShuffleVector(a, b, lower);
    }
  }
}

class PackEmitter {
 public:
  PackEmitter(llvm::Module& module, const PackKernel& kernel)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        dtype_(kernel.dtype),
        width_(kernel.width),
        element_(emit_.index(size_of(dtype_))),
        panel_row_(emit_.integer_field(offsetof(PackArgs, panel_row_stride))),
        source_(emit_.pointer_field(offsetof(PackArgs, source))),
        source_stride_(emit_.integer_field(offsetof(PackArgs, source_stride))),
        panels_(emit_.pointer_field(offsetof(PackArgs, panels))),
        panel_stride_(emit_.integer_field(offsetof(PackArgs, panel_stride))),
        depth_(emit_.integer_field(offsetof(PackArgs, depth))),
        columns_(emit_.integer_field(offsetof(PackArgs, columns))) {}

  void copy_rows() {
    constexpr int rows_ahead = 6;  // A row is too short for the processor to see it as a stream.
    Value* const ahead = emit_.CreateMul(source_stride_, emit_.index(rows_ahead));
    emit_.loop(emit_.index(0), depth_, 1, [&](Value* k) {
      Value* const row = emit_.advance(source_, k, source_stride_);
      emit_.sweep(emit_.index(0), columns_, width_, {emit_.advance(panels_, k, panel_row_)},
                  [&](Value* column, Value* mask, const Values& panel) {
                    Value* const from = emit_.advance(row, column, element_);
                    for (std::int64_t line = 0; line < width_ * size_of(dtype_); line += cache_line) {
                      emit_.prefetch(emit_.advance(emit_.CreatePtrAdd(from, ahead), line));
                    }
                    emit_.store(ir::widened(dtype_), emit_.load(dtype_, width_, from, mask), panel[0]);
                    return Values{emit_.CreatePtrAdd(panel[0], panel_stride_)};
                  });
    });
    emit_.CreateRetVoid();
  }

  /// Columns past the last repeat it.
  void transpose_squares(int side) {
    Value* const last = emit_.CreateSub(columns_, emit_.index(1));
    Value* const ahead = emit_.CreateMul(source_stride_, emit_.index(side));
    Value* const padded = emit_.CreateAnd(emit_.CreateAdd(last, emit_.index(width_)), emit_.index(-width_));
    emit_.loop(emit_.index(0), padded, side, [&](Value* column) {
      Value* const panel = emit_.advance(panels_, emit_.CreateUDiv(column, emit_.index(width_)), panel_stride_);
      Value* const to = emit_.advance(panel, emit_.CreateURem(column, emit_.index(width_)),
                                      emit_.index(size_of(ir::widened(dtype_))));
      Values sources;
      for (int i = 0; i < side; ++i) {
        sources.push_back(
            emit_.advance(source_, emit_.min_index(emit_.CreateAdd(column, emit_.index(i)), last), source_stride_));
      }
      emit_.sweep(emit_.index(0), depth_, side, {}, [&](Value* k, Value* mask, const Values&) {
        Values square;
        for (Value* const source : sources) {
          Value* const from = emit_.advance(source, k, element_);
          emit_.prefetch(emit_.CreatePtrAdd(from, ahead));
          square.push_back(emit_.load(dtype_, side, from, mask));
        }
        transpose(emit_, square);
        Value* const first_row = emit_.advance(to, k, panel_row_);
        for (int i = 0; i < side; ++i)
          emit_.store(ir::widened(dtype_), square[i], emit_.advance(first_row, emit_.index(i), panel_row_));
        return Values();
      });
    });
    emit_.CreateRetVoid();
  }

 private:
  Emitter emit_;
  DType dtype_;
  int width_;
  Value* element_;
  Value* panel_row_;
  Value* source_;
  Value* source_stride_;
  Value* panels_;
  Value* panel_stride_;
  Value* depth_;
  Value* columns_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const TileKernel& kernel, const Target& target) {
  TileEmitter(module, kernel, target).run();
}

void emit_kernel(llvm::Module& module, const PackKernel& kernel, const Target& target) {
  PackEmitter emitter(module, kernel);
  if (kernel.transposed) {
    emitter.transpose_squares(
        std::min(pack_depth_multiple, static_cast<int>(target.vector_bytes / size_of(ir::widened(kernel.dtype)))));
  } else {
    emitter.copy_rows();
  }
}

}  // namespace warmfuse::codegen::cpu
