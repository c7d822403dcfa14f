#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/cpu/amx.h"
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
        rows_(kernel.rows),
        width_(kernel.width),
        vector_bytes_(target.vector_bytes),
        lanes_(static_cast<int>(vector_bytes_ / size_of(dtype_))),
        vectors_(width_ / lanes_) {}

  void run() {
    const auto strip = [&](Value* row, const Values& carried) {
      row_ = row;
      // Rows past the last repeat it, and are never stored.
      Value* const last_row = emit_.CreateSub(rows_left(), emit_.index(1));
      Value* const a_row_stride = emit_.integer_field(offsetof(TileArgs, a_row_stride));
      for (int i = 0; i < rows_; ++i) {
        a_rows_.push_back(emit_.advance(carried[0], emit_.min_index(emit_.index(i), last_row), a_row_stride));
      }
      const Values after = emit_.loop(emit_.index(0), emit_.integer_field(offsetof(TileArgs, columns)), width_,
                                      {emit_.pointer_field(offsetof(TileArgs, panels)), carried[1], carried[2]},
                                      [&](Value* column, const Values& at) { return tile(column, at); });
      return Values{emit_.CreatePtrAdd(carried[0], emit_.integer_field(offsetof(TileArgs, a_strip_stride))), after[1],
                    after[2]};
    };
    emit_.loop(emit_.index(0), emit_.integer_field(offsetof(TileArgs, rows)), rows_,
               {emit_.pointer_field(offsetof(TileArgs, a)), emit_.integer_field(offsetof(TileArgs, ahead_period)),
                emit_.integer_field(offsetof(TileArgs, ahead))},
               strip);
    emit_.CreateRetVoid();
  }

 private:
  struct Extent {
    int rows;
    int vectors;
  };

  /// What the inner loop carries, after the accumulators, counted from the end.
  static Value*& a_offset(Values& state) { return state[state.size() - 4]; }
  static Value*& b_row(Values& state) { return state[state.size() - 3]; }
  static Value*& wait(Values& state) { return state[state.size() - 2]; }
  static Value*& ahead(Values& state) { return state.back(); }

  Value* rows_left() { return emit_.CreateSub(emit_.integer_field(offsetof(TileArgs, rows)), row_); }

  /// `at` is the panel, the wait and the next address to fetch; it returns them as they are afterwards.
  Values tile(Value* column, const Values& at) {
    Values start(static_cast<std::size_t>(rows_) * vectors_, emit_.constant(0, dtype_, lanes_));
    start.insert(start.end(), {emit_.index(0), at[0], at[1], at[2]});
    Values sums =
        multiply_rows(start, emit_.CreateSub(emit_.integer_field(offsetof(TileArgs, columns)), column), rows_);
    write_tile(sums, column);
    return {emit_.CreatePtrAdd(at[0], emit_.integer_field(offsetof(TileArgs, panel_stride))), wait(sums), ahead(sums)};
  }

  // At the edges of C, smaller tiles leave out the rows or the vectors that would not be stored.
  Values multiply_rows(const Values& start, Value* columns_left, int most) {
    const auto all = [&] {
      return most == rows_ ? multiply_vectors(start, columns_left, vectors_) : multiply(start, {most, vectors_});
    };
    if (most <= 2) return all();
    return emit_.branch(emit_.CreateICmpSGT(rows_left(), emit_.index(most - 2)), all,
                        [&] { return multiply_rows(start, columns_left, most - 2); });
  }
  Values multiply_vectors(const Values& start, Value* columns_left, int most) {
    const auto all = [&] { return multiply(start, {rows_, most}); };
    if (most == 1) return all();
    return emit_.branch(emit_.CreateICmpSGT(columns_left, emit_.index(std::int64_t{most - 1} * lanes_)), all,
                        [&] { return multiply_vectors(start, columns_left, most - 1); });
  }

  /// Read afresh at each use, so that nothing of C holds a register during the inner loop.
  Values c_rows(Value* column) {
    Value* const stride = emit_.integer_field(offsetof(TileArgs, c_row_stride));
    Value* const first = emit_.advance(emit_.pointer_field(offsetof(TileArgs, c)), row_, stride);
    Values rows{emit_.advance(first, column, emit_.index(size_of(dtype_)))};
    while (std::ssize(rows) < rows_) rows.push_back(emit_.CreatePtrAdd(rows.back(), stride));
    return rows;
  }

  /// The wait starts at the period and counts down. With a period of 0, or at the list's end, it never comes to 0.
  void fetch_ahead(Values& state) {
    Value* const left = emit_.CreateSub(wait(state), emit_.index(1));
    const auto fetch = [&] {
      Value* const first = emit_.CreateLoad(emit_.getPtrTy(), emit_.CreateIntToPtr(ahead(state), emit_.getPtrTy()));
      for (std::int64_t line = 0; line < ahead_bytes; line += 64) emit_.prefetch(emit_.advance(first, line), false);
      Value* const next = emit_.CreateAdd(ahead(state), emit_.index(sizeof(Address)));
      Value* const more = emit_.CreateICmpSLT(next, emit_.integer_field(offsetof(TileArgs, ahead_end)));
      return Values{emit_.CreateSelect(more, emit_.integer_field(offsetof(TileArgs, ahead_period)), emit_.index(0)),
                    next};
    };
    const Values after = emit_.branch(emit_.CreateIsNull(left), fetch, [&] { return Values{left, ahead(state)}; });
    wait(state) = after[0];
    ahead(state) = after[1];
  }

  Values multiply(Values state, Extent extent) {
    Value* const elements = emit_.integer_field(offsetof(TileArgs, depth));
    Value* const depth = emit_.CreateLShr(elements, paired_ ? 1 : 0);
    Value* const a_stride = emit_.CreateShl(emit_.integer_field(offsetof(TileArgs, a_depth_stride)), paired_ ? 1 : 0);
    const std::int64_t b_stride = width_ * size_of(dtype_);
    const auto steps = [&](int count) {
      return [&, count](Value*, Values next) {
        if (count > 1) fetch_ahead(next);
        for (int step = 0; step < count; ++step) {
          accumulate(next, extent, emit_.advance(b_row(next), step * b_stride), false);
          // Freezing hides the recurrence from strength reduction, which would give each row of each step a
          // pointer of its own and spill most of them.
          a_offset(next) = emit_.CreateFreeze(emit_.CreateAdd(a_offset(next), a_stride));
        }
        b_row(next) = emit_.advance(b_row(next), count * b_stride);
        return next;
      };
    };
    // The smaller tiles are not worth the time to compile them unrolled.
    const bool whole = extent.rows == rows_ && extent.vectors == vectors_;
    Value* const unrolled = whole ? emit_.CreateAnd(depth, emit_.index(-tile_unroll)) : emit_.index(0);
    if (whole) state = emit_.loop(emit_.index(0), unrolled, tile_unroll, state, steps(tile_unroll));
    state = emit_.loop(unrolled, depth, 1, state, steps(1));
    if (!paired_) return state;
    const auto half_step = [&] {
      Values sums = state;
      accumulate(sums, extent, b_row(sums), true);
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

  void accumulate(Values& sums, Extent extent, Value* b_start, bool lone) {
    Values b;
    for (int v = 0; v < extent.vectors; ++v)
      b.push_back(emit_.load(paired_ ? DType::Int32 : dtype_, lanes_, emit_.advance(b_start, v * vector_bytes_)));
    for (int row = 0; row < extent.rows; ++row) {
      Value* const a = emit_.widen(load_a(emit_.CreatePtrAdd(a_rows_[row], a_offset(sums)), lone), lanes_);
      for (int v = 0; v < extent.vectors; ++v) {
        Value*& sum = sums[row * vectors_ + v];
        sum = paired_ ? emit_pair_dot(emit_, target_, sum, a, b[v])
                      : emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {a->getType()}, {a, b[v], sum});
      }
    }
  }

  void write_tile(const Values& sums, Value* column) {
    const Values rows = c_rows(column);
    Value* const row_count = rows_left();
    Value* const left =
        emit_.min_index(emit_.CreateSub(emit_.integer_field(offsetof(TileArgs, columns)), column), emit_.index(width_));
    Value* const adds = emit_.CreateIsNotNull(emit_.integer_field(offsetof(TileArgs, accumulate)));

    const auto write = [&](bool add, bool masked) {
      for (int row = 0; row < rows_; ++row) {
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
    if (target_.has_avx512()) {  // Its masks cost nothing, and this halves the code.
      either(true);
      return;
    }
    emit_.branch(
        emit_.CreateICmpEQ(left, emit_.index(width_)), [&] { return either(false); }, [&] { return either(true); });
  }

  Emitter emit_;
  const Target& target_;
  bool paired_;
  DType dtype_;  ///< Of the sums.
  int rows_;
  int width_;
  std::int64_t vector_bytes_;
  int lanes_;
  int vectors_;
  Value* row_ = nullptr;  ///< The first of the strip.
  Values a_rows_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const TileKernel& kernel, const Target& target) {
  if (kernel.parts > 0) return amx::emit_tile(module, kernel, target);
  TileEmitter(module, kernel, target).run();
}

}  // namespace warmfuse::codegen::cpu
