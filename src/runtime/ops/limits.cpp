// The numbers that each dtype holds.

#include <cmath>
#include <limits>

#include "runtime/ops/common.h"
#include "warmfuse/ops/creation.h"

namespace warmfuse {

FloatInfo finfo(DType dtype) {
  const auto with = [&](int fraction_bits, int max_exponent, double resolution) {
    const double eps = std::ldexp(1.0, -fraction_bits);
    const double largest = std::ldexp(2 - eps, max_exponent);
    return FloatInfo{.bits = static_cast<int>(8 * size_of(dtype)),
                     .eps = eps,
                     .max = largest,
                     .min = -largest,
                     .tiny = std::ldexp(1.0, 1 - max_exponent),
                     .resolution = resolution};
  };
  if (!is_floating(dtype)) fail("finfo: {} is not a floating-point dtype; see iinfo", dtype);
  if (is_half(dtype)) return dtype == DType::Float16 ? with(10, 15, 1e-3) : with(7, 127, 1e-2);
  return dtype == DType::Float32 ? with(23, 127, 1e-6) : with(52, 1023, 1e-15);
}

IntegerInfo iinfo(DType dtype) {
  if (ops::category(dtype) != 1) fail("iinfo: {} is not a dtype of integers", dtype);
  if (dtype == DType::UInt8) return {.bits = 8, .max = 255, .min = 0};
  const auto bits = static_cast<int>(8 * size_of(dtype));
  const std::int64_t largest = std::numeric_limits<std::int64_t>::max() >> (64 - bits);
  return {.bits = bits, .max = largest, .min = -largest - 1};
}

}  // namespace warmfuse
