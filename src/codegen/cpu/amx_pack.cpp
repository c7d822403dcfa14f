#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/cpu/amx.h"

namespace warmfuse::codegen::cpu::amx {
namespace {

using llvm::Value;

/// Reads 16 lines by 32 steps at a time, along whichever are neighbours, and turns the squares if they then lie wrong.
class SquarePacker {
 public:
  SquarePacker(llvm::Module& module, const PackKernel& kernel)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        kernel_(kernel),
        block_bytes_(2 * kernel.parts * square_bytes),
        source_(emit_.pointer_field(offsetof(PackArgs, source))),
        source_stride_(emit_.integer_field(offsetof(PackArgs, source_stride))),
        panels_(emit_.pointer_field(offsetof(PackArgs, panels))),
        panel_stride_(emit_.integer_field(offsetof(PackArgs, panel_stride))),
        depth_(emit_.integer_field(offsetof(PackArgs, depth))),
        lines_(emit_.integer_field(offsetof(PackArgs, columns))) {}

  void run() {
    Value* const lines = emit_.CreateAnd(emit_.CreateAdd(lines_, emit_.index(amx_block - 1)), emit_.index(-amx_block));
    const auto along_lines = [&](FunctionRef<void(Value*)> body) { emit_.loop(emit_.index(0), lines, side, body); };
    const auto along_depth = [&](FunctionRef<void(Value*)> body) {
      emit_.loop(emit_.index(0), depth_, amx_block, body);
    };
    if (kernel_.transposed) {
      along_lines([&](Value* line) { along_depth([&](Value* k) { pack(line, k); }); });
    } else {
      along_depth([&](Value* k) { along_lines([&](Value* line) { pack(line, k); }); });
    }
    emit_.CreateRetVoid();
  }

 private:
  Value* integer(std::int64_t value) { return emit_.constant(value, DType::Int32, side); }
  Value* bits(Value* x) { return emit_.CreateBitCast(x, emit_.vector_type(DType::Int32, side)); }
  Value* real(Value* x) { return emit_.CreateBitCast(x, emit_.vector_type(DType::Float32, side)); }
  Value* quotient(Value* x, std::int64_t by) { return emit_.CreateUDiv(x, emit_.index(by)); }

  void pack(Value* line, Value* k) {
    Value* const block = emit_.advance(emit_.advance(panels_, quotient(line, amx_block), panel_stride_),
                                       quotient(k, amx_block), emit_.index(block_bytes_));
    Value* const first = emit_.advance(block, emit_.CreateAnd(quotient(line, side), 1), emit_.index(square_bytes));
    emit_.loop(emit_.index(0), emit_.index(side), 1, [&](Value* i) {
      Value* const own_line = kernel_.transposed ? emit_.CreateAdd(line, i) : line;
      Value* const own_k = kernel_.transposed ? k : emit_.CreateAdd(k, i);
      Value* const low = read(own_line, own_k);
      Value* const high = read(own_line, emit_.CreateAdd(own_k, emit_.index(side)));
      const Values words = words_of(low, high);
      Value* const row = emit_.advance(first, i, emit_.index(row_bytes));
      for (int part = 0; part < kernel_.parts; ++part)
        emit_.store(DType::Int32, words[part], emit_.advance(row, 2 * part * square_bytes));
    });
    if (kernel_.transposed == kernel_.left) return;
    emit_.loop(emit_.index(0), emit_.index(block_bytes_), 2 * square_bytes, [&](Value* offset) {
      Value* const square = emit_.CreatePtrAdd(first, offset);
      Values rows;
      for (int i = 0; i < side; ++i)
        rows.push_back(emit_.load(DType::Int32, side, emit_.advance(square, i * row_bytes)));
      transpose_square(emit_, rows);
      for (int i = 0; i < side; ++i) emit_.store(DType::Int32, rows[i], emit_.advance(square, i * row_bytes));
    });
  }

  /// 16 neighbouring elements as float32, with zeros for those that the matrix lacks.
  Value* read(Value* line, Value* k) {
    Value* const across = kernel_.transposed ? line : k;
    Value* const along = kernel_.transposed ? k : line;
    Value* const exists = emit_.CreateICmpSLT(across, kernel_.transposed ? lines_ : depth_);
    Value* const left =
        emit_.min_index(emit_.CreateSub(kernel_.transposed ? depth_ : lines_, along), emit_.index(side));
    Value* const count = emit_.CreateSelect(exists, left, emit_.index(0));
    Value* const address =
        emit_.advance(emit_.advance(source_, across, source_stride_), along, emit_.index(size_of(kernel_.dtype)));
    return emit_.load(kernel_.dtype, side, address, emit_.first_lanes(count, side));
  }

  /// For each part, the upper halves of `low` and of `high` in one word.
  Values joined(const Values& low, const Values& high) {
    Values words;
    for (std::size_t part = 0; part < low.size(); ++part)
      words.push_back(emit_.CreateOr(emit_.CreateLShr(low[part], 16), emit_.CreateAnd(high[part], integer(-0x10000))));
    return words;
  }

  Values words_of(Value* low, Value* high) {
    if (kernel_.parts == 1) {
      const auto rounded = [&](Value* x) {
        return bits(kernel_.dtype == DType::BFloat16 ? x : round_to_half(emit_, DType::BFloat16, x));
      };
      return joined({rounded(low)}, {rounded(high)});
    }
    const Values low_parts = split(low);
    const Values high_parts = split(high);
    Value* const low_unsafe = is_unsafe(low);
    Value* const high_unsafe = is_unsafe(high);
    return emit_.branch(
        emit_.CreateOrReduce(emit_.CreateOr(low_unsafe, high_unsafe)),
        [&] { return joined(marked(low, low_unsafe, low_parts), marked(high, high_unsafe, high_parts)); },
        [&] { return joined(low_parts, high_parts); });
  }

  /// Each part is the nearest bfloat16 to what those before it leave.
  Values split(Value* x) {
    Value* rest = emit_.CreateFMul(x, emit_.constant(scale, DType::Float32, side));
    Values parts;
    for (int part = 0; part < 2; ++part) {
      parts.push_back(emit_.CreateAnd(emit_.CreateAdd(bits(rest), integer(0x8000)), integer(-0x10000)));
      rest = emit_.CreateFSub(rest, real(parts.back()));
    }
    parts.push_back(bits(rest));
    return parts;
  }

  Value* is_unsafe(Value* x) {
    Value* const size = emit_.CreateAnd(bits(x), integer(0x7FFFFFFF));
    Value* const outside =
        emit_.CreateICmpUGE(emit_.CreateSub(size, integer(least_safe)), integer(end_of_safe - least_safe));
    return emit_.CreateAnd(outside, emit_.CreateIsNotNull(size));
  }

  Values marked(Value* x, Value* unsafe, const Values& parts) {
    return {emit_.CreateSelect(unsafe, integer(0x7FC00000), parts[0]), emit_.CreateSelect(unsafe, bits(x), parts[1]),
            emit_.CreateSelect(unsafe, emit_.CreateShl(bits(x), 16), parts[2])};
  }

  Emitter emit_;
  PackKernel kernel_;
  std::int64_t block_bytes_;
  Value* source_;
  Value* source_stride_;
  Value* panels_;
  Value* panel_stride_;
  Value* depth_;
  Value* lines_;
};

}  // namespace

void emit_pack(llvm::Module& module, const PackKernel& kernel) { SquarePacker(module, kernel).run(); }

}  // namespace warmfuse::codegen::cpu::amx
