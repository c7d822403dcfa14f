#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

#pragma GCC visibility push(default)

namespace warmfuse {

/// The type of a tensor's elements. The two 16-bit reals are for storage: ops on them compute in float32.
enum class DType : std::uint8_t { Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64 };

/// The bytes that one element takes.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::UInt8: return 1;
    case DType::Float16:
    case DType::BFloat16: return 2;
    case DType::Int32:
    case DType::Float32: return 4;
    case DType::Int64:
    case DType::Float64: return 8;
  }
  return 0;
}

/// Whether `dtype` is a floating-point type.
constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }
/// Whether `dtype` is float16 or bfloat16.
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

/// The dtype of an op on both: the later of the two, except that float16 with bfloat16 gives float32.
constexpr DType promote_types(DType a, DType b) {
  if (a != b && is_half(a) && is_half(b)) return DType::Float32;
  return a < b ? b : a;
}

/// The short name used in messages: "bool", "u8", "i32", "i64", "f16", "bf16", "f32" or "f64".
std::string_view name_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// The C++ types that a tensor can be made from and read into.
template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, std::uint8_t> || std::same_as<T, std::int32_t> ||
                  std::same_as<T, std::int64_t> || std::same_as<T, float> || std::same_as<T, double>;

/// The dtype that stores a `T`.
template <Element T>
inline constexpr DType dtype_of = std::same_as<T, bool>           ? DType::Bool
                                  : std::same_as<T, std::uint8_t> ? DType::UInt8
                                  : std::same_as<T, std::int32_t> ? DType::Int32
                                  : std::same_as<T, std::int64_t> ? DType::Int64
                                  : std::same_as<T, float>        ? DType::Float32
                                                                  : DType::Float64;

/// A C++ number that remembers whether it was a bool, an integer or a real.
class Scalar {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::is_integral_v<T>) {
      integer_ = static_cast<std::int64_t>(value);
      kind_ = std::same_as<T, bool> ? DType::Bool : DType::Int64;
    }
  }

  /// Bool, Int64 or Float64.
  constexpr DType kind() const { return kind_; }
  /// The value as a real.
  constexpr double real() const { return real_; }
  /// The exact value of a bool or an integer.
  constexpr std::int64_t integer() const { return integer_; }

 private:
  double real_;
  std::int64_t integer_ = 0;
  DType kind_ = DType::Float64;
};

}  // namespace warmfuse

#pragma GCC visibility pop
