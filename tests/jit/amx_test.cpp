#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <llvm/Support/TargetSelect.h>

#include <cmath>
#include <limits>
#include <optional>
#include <random>
#include <vector>

#include "ir/convolution.h"
#include "jit/core.h"
#include "jit/cpu/amx_trial.h"
#include "jit/cpu/linker.h"
#include "jit/cpu/tiles.h"
#include "jit/memory.h"
#include "support/element.h"
#ifdef __x86_64__
#include "jit/trapped_amx.h"
#endif

// Without AMX, these run its model.
namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;
using enum Float32MatmulPrecision;

MatmulEngine amx_engine(DType dtype, Float32MatmulPrecision precision = Highest) {
  try_amx();
  return MatmulEngine::on_amx(dtype, precision);
}

/// Operands of normally distributed values, in row-major order.
struct Operands {
  Operands(std::int64_t rows, std::int64_t columns, std::int64_t depth)
      : sizes{rows, columns, depth}, a(rows * depth), b(depth * columns) {
    std::mt19937 generator(static_cast<unsigned>(rows));
    std::normal_distribution<float> normal;
    for (std::vector<float>* values : {&a, &b}) std::ranges::generate(*values, [&] { return normal(generator); });
  }

  /// The matrix in `dtype`, row by row or column by column.
  static Matrix lay_out(const std::vector<float>& values, std::int64_t columns, DType dtype, bool transposed,
                        std::vector<std::byte>& memory) {
    const std::int64_t size = size_of(dtype);
    const std::int64_t rows = std::ssize(values) / columns;
    memory.resize(values.size() * size);
    const Matrix matrix{address_of(memory.data()), transposed ? size : columns * size, transposed ? rows * size : size};
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      store_element(pointer_to<std::byte>(matrix.from(i / columns, i % columns).address), dtype, values[i]);
    return matrix;
  }

  /// The product, added to `start` if there is one. Nothing around it may change.
  std::vector<float> product(const MatmulEngine& engine, DType dtype = DType::Float32, bool a_transposed = false,
                             bool b_transposed = false, std::optional<float> start = {}) const {
    const auto [rows, columns, depth] = sizes;
    KernelBatch kernels;
    const Packer pack_a(kernels, engine.pack_a(dtype));
    const Packer pack_b(kernels, engine.pack_b(dtype, columns, b_transposed));
    const Multiplier multiplier(kernels, engine, dtype, columns, a_transposed);
    kernels.load();
    static std::vector<KernelHandle> kept;
    std::ranges::copy(kernels.take_latest(), std::back_inserter(kept));

    std::vector<std::byte> a_memory;
    std::vector<std::byte> b_memory;
    const Matrix left = lay_out(a, depth, dtype, a_transposed, a_memory);
    Scratch scratch;
    const Address memory = address_of(scratch.reserve(pack_a.bytes(depth, rows) + pack_b.bytes(depth, columns)));
    const Panels right = pack_b.pack(lay_out(b, columns, dtype, b_transposed, b_memory), depth, columns,
                                     memory + pack_a.bytes(depth, rows));
    const float around = start.value_or(7);
    std::vector<float> padded((rows + 1) * (columns + 1), around);
    multiplier.multiply(a_transposed ? pack_a.pack(left.transposed(), depth, rows, memory).as_strips(4)
                                     : multiplier.strips_of(left, rows, depth, memory),
                        right, {address_of(padded.data()), 4 * (columns + 1), 4}, sizes, start.has_value());
    std::vector<float> c;
    for (std::int64_t i = 0; i < std::ssize(padded); ++i) {
      if (i / (columns + 1) < rows && i % (columns + 1) < columns) {
        c.push_back(padded[i]);
      } else {
        EXPECT_EQ(padded[i], around);
      }
    }
    return c;
  }

  double exact(std::int64_t i) const {
    double sum = 0;
    for (std::int64_t k = 0; k < sizes.depth; ++k)
      sum += double{a[i / sizes.columns * sizes.depth + k]} * b[k * sizes.columns + i % sizes.columns];
    return sum;
  }

  double error_of(const std::vector<float>& c) const {
    double errors = 0;
    double squares = 0;
    for (std::int64_t i = 0; i < std::ssize(c); ++i) {
      const double expected = exact(i);
      errors += (c[i] - expected) * (c[i] - expected);
      squares += expected * expected;
    }
    return std::sqrt(errors / squares);
  }

  Multiplier::Sizes sizes;
  std::vector<float> a;
  std::vector<float> b;
};

TEST(Amx, MultipliesIntegersExactlyAtEveryEdgeAndInEveryLayout) {
  for (Operands operands : {Operands(1, 2, 3), {16, 17, 32}, {17, 16, 33}, {33, 65, 47}, {64, 31, 64}}) {
    for (std::vector<float>* values : {&operands.a, &operands.b}) {
      for (float& value : *values) value = std::round(20 * value);
    }
    for (const DType dtype : {DType::Float32, DType::BFloat16}) {
      for (int layout = 0; layout < 4; ++layout) {
        const std::optional<float> start = layout % 3 == 0 ? std::optional(5.0F) : std::nullopt;
        const std::vector<float> c =
            operands.product(amx_engine(dtype), dtype, layout / 2 != 0, layout % 2 != 0, start);
        for (std::int64_t i = 0; i < std::ssize(c); ++i)
          ASSERT_EQ(c[i], operands.exact(i) + start.value_or(0)) << name_of(dtype) << " " << layout << " " << i;
      }
    }
  }
}

TEST(Amx, SixProductsErrLessThanFmaFromTheLeastDepthOn) {
  EXPECT_FALSE(MatmulEngine::suits_amx(DType::Float32, 1000, 1000, 63));
  for (const std::int64_t depth : {64, 65, 192}) {
    // As they are; all positive; at either end of the safe range; and over many magnitudes.
    for (int kind = 0; kind < 5; ++kind) {
      Operands operands(32, 32, depth);
      for (std::vector<float>* values : {&operands.a, &operands.b}) {
        for (float& x : *values)
          x = kind == 1   ? std::abs(x)
              : kind == 2 ? x * 0x1p-60F
              : kind == 3 ? x * 0x1p12F
              : kind == 4 ? x * std::exp(x)
                          : x;
      }
      EXPECT_LT(operands.error_of(operands.product(amx_engine(DType::Float32))),
                operands.error_of(operands.product(engine_for(DType::Float32))))
          << depth << " " << kind;
    }
  }
}

TEST(Amx, EachLowerPrecisionKeepsTheBitsThatItPromises) {
  const Operands operands(32, 32, 128);
  EXPECT_THAT(operands.error_of(operands.product(amx_engine(DType::Float32, High))),
              testing::AllOf(testing::Gt(1e-6), testing::Lt(0x1p-16)));
  EXPECT_THAT(operands.error_of(operands.product(amx_engine(DType::Float32, Medium))),
              testing::AllOf(testing::Gt(1e-3), testing::Lt(0x1p-8)));
  EXPECT_EQ(amx_engine(DType::Float16, Medium).products, 6);
}

TEST(Amx, AnUnsafeValueGivesItsRowOrColumnTheBitsOfFmaAndNoOther) {
  using Limits = std::numeric_limits<float>;
  const Operands safe(40, 40, 70);
  for (const Float32MatmulPrecision precision : {Highest, High}) {
    const std::vector<float> before = safe.product(amx_engine(DType::Float32, precision));
    for (const float value : {Limits::infinity(), Limits::quiet_NaN(), -Limits::max(), Limits::denorm_min(),
                              0x1.234568p-97F, 0x1.234568p79F, 0x1.234568p78F}) {
      Operands operands = safe;
      operands.a[35 * 70 + 69] = operands.b[20 * 40 + 3] = value;
      const std::vector<float> c = operands.product(amx_engine(DType::Float32, precision));
      const std::vector<float> by_fma = operands.product(engine_for(DType::Float32));
      for (std::size_t i = 0; i < c.size(); ++i)
        ASSERT_THAT(c[i], testing::NanSensitiveFloatNear(i / 40 == 35 || i % 40 == 3 ? by_fma[i] : before[i], 0))
            << value << " " << i;
    }
  }
}

TEST(Amx, SubnormalProductsOfSafeValuesAreKept) {
  Operands operands(1, 1, 2);
  operands.a = {0x1.8p-70F, 0x1p-96F};
  operands.b = {0x1p-70F, 0x1p-50F};
  EXPECT_THAT(operands.product(amx_engine(DType::Float32)), testing::ElementsAre(0x1.8p-140F + 0x1p-146F));
}

TEST(Amx, TheTrialRefusesAnEngineThatIsLessExact) {
  const auto agrees = [](const MatmulEngine& engine, DType dtype) {
    KernelBatch kernels;
    return agrees_with_fma(kernels, engine, dtype);
  };
  EXPECT_TRUE(agrees(amx_engine(DType::Float32), DType::Float32));
  EXPECT_TRUE(agrees(amx_engine(DType::BFloat16), DType::BFloat16));
  testing::internal::CaptureStderr();
  EXPECT_FALSE(agrees(amx_engine(DType::Float32, High), DType::Float32));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("so matmuls use FMA"));
}

// Or a convolution's bits would depend on whether some other program had had a matmul.
TEST(Amx, IsTriedBeforeAConvolutionBecomesAMatmul) {
  ir::Builder builder;
  const ir::Value image = builder.input(DType::Float32, {1, 2, 4}, {8, 4, 1});
  const ir::Value weight = builder.input(DType::Float32, {4, 4, 1}, {4, 1, 0});
  builder.program.outputs = {wide_convolution(ir::Op::Convolution, image, weight, image.shape(), {}).id};
  EXPECT_EQ(Core(builder.program, 0, Device::cpu()).report().matmuls, 1);
  const bool was_ready = amx_is_ready();
  try_amx();
  EXPECT_EQ(was_ready, amx_is_ready());
}

TEST(Amx, TheSystemPermitsItOnlyWhereTheProcessorHasIt) {
  const bool has_amx = detect_target("native").features.find("+amx-tile") != std::string::npos;
  EXPECT_EQ(request_amx_permission(), has_amx);
}

TEST(Amx, CompilesForSapphireRapids) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  const Target xeon{"x86_64-unknown-linux-gnu", "sapphirerapids", "", 64, 32, PairDot::None, Amx::Native};
  // Instructions of the map 0F38 with a VEX prefix, by their further prefix and their opcode.
  const auto count = [](std::string_view code, int prefix, char opcode) {
    int found = 0;
    for (std::size_t i = 0; i + 4 <= code.size(); ++i)
      found += static_cast<int>(code[i] == '\xC4' && (code[i + 1] & 0x1F) == 2 && (code[i + 2] & 0x87) == prefix &&
                                code[i + 3] == opcode);
    return found;
  };
  for (const Float32MatmulPrecision precision : {Highest, High, Medium}) {
    const MatmulEngine engine = MatmulEngine::on_amx(DType::Float32, precision);
    const std::string code = compile(engine.tile(100), xeon);
    EXPECT_EQ(count(code, 2, 0x5C), (4 + 2) * engine.products);  // tdpbf16ps, in a whole tile and in half of one.
    EXPECT_EQ(count(code, 0, 0x49), 2);                          // ldtilecfg and tilerelease.
  }
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    const MatmulEngine engine = MatmulEngine::on_amx(dtype, Highest);
    EXPECT_EQ(count(compile(engine.pack_b(dtype, 100, true), xeon), 0, 0x49), 0);
  }
}

#ifdef __x86_64__
TEST(Amx, TheRealInstructionsGiveTheModelsBitsAndSetTheTilesUpInEachCall) {
  const bool is_trapped = !request_amx_permission();
  Target model = host_target();
  model.amx = Amx::Emulated;
  Target real = host_target();
  real.amx = Amx::Native;
  real.features += real.features.empty() ? "+amx-tile,+amx-bf16" : ",+amx-tile,+amx-bf16";
  Operands operands(45, 40, 70);
  operands.a[0] = 0x1p-130F;
  operands.b[1] = 0x1p-125F;
  const auto [rows, columns, depth] = operands.sizes;
  for (const Float32MatmulPrecision precision : {Highest, High, Medium}) {
    const MatmulEngine engine = amx_engine(DType::Float32, precision);
    PackKernel along_depth = engine.pack_a(DType::Float32);
    along_depth.transposed = true;
    KernelBatch kernels;
    const Packer pack_a(kernels, along_depth);
    const Packer pack_b(kernels, engine.pack_b(DType::Float32, columns, false));
    kernels.load();
    Scratch scratch;
    const Address memory = address_of(scratch.reserve(2 * pack_a.bytes(depth, rows)));
    const Panels a = pack_a.pack({address_of(operands.a.data()), 4, 4 * depth}, depth, rows, memory);
    const Panels b = pack_b.pack({address_of(operands.b.data()), 4 * columns, 4}, depth, columns,
                                 memory + pack_a.bytes(depth, rows));
    const auto product = [&](const LinkedObject& tile) {
      std::vector<float> c(operands.sizes.rows * operands.sizes.columns);
      const TileArgs args{a.address,
                          0,
                          0,
                          a.stride,
                          b.address,
                          b.stride,
                          address_of(c.data()),
                          4 * operands.sizes.columns,
                          operands.sizes.rows,
                          operands.sizes.columns,
                          operands.sizes.depth,
                          0};
      reinterpret_cast<TileFunction>(tile.entry())(&args);
      return c;
    };
    const std::vector<float> expected = product(LinkedObject(compile(engine.tile(columns), model), entry_name));
    EXPECT_LT(operands.error_of(expected), 0x1p-8);
    const LinkedObject tile(compile(engine.tile(columns), real), entry_name);
    test::TrappedAmx unit;
    for (int call = 0; call < 2; ++call) {
      if (is_trapped) unit.reshape();
      EXPECT_EQ(product(tile), expected);
      EXPECT_TRUE(unit.is_released());
    }
    EXPECT_EQ(unit.faults, 0);
    EXPECT_EQ(unit.instructions > 0, is_trapped);
  }
}
#endif

}  // namespace
}  // namespace warmfuse::exec::cpu
