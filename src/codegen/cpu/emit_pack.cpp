#include <llvm/IR/Module.h>

#include <algorithm>
#include <cstddef>

#include "codegen/cpu/amx.h"
#include "codegen/cpu/emitter.h"
#include "ir/builder.h"

namespace warmfuse::codegen::cpu {
namespace {

using llvm::Value;

constexpr int cache_line = 64;

class PackEmitter {
 public:
  PackEmitter(llvm::Module& module, const PackKernel& kernel)
      : emit_(module, {llvm::PointerType::get(module.getContext(), 0)}),
        dtype_(kernel.dtype),
        packed_(kernel.paired ? DType::Int32 : ir::widened(dtype_)),
        rows_at_once_(kernel.paired ? 2 : 1),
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
    emit_.loop(emit_.index(0), depth_, rows_at_once_, [&](Value* k) {
      Value* const row = emit_.advance(source_, k, source_stride_);
      Value* const later_row = emit_.CreatePtrAdd(row, ahead);
      emit_.sweep(emit_.index(0), columns_, width_, {panel_row(panels_, k)},
                  [&](Value* column, Value* mask, const Values& panel) {
                    Value* const from = emit_.advance(row, column, element_);
                    for (std::int64_t line = 0; line < width_ * size_of(dtype_); line += cache_line) {
                      Value* const later = emit_.advance(emit_.advance(later_row, column, element_), line);
                      emit_.prefetch(later);
                      if (rows_at_once_ == 2) emit_.prefetch(emit_.CreatePtrAdd(later, source_stride_));
                    }
                    emit_.store(packed_,
                                rows_at_once_ == 2 ? interleave(from, k, mask) : emit_.load(dtype_, width_, from, mask),
                                panel[0]);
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
      Value* const to =
          emit_.advance(panel, emit_.CreateURem(column, emit_.index(width_)), emit_.index(size_of(packed_)));
      Values sources;
      for (int i = 0; i < side; ++i) {
        sources.push_back(
            emit_.advance(source_, emit_.min_index(emit_.CreateAdd(column, emit_.index(i)), last), source_stride_));
      }
      emit_.sweep(emit_.index(0), depth_, side * rows_at_once_, {}, [&](Value* k, Value* mask, const Values&) {
        Values square;
        for (Value* const source : sources) {
          Value* const from = emit_.advance(source, k, element_);
          emit_.prefetch(emit_.CreatePtrAdd(from, ahead));
          square.push_back(rows_at_once_ == 2 ? emit_.CreateBitCast(emit_.load_stored(dtype_, 2 * side, from, mask),
                                                                    emit_.vector_type(packed_, side))
                                              : emit_.load(dtype_, side, from, mask));
        }
        transpose_square(emit_, square);
        Value* const first_row = panel_row(to, k);
        for (int i = 0; i < side; ++i)
          emit_.store(packed_, square[i], emit_.advance(first_row, emit_.index(i), panel_row_));
        return Values();
      });
    });
    emit_.CreateRetVoid();
  }

 private:
  Value* panel_row(Value* panel, Value* k) {
    return emit_.advance(panel, emit_.CreateUDiv(k, emit_.index(rows_at_once_)), panel_row_);
  }

  /// Rows `k` and `k + 1` as pairs. Past the last row, it reads that one again and drops it.
  Value* interleave(Value* from, Value* k, Value* mask) {
    Value* const has_next = emit_.CreateICmpSLT(emit_.CreateAdd(k, emit_.index(1)), depth_);
    const auto load = [&](Value* address) {
      return emit_.CreateZExt(emit_.load_stored(dtype_, width_, address, mask), emit_.vector_type(packed_, width_));
    };
    Value* const low = load(from);
    Value* const high = load(emit_.CreateSelect(has_next, emit_.CreatePtrAdd(from, source_stride_), from));
    return emit_.CreateSelect(has_next, emit_.CreateOr(low, emit_.CreateShl(high, 16)), low);
  }

  Emitter emit_;
  DType dtype_;
  DType packed_;
  int rows_at_once_;  ///< The rows of the source in one row of a panel.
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

void emit_kernel(llvm::Module& module, const PackKernel& kernel, const Target& target) {
  if (kernel.parts > 0) return amx::emit_pack(module, kernel);
  PackEmitter emitter(module, kernel);
  if (kernel.transposed) {
    emitter.transpose_squares(
        std::min(pack_depth_multiple, static_cast<int>(target.vector_bytes / size_of(ir::widened(kernel.dtype)))));
  } else {
    emitter.copy_rows();
  }
}

}  // namespace warmfuse::codegen::cpu
