// Values: NVIDIA's maths library against the host's, integers against the host's compiler, and conversions.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "simulator/halves.h"
#include "simulator/tests/fixture.h"

namespace warmfuse::simulator {
namespace {

/// An expression in `x` and `y`, as text for the device and as a function for the host.
template <class T>
struct Case {
  std::string text;
  T (*expected)(T x, T y);
};

#define SAME(expression) {#expression, [](auto x, [[maybe_unused]] auto y) -> decltype(x) { return expression; }}
#define TWIN(text, expression) {text, [](auto x, [[maybe_unused]] auto y) -> decltype(x) { return expression; }}

class Arithmetic : public Simulator {
 protected:
  /// Row i of the result holds case i at every pair of the inputs.
  template <class T, class U>
  std::vector<T> evaluate(const std::string& type, const std::vector<Case<U>>& cases, const std::vector<T>& inputs,
                          int architecture) {
    std::string source = "typedef " + type + R"( T;
      typedef unsigned long long uint64_t; typedef long long int64_t; typedef unsigned uint32_t;
      #define PTX(text, a, b, c) [&] { unsigned r; asm(text : "=r"(r) : "r"((unsigned)(a)), "r"((unsigned)(b)), "r"((unsigned)(c))); return r; }()
      KERNEL evaluate(const T* in, T* out) {
        const T x = in[blockIdx.x], y = in[t];
        out += blockIdx.x * blockDim.x + t;)";
    for (const auto& entry : cases) source += "*out = " + entry.text + "; out += gridDim.x * blockDim.x;\n";
    const auto count = static_cast<unsigned>(inputs.size());
    const CUdeviceptr out = allocate(cases.size() * count * count * sizeof(T));
    ok(run(load(source + "}", architecture), "evaluate", {count, count}, upload(inputs), out));
    return download<T>(out, cases.size() * count * count);
  }

  template <class T>
  void expect_close_to_libm(const std::string& type, int architecture);
};

template <class T>
void Arithmetic::expect_close_to_libm(const std::string& type, int architecture) {
  const std::vector<Case<long double>> cases = {
      SAME(exp(x)),     SAME(exp2(x)),
      SAME(expm1(x)),   SAME(log(x)),
      SAME(log2(x)),    SAME(log1p(x)),
      SAME(tanh(x)),    SAME(erf(x)),
      SAME(sin(x)),     SAME(cos(x)),
      SAME(pow(x, y)),  SAME(fmod(x, y)),
      SAME(sqrt(x)),    TWIN("rsqrt(x)", 1 / sqrt(x)),
      SAME(floor(x)),   SAME(ceil(x)),
      SAME(rint(x)),    SAME(trunc(x)),
      SAME(round(x)),   SAME(fma(x, y, x)),
      SAME(x / y),      SAME(fmin(x, y)),
      SAME(fmax(x, y)), SAME(copysign(x, y)),
      SAME(-fabs(x)),   SAME((x < y) + 2 * !(x >= y) + 4 * (x != y) + 8 * (x == y))};
  using Limits = std::numeric_limits<T>;
  std::vector<T> inputs = {0,
                           -T{0},
                           1,
                           -1,
                           2,
                           0.5,
                           -2.5,
                           3,
                           87,
                           -100,
                           1e6,
                           -3e22,
                           1e-30,
                           Limits::denorm_min() * 77,
                           Limits::max(),
                           Limits::infinity(),
                           -Limits::infinity(),
                           Limits::quiet_NaN()};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  while (inputs.size() < 45) inputs.push_back(std::normal_distribution<T>(0, 3)(random));
  const auto results = evaluate(type, cases, inputs, architecture);
  auto result = results.begin();
  for (const auto& entry : cases) {
    for (const T x : inputs) {
      for (const T y : inputs) {
        const T expected = static_cast<T>(entry.expected(x, y)), actual = *result++;
        // The CUDA manual allows these functions at most four units in the last place.
        const T allowed = 4 * std::max(std::abs(expected) * Limits::epsilon(), Limits::denorm_min());
        ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)) ||
                    (std::isfinite(expected) && std::abs(actual - expected) <= allowed))
            << entry.text << " at " << x << ", " << y << " is " << actual << ", not " << expected;
      }
    }
  }
}

TEST_F(Arithmetic, FloatMathsAgreesWithLibm) {
  for (const int architecture : {75, 90}) expect_close_to_libm<float>("float", architecture);
}

TEST_F(Arithmetic, DoubleMathsAgreesWithLibm) { expect_close_to_libm<double>("double", 80); }

TEST_F(Arithmetic, IntegersAgreeWithTheHost) {
  __extension__ using Wide = __int128;
  const std::vector<Case<uint64_t>> cases = {
      SAME(x * y + x - (y ^ 5)),
      SAME(x / (y | 1)),
      SAME(x % (y | 1)),
      SAME((int64_t)x / (int64_t)(y << 2 | 2)),
      SAME((int64_t)x % (int64_t)(y << 2 | 2)),
      SAME((int)x / (int)(y << 2 | 2)),
      SAME((uint32_t)x % (uint32_t)(y | 1)),
      SAME((short)x * (signed char)y),
      SAME((int64_t)(int)x * (int)y),
      SAME((unsigned char)(x + y) >> 3),
      SAME(x << (y & 63)),
      SAME((int64_t)x >> (y & 63)),
      SAME((int)x >> (y & 31)),
      SAME((uint32_t)x >> (y & 31)),
      SAME((int64_t)x < (int64_t)y ? x : y),
      SAME((uint32_t)x > (uint32_t)y ? (uint32_t)x : (uint32_t)y),
      SAME((short)x <= (short)y && x != 1),
      SAME((int)x < 0 ? 0 - (uint32_t)x : (uint32_t)x),
      SAME(~x & (y >> 9 & 0x7FF)),
      SAME(x / 7 + (int)y / 10),
      SAME((uint64_t)(float)(x >> 1)),
      SAME((int64_t)(double)((int64_t)x >> 1)),
      TWIN("__umulhi(x, y)", (x & 0xFFFFFFFF) * (y & 0xFFFFFFFF) >> 32),
      TWIN("__mul64hi(x, y)", Wide{(int64_t)x} * (int64_t)y >> 64),
      TWIN("__umul64hi(x, y >> 1)", Wide{x} * (y >> 1) >> 64),
      TWIN("__popcll(x) + 100 * __clz(y)", std::popcount(x) + 100 * std::countl_zero((uint32_t)y)),
      TWIN("__ffs(x)", (uint32_t)x ? std::countr_zero(x) + 1 : 0),
      TWIN("__byte_perm(x, y, 0x5410)", (x & 0xFFFF) | (y & 0xFFFF) << 16),
      TWIN("__funnelshift_l(x, x, y)", std::rotl((uint32_t)x, y & 31)),
      TWIN("__funnelshift_r(x, x, y)", std::rotr((uint32_t)x, y & 31)),
      TWIN(R"(PTX("lop3.b32 %0, %1, %2, %3, 0xCA;", x, y, y >> 32))", (uint32_t)((x & y) | (~x & y >> 32))),
      TWIN(R"((int)PTX("bfe.s32 %0, %1, 4, 8;", x, 0, 0))", (signed char)(x >> 4)),
      TWIN(R"(PTX("bfi.b32 %0, %1, %2, 4, 8;", x, y, 0))", (y & 0xFFFFF00F) | (x & 0xFF) << 4),
      TWIN(R"(PTX("shl.b32 %0, %1, %2;", x, y, 0))", (uint32_t)y > 31 ? 0 : (uint32_t)x << (uint32_t)y),
      TWIN(R"(PTX("{ .reg .pred p<3>; .reg .u32 i; and.b32 i, %1, 1; L: .branchtargets A, B; brx.idx i, L;"
                  "A: mov.u32 %0, 5; bra C; B: mov.u32 %0, %2; C: }", x, y, 0))",
           x & 1 ? (uint32_t)y : 5)};
  std::vector<uint64_t> inputs = {0, 1, 31, 32, 0x80, 0x7FFFFFFF, 0x80000000, uint64_t{1} << 63, ~uint64_t{0}};
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  while (inputs.size() < 40) inputs.push_back(static_cast<int64_t>(random()) >> random() % 64);
  const auto results = evaluate("unsigned long long", cases, inputs, 90);
  auto result = results.begin();
  for (const auto& entry : cases) {
    for (const uint64_t x : inputs) {
      for (const uint64_t y : inputs)
        ASSERT_EQ(*result++, entry.expected(x, y)) << entry.text << " at " << x << ", " << y;
    }
  }
}

TEST_F(Arithmetic, ConversionsAndRoundingModes) {
  struct Known {
    const char* ptx;
    float a, b;
    uint32_t bits;
  };
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  const std::vector<Known> cases = {
      {"cvt.rn.bf16x2.f32 %0, %1, %2;", 1, -2, 0x3F80C000},
      {"cvt.rn.bf16x2.f32 %0, %1, %2;", 1 + 0x1p-8F, 1 + 0x3p-8F, 0x3F803F82},
      {"cvt.rn.bf16.f32 h, %1; mov.b32 %0, {h, 0};", 3.4e38F, 0, 0x7F80},
      {"cvt.rn.bf16.f32 h, %1; mov.b32 %0, {h, 0};", nan, 0, 0x7FFF},
      {"cvt.rn.f16x2.f32 %0, %1, %2;", 65519, 65520, 0x7BFF7C00},
      {"cvt.rn.f16x2.f32 %0, %1, %2;", 0x1p-25F, -0x3p-25F, 0x00008002},
      {"cvt.rn.f16.f32 h, %1; cvt.f32.f16 %0, h;", 0.1F, 0, 0x3DCCC000},
      // Rounding by way of float32 would meet a tie, and go down.
      {"mov.f64 d, 0d3FF0020000000001; cvt.rn.f16.f64 h, d; mov.b32 %0, {h, 0};", 0, 0, 0x3C01},
      {"cvt.rzi.s32.f32 %0, %1;", -3e10F, 0, 0x80000000},
      {"cvt.rzi.s32.f32 %0, %1;", 3e10F, 0, 0x7FFFFFFF},
      {"cvt.rzi.s32.f32 %0, %1;", nan, 0, 0},
      {"cvt.rzi.u32.f32 %0, %1;", -5, 0, 0},
      {"cvt.rni.s32.f32 %0, %1;", 2.5F, 0, 2},
      {"cvt.rmi.s32.f32 %0, %1;", -0.5F, 0, 0xFFFFFFFF},
      {"cvt.sat.f32.f32 %0, %1;", 7, 0, 0x3F800000},
      {"add.rp.f32 %0, %1, %2;", 1, 1e-20F, 0x3F800001},
      {"fma.rm.f32 %0, %1, %1, %2;", 1, -1e-20F, 0x3F7FFFFF},
      {"mul.ftz.f32 %0, %1, %2;", -1e-20F, 1e-20F, 0x80000000},
      {"max.f32 %0, %1, %2;", nan, 1, 0x3F800000},
      {"max.NaN.f32 %0, %1, %2;", 1, nan, 0x7FFFFFFF},
      {"min.NaN.f32 %0, %1, %2;", 0.0F, -0.0F, 0x80000000},
      {"ex2.approx.ftz.f32 %0, %1;", -130, 0, 0},
  };
  std::string source = "KERNEL known(const float* in, unsigned* out) {";
  std::vector<float> inputs;
  for (const Known& entry : cases) {
    source += std::string("asm(\"{ .reg .b16 h; .reg .f64 d; ") + entry.ptx +
              R"( }" : "=r"(*out) : "f"(in[0]), "f"(in[1])); ++out; in += 2;)";
    inputs.insert(inputs.end(), {entry.a, entry.b});
  }
  const CUdeviceptr out = allocate(cases.size() * 4);
  ok(run(load(source + "}"), "known", {1, 1}, upload(inputs), out));
  const auto results = download<uint32_t>(out, cases.size());
  for (size_t i = 0; i < cases.size(); ++i) EXPECT_EQ(results[i], cases[i].bits) << i << ": " << cases[i].ptx;
}

TEST(Halves, EveryNumberSurvivesARoundTrip) {
  for (int bits = 0; bits < 0x10000; ++bits) {
    const float wide = std::bit_cast<float>(bits << 16);
    if (!std::isnan(wide)) {
      ASSERT_EQ(bfloat16.decode(bits), wide);
    }
    for (const HalfFormat format : {float16, bfloat16}) {
      ASSERT_EQ(format.encode(format.decode(bits)), (bits & 0x7FFF) > format.infinity() ? 0x7FFF : bits);
    }
  }
}

}  // namespace
}  // namespace warmfuse::simulator
