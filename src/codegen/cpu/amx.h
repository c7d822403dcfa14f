#pragma once

#include "codegen/cpu/emitter.h"

// Matmuls on Intel's matrix unit, AMX. It has eight registers of 16 rows by 64 bytes, which this calls squares. One
// instruction multiplies 16 x 32 by 32 x 16 bfloat16 values, and adds that to 16 x 16 float32 sums.
//
// Both operands are packed into panels of 32 lines, which are A's rows and B's columns. For each 32 steps of the depth,
// a panel has two squares for each part. A word of a square holds steps k and k + 16, in its low and its high half.
// A square of A has a row for each line, and one of B a row for each k.
//
// A float32 is the exact sum of three bfloat16 parts. The unit flushes subnormals, and the parts of an infinity would
// give NaN, so only values in a safe range are split, and they are scaled first. For any other value the first part is
// NaN, and the others hold its bits. That marks just the sums that it enters, and those are computed again with FMA. So
// no sum depends on which rows and columns share its tile.
namespace warmfuse::codegen::cpu::amx {

inline constexpr int side = 16;
inline constexpr std::int64_t row_bytes = 64;
inline constexpr std::int64_t square_bytes = side * row_bytes;
static_assert(amx_block == 2 * side);

/// With this scale, what the unit flushes is under 2⁻³⁰ of any product of safe values. Sums overflow from 2³² on,
/// which marks them too.
inline constexpr double scale = 0x1p48;
/// The safe magnitudes besides 0, as bits: from 2⁻⁹⁶ to below 2⁷⁹.
inline constexpr std::int64_t least_safe = (127 - 96) << 23;
inline constexpr std::int64_t end_of_safe = (127 + 79) << 23;

/// Emits the unit's instructions, or a model of them that any processor can run.
class Unit {
 public:
  /// Sets the unit up, since other libraries on this thread may have left it in another shape.
  Unit(Emitter& emit, const Target& target);

  /// Squares are numbered from 0 to 7, and lie dense in memory. What is `streamed` need not stay in the nearest cache.
  void zero(int square);
  void load(int square, llvm::Value* address, bool streamed);
  void store(int square, llvm::Value* address);
  void multiply_add(int sums, int a, int b);
  /// Spares the system saving the registers.
  void release();

 private:
  llvm::Value* modelled(int square) { return emit_.advance(registers_, square * square_bytes); }
  void copy(llvm::Value* to, llvm::Value* from);

  Emitter& emit_;
  /// The model's; null for the real unit.
  llvm::Value* registers_ = nullptr;
};

/// Memory on the stack, aligned to a cache line. Only at the start of a kernel.
llvm::Value* local_memory(Emitter& emit, std::int64_t bytes);
/// The float32 values of the low or the high halves of i32 words.
llvm::Value* half_of(Emitter& emit, llvm::Value* words, bool high);

void emit_pack(llvm::Module& module, const PackKernel& kernel);
void emit_tile(llvm::Module& module, const TileKernel& kernel, const Target& target);

}  // namespace warmfuse::codegen::cpu::amx
