#include <llvm/IR/IntrinsicsX86.h>

#include <array>

#include "codegen/cpu/amx.h"

namespace warmfuse::codegen::cpu::amx {

using llvm::Value;

namespace {

constexpr int squares = 8;

Value* flushed(Emitter& emit, Value* x) {
  Value* const bits = emit.CreateBitCast(x, emit.vector_type(DType::Int32, lanes_of(x)));
  Value* const is_tiny = emit.CreateIsNull(emit.CreateAnd(bits, 0x7F800000));
  return emit.CreateSelect(is_tiny, emit.CreateCopySign(emit.constant(0, DType::Float32, lanes_of(x)), x), x);
}

}  // namespace

Value* local_memory(Emitter& emit, std::int64_t bytes) {
  llvm::AllocaInst* const memory = emit.CreateAlloca(emit.getInt8Ty(), emit.index(bytes));
  memory->setAlignment(llvm::Align(row_bytes));
  return memory;
}

Value* half_of(Emitter& emit, Value* words, bool high) {
  Value* const bits = high ? emit.CreateAnd(words, 0xFFFF0000) : emit.CreateShl(words, 16);
  return emit.CreateBitCast(bits, emit.vector_type(DType::Float32, lanes_of(words)));
}

Unit::Unit(Emitter& emit, const Target& target) : emit_(emit) {
  if (target.amx != Amx::Native) {
    registers_ = local_memory(emit, squares * square_bytes);
    return;
  }
  // Palette 1; from byte 16 on, each square's bytes in a row; and from byte 48 on, its rows.
  std::array<std::uint8_t, 64> shapes{1};
  for (int square = 0; square < squares; ++square) {
    shapes[16 + 2 * square] = row_bytes;
    shapes[48 + square] = side;
  }
  Value* const memory = local_memory(emit, shapes.size());
  emit.CreateAlignedStore(llvm::ConstantDataVector::get(emit.getContext(), shapes), memory, llvm::Align(row_bytes));
  emit.CreateIntrinsic(llvm::Intrinsic::x86_ldtilecfg, {}, {memory});
}

void Unit::copy(Value* to, Value* from) {
  emit_.loop(emit_.index(0), emit_.index(square_bytes), row_bytes, [&](Value* at) {
    Value* const row = from != nullptr ? emit_.load(DType::Int32, side, emit_.CreatePtrAdd(from, at))
                                       : emit_.constant(0, DType::Int32, side);
    emit_.store(DType::Int32, row, emit_.CreatePtrAdd(to, at));
  });
}

void Unit::zero(int square) {
  if (registers_ != nullptr) return copy(modelled(square), nullptr);
  emit_.CreateIntrinsic(llvm::Intrinsic::x86_tilezero, {}, {emit_.getInt8(square)});
}

void Unit::load(int square, Value* address, bool streamed) {
  if (registers_ != nullptr) return copy(modelled(square), address);
  emit_.CreateIntrinsic(streamed ? llvm::Intrinsic::x86_tileloaddt164 : llvm::Intrinsic::x86_tileloadd64, {},
                        {emit_.getInt8(square), address, emit_.index(row_bytes)});
}

void Unit::store(int square, Value* address) {
  if (registers_ != nullptr) return copy(address, modelled(square));
  emit_.CreateIntrinsic(llvm::Intrinsic::x86_tilestored64, {},
                        {emit_.getInt8(square), address, emit_.index(row_bytes)});
}

// The model follows Intel's description of TDPBF16PS. The low halves and the high halves each have a sum of their own,
// which starts at 0. Those two are added, and then that to the old value. Every step treats subnormals as zero.
void Unit::multiply_add(int sums, int a, int b) {
  if (registers_ == nullptr) {
    emit_.CreateIntrinsic(llvm::Intrinsic::x86_tdpbf16ps, {},
                          {emit_.getInt8(sums), emit_.getInt8(a), emit_.getInt8(b)});
    return;
  }
  emit_.loop(emit_.index(0), emit_.index(square_bytes), row_bytes, [&](Value* row) {
    const auto step = [&](Value* k, Values halves) {
      Value* const left =
          emit_.load(DType::Int32, 1, emit_.advance(emit_.CreatePtrAdd(modelled(a), row), k, emit_.index(4)));
      Value* const right = emit_.load(DType::Int32, side, emit_.advance(modelled(b), k, emit_.index(row_bytes)));
      for (const bool high : {false, true}) {
        Value*& sum = halves[high ? 1 : 0];
        Value* const x = emit_.widen(flushed(emit_, half_of(emit_, left, high)), side);
        Value* const y = flushed(emit_, half_of(emit_, right, high));
        sum = flushed(emit_, emit_.CreateIntrinsic(llvm::Intrinsic::fma, {sum->getType()}, {x, y, sum}));
      }
      return halves;
    };
    const Values halves =
        emit_.loop(emit_.index(0), emit_.index(side), 1, Values(2, emit_.constant(0, DType::Float32, side)), step);
    Value* const address = emit_.CreatePtrAdd(modelled(sums), row);
    Value* const old = flushed(emit_, emit_.load(DType::Float32, side, address));
    Value* const added = flushed(emit_, emit_.CreateFAdd(halves[0], halves[1]));
    emit_.store(DType::Float32, flushed(emit_, emit_.CreateFAdd(old, added)), address);
  });
}

void Unit::release() {
  if (registers_ == nullptr) emit_.CreateIntrinsic(llvm::Intrinsic::x86_tilerelease, {}, llvm::ArrayRef<Value*>());
}

}  // namespace warmfuse::codegen::cpu::amx
