#include "codegen/cuda/elements.h"
#include "ir/random.h"
#include "support/error.h"

namespace warmfuse::codegen::cuda {
namespace {

constexpr std::string_view basics = R"(typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned short u16;
typedef unsigned char u8;
#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ALL_LANES 0xffffffffu
#ifdef ALL_REGISTERS
#define BOUNDS __launch_bounds__(THREADS, 1)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T e[N]; };

template <class T>
DEVICE T* at(i64 address) { return (T*)__cvta_global_to_generic((size_t)address); }

// `divisor` holds the size, and in its upper half the multiplier that replaces the division.
DEVICE int divide(int n, i64 divisor) {
  return (int)((__umulhi((u32)n, (u32)(divisor >> 32)) + (u32)n) >> (32 - __clz((int)divisor - 1)));
}
DEVICE i64 divide(i64 n, i64 divisor) { return n / divisor; }

DEVICE float from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
DEVICE u16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
#else
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (u16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}
DEVICE float from_f16(u16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
DEVICE u16 to_f16(float x) {
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
DEVICE i64 truncate(float x) { return x != x ? 0 : __float2ll_rz(x); }
DEVICE i64 truncate(double x) { return x != x ? 0 : __double2ll_rz(x); }

template <class T>
DEVICE T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T>
DEVICE T minimum(T a, T b) { return b < a || b != b ? b : a; }

template <class T>
DEVICE T with_sign_of(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0) ? (T)(rest + b) : rest; }
template <class T>
DEVICE T modulo(T a, T b) { return b == 0 || (i64)b == -1 ? (T)0 : with_sign_of((T)(a % b), b); }
template <class T>
DEVICE T floor_divide(T a, T b) {
  if (b == 0 || (i64)b == -1) return (T)((u64)a * (u64)b);
  const T quotient = a / b;
  const T rest = a - quotient * b;
  return quotient - (rest != 0 && (rest < 0) != (b < 0));
}

// The power never overflows, so the least results are subnormal and not 0.
template <class T>
DEVICE T sigmoid(T x) {
  const T power = exp(-fabs(x));
  return (x < 0 ? power : 1) / (1 + power);
}

// The library's sinf and cosf reduce large arguments in local memory. This multiplies the significand by the 128 bits
// of 2/pi that its exponent selects, which gives the quarter turns modulo 4 with 62 bits of fraction.
DEVICE float wave(float x, bool cosine) {
  const u32 bits = __float_as_uint(x);
  const int exponent = bits >> 23 & 255;
  if (exponent < 115) return cosine ? 1 : x;
  const int word = (exponent - 88) >> 6, shift = (exponent - 88) & 63;
  const u64 c1 = 0xa2f9836e4e441529ull, c2 = 0xfc2757d1f534ddc0ull, c3 = 0xdb6295993c439041ull;
  const u64 w0 = word == 0 ? 0 : word == 1 ? c1 : c2;
  const u64 w1 = word == 0 ? c1 : word == 1 ? c2 : c3;
  const u64 w2 = word == 0 ? c2 : word == 1 ? c3 : 0;
  const u64 significand = (bits & 0x7fffff) | 0x800000;
  const u64 turns = significand * (w0 << shift | w1 >> 1 >> (63 - shift)) +
                    __umul64hi(significand, w1 << shift | w2 >> 1 >> (63 - shift));
  const int quarter = (int)((turns + (1ull << 61)) >> 62) + cosine;
  const float half_turns = (float)(i64)(turns << 2) * 0x1p-65f;
  const float y = quarter & 1 ? cospif(half_turns) : sinpif(half_turns);
  const bool negative = (quarter >> 1 & 1) != (!cosine && bits >> 31);
  return exponent == 255 ? x - x : negative ? -y : y;
}

template <class T>
DEVICE void add_atomically(T* address, T x) { atomicAdd(address, x); }
DEVICE void add_atomically(i64* address, i64 x) { atomicAdd((u64*)address, (u64)x); }
)";

constexpr std::string_view random_source = R"(
DEVICE float random_uniform(i64 key, i64 position) {{
  u32 x = (u32)position + (u32)key;
  x = (x ^ x >> 17) * {:#x}u;
  x ^= (u32)(key >> 32) + (u32)(position >> 32);
  x = (x ^ x >> 11) * {:#x}u;
  x = (x ^ x >> 15) * {:#x}u;
  return (float)(x >> 8) * 0x1p-24f;
}}

)";

}  // namespace

std::string_view prelude() {
  static const auto* const text =
      new std::string(std::string(basics) + fmt::format(random_source, ir::random_multipliers[0],
                                                        ir::random_multipliers[1], ir::random_multipliers[2]));
  return *text;
}

}  // namespace warmfuse::codegen::cuda
