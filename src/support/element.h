#pragma once

#include <cstdint>

#include "warmfuse/dtype.h"

namespace warmfuse {

/// One element as it lies in memory, in the low bytes; the rest are zero.
using Bits = std::uint64_t;

/// Converts as a cast does: reals round to nearest even, integers wrap, and a real becomes an integer by
/// truncating and saturating to int64 (NaN gives 0) and then wrapping.
Bits encode(Scalar value, DType dtype);
Scalar decode(Bits bits, DType dtype);

Scalar load_element(const void* address, DType dtype);
void store_element(void* address, DType dtype, Scalar value);

}  // namespace warmfuse
