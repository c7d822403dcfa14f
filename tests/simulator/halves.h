// The two 16-bit float formats, which differ only in where the mantissa ends.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace warmfuse::simulator {

struct HalfFormat {
  int mantissa_bits;

  int bias() const { return (1 << (14 - mantissa_bits)) - 1; }
  int infinity() const { return 0x7FFF >> mantissa_bits << mantissa_bits; }
  static double power_of_two(int exponent) { return std::bit_cast<double>(int64_t{exponent + 1023} << 52); }

  /// Rounds to nearest, ties to even.
  uint16_t encode(double x) const {
    if (std::isnan(x)) return 0x7FFF;
    const int sign = std::signbit(x) ? 0x8000 : 0;
    const int exponent = std::max(static_cast<int>(std::bit_cast<int64_t>(std::abs(x)) >> 52) - 1023, 1 - bias());
    if (exponent > bias()) return sign | infinity();
    // The leading one, and a carry out of the mantissa, each add one to the exponent field.
    const int steps = static_cast<int>(std::nearbyint(std::abs(x) * power_of_two(mantissa_bits - exponent)));
    return sign | (((exponent + bias() - 1) << mantissa_bits) + steps);
  }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    const int field = std::max(magnitude >> mantissa_bits, 1);
    double value = (magnitude - ((field - 1) << mantissa_bits)) * power_of_two(field - bias() - mantissa_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? INFINITY : NAN;
    return std::copysign(value, bits & 0x8000 ? -1.0 : 1.0);
  }
};

constexpr HalfFormat float16{10};
constexpr HalfFormat bfloat16{7};

}  // namespace warmfuse::simulator
