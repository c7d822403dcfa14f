#include "runtime/io/safetensors_dtypes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "support/element.h"
#include "support/error.h"

namespace warmfuse::safetensors {
namespace {

/// Goes from the last element to the first, so that none is overwritten before it is read.
template <class Narrow, class Function>
void convert_in_place(std::byte* elements, std::int64_t count, const Function& function) {
  for (auto i = static_cast<std::size_t>(count); i-- > 0;) {
    Narrow narrow = 0;
    std::memcpy(&narrow, elements + i * sizeof narrow, sizeof narrow);
    const auto wide = function(narrow);
    std::memcpy(elements + i * sizeof wide, &wide, sizeof wide);
  }
}

void check_bools(std::byte* elements, std::int64_t count) {
  if (std::any_of(elements, elements + count, [](std::byte byte) { return byte > std::byte{1}; })) {
    fail("is bool, but holds a byte other than 0 or 1");
  }
}

template <class Narrow, class Wide>
void widen_integers(std::byte* elements, std::int64_t count) {
  convert_in_place<Narrow>(elements, count, [](Narrow value) {
    if (!std::in_range<Wide>(value)) fail("holds {}, which does not fit in {}", value, dtype_of<Wide>);
    return static_cast<Wide>(value);
  });
}

constexpr double no_number = std::numeric_limits<double>::quiet_NaN();

/// A byte of a sign, an exponent and a fraction, with no pattern set aside for NaN or infinity.
double finite_float8(int bits, int fraction_bits, int bias) {
  const int exponent = (bits & 0x7F) >> fraction_bits;
  const int leading_one = 1 << fraction_bits;
  const int significand = bits % leading_one + (exponent > 0 ? leading_one : 0);
  const double size = std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  return bits < 0x80 ? size : -size;
}

double e4m3(int bits) { return (bits & 0x7F) == 0x7F ? no_number : finite_float8(bits, 3, 7); }
double e4m3_fnuz(int bits) { return bits == 0x80 ? no_number : finite_float8(bits, 3, 8); }
double e5m2(int bits) { return decode(static_cast<Bits>(bits) << 8, DType::Float16).real(); }
double e5m2_fnuz(int bits) { return bits == 0x80 ? no_number : finite_float8(bits, 2, 16); }
double e8m0(int bits) { return bits == 0xFF ? no_number : std::ldexp(1, bits - 127); }

template <double (*ValueOf)(int)>
void widen_float8(std::byte* elements, std::int64_t count) {
  static const auto table = [] {
    std::array<std::uint16_t, 256> wide{};
    for (int bits = 0; std::uint16_t& entry : wide) {
      entry = static_cast<std::uint16_t>(encode(ValueOf(bits++), DType::BFloat16));
    }
    return wide;
  }();
  convert_in_place<std::uint8_t>(elements, count, [](std::uint8_t bits) { return table[bits]; });
}

}  // namespace

std::span<const StoredType> stored_types() {
  using enum DType;
  static constexpr auto types = std::to_array<StoredType>({
      {"BOOL", Bool, 1, check_bools},
      {"U8", UInt8, 1},
      {"I32", Int32, 4},
      {"I64", Int64, 8},
      {"F16", Float16, 2},
      {"BF16", BFloat16, 2},
      {"F32", Float32, 4},
      {"F64", Float64, 8},
      {"I8", Int32, 1, widen_integers<std::int8_t, std::int32_t>},
      {"I16", Int32, 2, widen_integers<std::int16_t, std::int32_t>},
      {"U16", Int32, 2, widen_integers<std::uint16_t, std::int32_t>},
      {"U32", Int64, 4, widen_integers<std::uint32_t, std::int64_t>},
      {"U64", Int64, 8, widen_integers<std::uint64_t, std::int64_t>},
      {"F8_E4M3", BFloat16, 1, widen_float8<e4m3>},
      {"F8_E4M3FNUZ", BFloat16, 1, widen_float8<e4m3_fnuz>},
      {"F8_E5M2", BFloat16, 1, widen_float8<e5m2>},
      {"F8_E5M2FNUZ", BFloat16, 1, widen_float8<e5m2_fnuz>},
      {"F8_E8M0", BFloat16, 1, widen_float8<e8m0>},
  });
  return types;
}

}  // namespace warmfuse::safetensors
