#include "support/element.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <ostream>

#include "support/error.h"

namespace warmfuse {
namespace {

static_assert(std::endian::native == std::endian::little);

std::int64_t to_integer(Scalar value) {
  if (!is_floating(value.kind())) return value.integer();
  if (std::isnan(value.real())) return 0;
  if (value.real() >= 0x1p63) return std::numeric_limits<std::int64_t>::max();
  if (value.real() <= -0x1p63) return std::numeric_limits<std::int64_t>::min();
  return static_cast<std::int64_t>(value.real());
}

float to_float(Scalar value) {
  return is_floating(value.kind()) ? static_cast<float>(value.real()) : static_cast<float>(value.integer());
}

Bits round_to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

Bits round_to_float16(float value) {
  if (std::isnan(value)) return 0x7E00;
  const Bits sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (size >= 65520) return sign | 0x7C00;
  // Counted in units of the last place. The leading one, and a carry out of the fraction, add to the exponent.
  const int exponent = std::ilogb(std::max(size, 0x1p-14F));
  const auto units = static_cast<Bits>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | ((static_cast<Bits>(exponent + 14) << 10) + units);
}

float from_float16(Bits bits) {
  const auto exponent = static_cast<int>((bits >> 10) & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31)
    size = fraction == 0 ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::UInt8: return "u8";
    case DType::Int32: return "i32";
    case DType::Int64: return "i64";
    case DType::Float16: return "f16";
    case DType::BFloat16: return "bf16";
    case DType::Float32: return "f32";
    case DType::Float64: return "f64";
  }
  return "unknown";
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

Bits encode(Scalar value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return value.real() != 0 ? 1 : 0;
    case DType::UInt8: return static_cast<std::uint8_t>(to_integer(value));
    case DType::Int32: return static_cast<std::uint32_t>(to_integer(value));
    case DType::Int64: return static_cast<Bits>(to_integer(value));
    case DType::Float16: return round_to_float16(to_float(value));
    case DType::BFloat16: return round_to_bfloat16(to_float(value));
    case DType::Float32: return std::bit_cast<std::uint32_t>(to_float(value));
    case DType::Float64: return std::bit_cast<Bits>(value.real());
  }
  internal_error("unknown dtype");
}

Scalar decode(Bits bits, DType dtype) {
  switch (dtype) {
    case DType::Bool: return bits != 0;
    case DType::UInt8: return static_cast<std::uint8_t>(bits);
    case DType::Int32: return static_cast<std::int32_t>(bits);
    case DType::Int64: return static_cast<std::int64_t>(bits);
    case DType::Float16: return from_float16(bits);
    case DType::BFloat16: return std::bit_cast<float>(static_cast<std::uint32_t>(bits << 16));
    case DType::Float32: return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case DType::Float64: return std::bit_cast<double>(bits);
  }
  internal_error("unknown dtype");
}

Scalar load_element(const void* address, DType dtype) {
  Bits bits = 0;
  std::memcpy(&bits, address, static_cast<std::size_t>(size_of(dtype)));
  return decode(bits, dtype);
}

void store_element(void* address, DType dtype, Scalar value) {
  const Bits bits = encode(value, dtype);
  std::memcpy(address, &bits, static_cast<std::size_t>(size_of(dtype)));
}

}  // namespace warmfuse
