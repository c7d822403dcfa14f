#pragma once

#include <cstdint>

#pragma GCC visibility push(default)

namespace warmfuse {

/// How much accuracy a float32 matmul may give up for speed. Its result is float32 in each case.
enum class Float32MatmulPrecision : std::uint8_t {
  Highest,  ///< None.
  High,     ///< A factor may be the sum of two bfloat16 numbers, or on a GPU be rounded to TF32.
  Medium,   ///< A factor may be rounded to bfloat16.
};

/// Sets it for all threads, from the next op, compiled call or backward pass on. It starts as `Highest`.
/// Only processors with AMX, and GPUs, have a faster way; others compute as they did.
void set_float32_matmul_precision(Float32MatmulPrecision precision);
/// What was last set.
Float32MatmulPrecision get_float32_matmul_precision();

}  // namespace warmfuse

#pragma GCC visibility pop
