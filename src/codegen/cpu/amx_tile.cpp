#include <llvm/IR/Module.h>

#include <array>
#include <cstddef>
#include <span>

#include "codegen/cpu/amx.h"

namespace warmfuse::codegen::cpu::amx {
namespace {

using llvm::Value;

/// A part of A, and the part of B that it is multiplied by.
struct Factors {
  int a;
  int b;
};

/// The largest products. Each shares a factor with the one before, which is then not loaded again.
std::span<const Factors> products_for(int count) {
  static constexpr auto six = std::to_array<Factors>({{0, 2}, {0, 1}, {1, 1}, {1, 0}, {2, 0}, {0, 0}});
  static constexpr auto three = std::to_array<Factors>({{1, 0}, {0, 0}, {0, 1}});
  return count == 3 ? std::span<const Factors>(three) : std::span<const Factors>(six).last(count);
}

/// A tile is 2 x 2 squares of sums. Two more squares hold A, and two B.
class SquareMultiplier {
 public:
  SquareMultiplier(llvm::Module& module, const TileKernel& kernel, const Target& target)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        kernel_(kernel),
        block_bytes_(2 * kernel.parts * square_bytes),
        sums_(local_memory(emit_, 4 * square_bytes)),
        unpacked_(local_memory(emit_, 4 * square_bytes)),
        unit_(emit_, target),
        end_of_blocks_(emit_.CreateMul(
            emit_.CreateUDiv(emit_.CreateAdd(field(offsetof(TileArgs, depth)), emit_.index(amx_block - 1)),
                             emit_.index(amx_block)),
            emit_.index(block_bytes_))) {}

  void run() {
    const auto strip = [&](Value* row, const Values& outer) {
      const auto panel = [&](Value* column, const Values& inner) {
        Value* const ahead = tile({.a = outer[0], .b = inner[0], .row = row, .column = column}, inner[1]);
        return Values{emit_.CreatePtrAdd(inner[0], field(offsetof(TileArgs, panel_stride))), ahead};
      };
      const Values after = emit_.loop(emit_.index(0), field(offsetof(TileArgs, columns)), amx_block,
                                      {emit_.pointer_field(offsetof(TileArgs, panels)), outer[1]}, panel);
      return Values{emit_.CreatePtrAdd(outer[0], field(offsetof(TileArgs, a_strip_stride))), after[1]};
    };
    emit_.loop(emit_.index(0), field(offsetof(TileArgs, rows)), amx_block,
               {emit_.pointer_field(offsetof(TileArgs, a)), field(offsetof(TileArgs, ahead))}, strip);
    unit_.release();
    emit_.CreateRetVoid();
  }

 private:
  /// Where a tile or a square of sums has its factors, and its place in C.
  struct Site {
    Value* a;
    Value* b;
    Value* row;
    Value* column;
  };
  static constexpr int first_of_a = 4;
  static constexpr int first_of_b = 6;

  Value* field(std::size_t offset) { return emit_.integer_field(offset); }
  Value* number(double value) { return emit_.constant(value, DType::Float32, side); }
  Value* row_of(Value* square, Value* row) { return emit_.advance(square, row, emit_.index(row_bytes)); }

  /// Returns the next address to fetch ahead.
  Value* tile(const Site& site, Value* ahead) {
    Value* const rows = emit_.CreateSub(field(offsetof(TileArgs, rows)), site.row);
    const Values after = emit_.branch(
        emit_.CreateICmpSGT(rows, emit_.index(side)), [&] { return multiply(site, 2, ahead); },
        [&] { return multiply(site, 1, ahead); });
    emit_.loop(emit_.index(0), emit_.index(4), 1, [&](Value* square) {
      Value* const down = emit_.CreateLShr(square, 1);
      Value* const across = emit_.CreateAnd(square, 1);
      finish({.a = emit_.advance(site.a, down, emit_.index(square_bytes)),
              .b = emit_.advance(site.b, across, emit_.index(square_bytes)),
              .row = emit_.CreateAdd(site.row, emit_.CreateMul(down, emit_.index(side))),
              .column = emit_.CreateAdd(site.column, emit_.CreateMul(across, emit_.index(side)))},
             emit_.advance(sums_, square, emit_.index(square_bytes)));
    });
    return after[0];
  }

  /// `height` is in squares.
  Values multiply(const Site& site, int height, Value* ahead) {
    for (int square = 0; square < 2 * height; ++square) unit_.zero(square);
    const auto block = [&](Value* offset, const Values& carried) {
      const auto factor = [&](Value* panel, int part, int half) {
        return emit_.advance(emit_.CreatePtrAdd(panel, offset), (2 * part + half) * square_bytes);
      };
      Factors held{-1, -1};
      for (const Factors& next : products_for(kernel_.products)) {
        // A load waits for the register's last reader, so each comes as late as it can.
        for (int square = 0; square < 2 * height; ++square) {
          const int down = square / 2;
          const int across = square % 2;
          if (across == 0 && next.a != held.a) unit_.load(first_of_a + down, factor(site.a, next.a, down), false);
          if (down == 0 && next.b != held.b) unit_.load(first_of_b + across, factor(site.b, next.b, across), true);
          unit_.multiply_add(square, first_of_a + down, first_of_b + across);
        }
        held = next;
      }
      return fetch_ahead(carried[0]);
    };
    Values after = emit_.loop(emit_.index(0), end_of_blocks_, block_bytes_, {ahead}, block);
    for (int square = 0; square < 2 * height; ++square)
      unit_.store(square, emit_.advance(sums_, square * square_bytes));
    return after;
  }

  Values fetch_ahead(Value* next) {
    Value* const count = emit_.CreateMul(field(offsetof(TileArgs, ahead_period)), emit_.index(sizeof(Address)));
    Value* const end = emit_.min_index(emit_.CreateAdd(next, count), field(offsetof(TileArgs, ahead_end)));
    emit_.loop(next, end, sizeof(Address), [&](Value* entry) {
      Value* const first = emit_.CreateLoad(emit_.getPtrTy(), emit_.CreateIntToPtr(entry, emit_.getPtrTy()));
      for (std::int64_t line = 0; line < ahead_bytes; line += 64) emit_.prefetch(emit_.advance(first, line), false);
    });
    return {end};
  }

  /// Writes or adds a square of sums to C, as far as C goes.
  void finish(const Site& site, Value* sums) {
    Value* const columns =
        emit_.min_index(emit_.CreateSub(field(offsetof(TileArgs, columns)), site.column), emit_.index(side));
    Value* const rows = emit_.CreateSelect(
        emit_.CreateICmpSGT(columns, emit_.index(0)),
        emit_.min_index(emit_.CreateSub(field(offsetof(TileArgs, rows)), site.row), emit_.index(side)), emit_.index(0));
    if (kernel_.parts > 1) unscale(site, sums, rows);
    Value* const mask = emit_.first_lanes(columns, side);
    Value* const adds = emit_.CreateIsNotNull(field(offsetof(TileArgs, accumulate)));
    Value* const stride = field(offsetof(TileArgs, c_row_stride));
    Value* const first = emit_.advance(emit_.advance(emit_.pointer_field(offsetof(TileArgs, c)), site.row, stride),
                                       site.column, emit_.index(4));
    const auto write = [&](bool add) {
      emit_.loop(emit_.index(0), rows, 1, [&](Value* row) {
        Value* const address = emit_.advance(first, row, stride);
        Value* const sum = emit_.load(DType::Float32, side, row_of(sums, row));
        emit_.store(DType::Float32, add ? emit_.CreateFAdd(emit_.load(DType::Float32, side, address, mask), sum) : sum,
                    address, mask);
      });
      return Values();
    };
    emit_.branch(adds, [&] { return write(true); }, [&] { return write(false); });
  }

  Value* is_marked(Value* sum) {
    Value* const size = emit_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, sum);
    return emit_.CreateFCmpUGE(size, llvm::ConstantFP::getInfinity(sum->getType()));
  }

  /// Takes the factors' scales out of the sums, and computes those again that are not finite.
  void unscale(const Site& site, Value* sums, Value* rows) {
    // Zero times the sums stays zero only while they are finite.
    const Values probe = emit_.loop(emit_.index(0), rows, 1, {number(0)}, [&](Value* row, const Values& seen) {
      Value* const sum = emit_.load(DType::Float32, side, row_of(sums, row));
      emit_.store(DType::Float32, emit_.CreateFMul(sum, number(1 / (scale * scale))), row_of(sums, row));
      return Values{emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {sum->getType()}, {sum, number(0), seen[0]})};
    });
    const auto repair = [&] {
      const Values again = multiply_with_fma(site);
      for (int row = 0; row < side; ++row) {
        Value* const address = emit_.advance(sums, row * row_bytes);
        Value* const sum = emit_.load(DType::Float32, side, address);
        emit_.store(DType::Float32, emit_.CreateSelect(is_marked(sum), again[row], sum), address);
      }
      return Values();
    };
    emit_.branch(emit_.CreateOrReduce(is_marked(probe[0])), repair, [] { return Values(); });
  }

  /// A square of sums from the original values, in the order and so with the bits of the FMA tile.
  Values multiply_with_fma(const Site& site) {
    Value* const a = unpacked_;
    Value* const b = emit_.advance(unpacked_, 2 * square_bytes);
    const auto step = [&](Value* k, Values sums) {
      Value* const right = emit_.load(DType::Float32, side, row_of(b, k));
      Value* const square = emit_.advance(a, emit_.CreateUDiv(k, emit_.index(side)), emit_.index(square_bytes));
      Value* const column = emit_.advance(square, emit_.CreateURem(k, emit_.index(side)), emit_.index(4));
      for (int row = 0; row < side; ++row) {
        Value* const left = emit_.widen(emit_.load(DType::Float32, 1, emit_.advance(column, row * row_bytes)), side);
        sums[row] = emit_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {right->getType()}, {left, right, sums[row]});
      }
      return sums;
    };
    return emit_.loop(emit_.index(0), end_of_blocks_, block_bytes_, Values(side, number(0)),
                      [&](Value* offset, const Values& sums) {
                        unpack(emit_.CreatePtrAdd(site.a, offset), a);
                        unpack(emit_.CreatePtrAdd(site.b, offset), b);
                        return emit_.loop(emit_.index(0), emit_.index(amx_block), 1, sums, step);
                      });
  }

  /// Joins the parts into two squares of float32: that of the words' low halves, and that of the high ones.
  void unpack(Value* from, Value* to) {
    emit_.loop(emit_.index(0), emit_.index(side), 1, [&](Value* row) {
      for (const bool high : {false, true}) {
        Values parts;
        for (int part = 0; part < 3; ++part) {
          Value* const address = emit_.advance(row_of(from, row), 2 * part * square_bytes);
          parts.push_back(half_of(emit_, emit_.load(DType::Int32, side, address), high));
        }
        const auto bits = [&](Value* x) { return emit_.CreateBitCast(x, emit_.vector_type(DType::Int32, side)); };
        Value* const kept = emit_.CreateOr(bits(parts[1]), emit_.CreateLShr(bits(parts[2]), 16));
        Value* const sum = emit_.CreateFAdd(emit_.CreateFAdd(parts[2], parts[1]), parts[0]);
        Value* const value =
            emit_.CreateSelect(emit_.CreateFCmpUNO(parts[0], parts[0]), emit_.CreateBitCast(kept, sum->getType()),
                               emit_.CreateFMul(sum, number(1 / scale)));
        emit_.store(DType::Float32, value, emit_.advance(row_of(to, row), high ? square_bytes : 0));
      }
    });
  }

  Emitter emit_;
  TileKernel kernel_;
  std::int64_t block_bytes_;
  Value* sums_;
  Value* unpacked_;
  Unit unit_;
  Value* end_of_blocks_;  ///< In bytes of a panel.
};

}  // namespace

void emit_tile(llvm::Module& module, const TileKernel& kernel, const Target& target) {
  SquareMultiplier(module, kernel, target).run();
}

}  // namespace warmfuse::codegen::cpu::amx
