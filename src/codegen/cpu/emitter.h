#pragma once

#include <llvm/IR/IRBuilder.h>

#include <vector>

#include "codegen/cpu/kernels.h"
#include "support/function_ref.h"

namespace warmfuse::codegen::cpu {

using Values = std::vector<llvm::Value*>;

/// An IRBuilder with structured control flow and typed vector access to memory.
///
/// No IR pass runs on the result, so emitters write SSA form directly and hoist what does not change.
/// Every element value is a vector, if only of one lane; bool is i1, and a 16-bit real a rounded float.
class Emitter : public llvm::IRBuilder<> {
 public:
  /// Starts the entry function in `module`.
  Emitter(llvm::Module& module, llvm::ArrayRef<llvm::Type*> parameters);

  llvm::Value* parameter(unsigned index) const { return function_->getArg(index); }
  llvm::Value* index(std::int64_t value) { return getInt64(static_cast<std::uint64_t>(value)); }
  llvm::Value* min_index(llvm::Value* a, llvm::Value* b) { return CreateBinaryIntrinsic(llvm::Intrinsic::smin, a, b); }
  /// `pointer + count * stride` bytes.
  llvm::Value* advance(llvm::Value* pointer, llvm::Value* count, llvm::Value* stride);
  llvm::Value* advance(llvm::Value* pointer, std::int64_t bytes) { return CreatePtrAdd(pointer, index(bytes)); }
  /// Reads a field of the structure that the first parameter points to.
  llvm::Value* integer_field(std::size_t offset);
  llvm::Value* pointer_field(std::size_t offset);

  /// `for (i = begin; i < end; i += step) carried = body(i, carried);`
  Values loop(llvm::Value* begin, llvm::Value* end, llvm::Value* step, const Values& carried,
              FunctionRef<Values(llvm::Value*, const Values&)> body);
  Values loop(llvm::Value* begin, llvm::Value* end, std::int64_t step, const Values& carried,
              FunctionRef<Values(llvm::Value*, const Values&)> body) {
    return loop(begin, end, index(step), carried, body);
  }
  void loop(llvm::Value* begin, llvm::Value* end, std::int64_t step, FunctionRef<void(llvm::Value*)> body);
  /// The same for a range that is known not to be empty. It needs no test before it, and compiles sooner.
  Values repeat(llvm::Value* begin, llvm::Value* end, llvm::Value* step, const Values& carried,
                FunctionRef<Values(llvm::Value*, const Values&)> body);
  /// `condition ? then() : otherwise()`
  Values branch(llvm::Value* condition, FunctionRef<Values()> then, FunctionRef<Values()> otherwise);
  /// Covers [begin, end) in steps of `lanes`. The body's mask is null, except for a last partial step.
  Values sweep(llvm::Value* begin, llvm::Value* end, int lanes, const Values& carried,
               FunctionRef<Values(llvm::Value* i, llvm::Value* mask, const Values&)> body);

  llvm::VectorType* vector_type(DType dtype, int lanes);
  llvm::Value* constant(Scalar value, DType dtype, int lanes);
  /// 0, 1, ... as integers of `bits` bits.
  llvm::Value* lane_numbers(int lanes, unsigned bits);
  /// True in the first `count` lanes; `count` is within the range of i32.
  llvm::Value* first_lanes(llvm::Value* count, int lanes);
  /// Repeats a vector of one lane; leaves a full one as it is.
  llvm::Value* widen(llvm::Value* value, int lanes);

  /// `address` is a pointer to neighbouring elements, or a vector of pointers. Lanes outside `mask` read as 0.
  llvm::Value* load(DType dtype, int lanes, llvm::Value* address, llvm::Value* mask = nullptr);
  /// The same, with the elements left as they lie in memory.
  llvm::Value* load_stored(DType dtype, int lanes, llvm::Value* address, llvm::Value* mask = nullptr);
  void store(DType dtype, llvm::Value* value, llvm::Value* address, llvm::Value* mask = nullptr);
  /// Into the nearest cache, or only as far as the second.
  void prefetch(llvm::Value* address, bool nearest = true);

 private:
  llvm::VectorType* memory_type(DType dtype, int lanes);
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(getContext(), "", function_); }

  llvm::Function* function_;
};

int lanes_of(const llvm::Value* value);
/// Transposes as many vectors as each has lanes.
void transpose_square(Emitter& emit, Values& rows);

/// For a 16-bit real `dtype`: rounds floats to it; turns i16 from memory into floats; turns rounded floats into i32.
llvm::Value* round_to_half(Emitter& emit, DType dtype, llvm::Value* x);
llvm::Value* decode_half(Emitter& emit, DType dtype, llvm::Value* stored);
llvm::Value* encode_half(Emitter& emit, DType dtype, llvm::Value* x);
/// `sums` plus, in each lane, the two products of the bfloat16 pairs that the i32 lanes of `a` and `b` hold.
llvm::Value* emit_pair_dot(Emitter& emit, const Target& target, llvm::Value* sums, llvm::Value* a, llvm::Value* b);

/// An elementwise primitive. `operand` is the dtype of the last of `args`, which have equal lane counts.
llvm::Value* emit_elementwise(Emitter& emit, ir::Op op, DType result, DType operand, const Values& args);
/// `ir::random_uniform` of a scalar key, and of positions given by their 32-bit halves.
llvm::Value* emit_random(Emitter& emit, llvm::Value* key, llvm::Value* low, llvm::Value* high);

void emit_kernel(llvm::Module& module, const LoopKernel& kernel, const Target& target);
void emit_kernel(llvm::Module& module, const TileKernel& kernel, const Target& target);
void emit_kernel(llvm::Module& module, const PackKernel& kernel, const Target& target);
void emit_kernel(llvm::Module& module, const TapKernel& kernel, const Target& target);

}  // namespace warmfuse::codegen::cpu
