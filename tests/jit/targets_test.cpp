#include <elf.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <llvm/Support/TargetSelect.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <future>
#include <vector>

#include "codegen/cpu/matmul_engine.h"
#include "jit/cpu/linker.h"
#include "jit/instruction.h"

// The schedules of processors other than the one that runs the tests.
namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;
using codegen::Access;
using codegen::Step;
using ::testing::_;
using ::testing::ElementsAre;

/// A, `rows` by `depth`, times B, with C padded by a row and a column of `untouched`.
struct Product {
  static constexpr float untouched = 0.5F;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
  std::vector<float> a;
  std::vector<float> b;
  bool transposed = false;

  /// With the target's tiles, in this processor's own instructions.
  std::vector<float> on(const Target& target, DType dtype) const { return on(target, MatmulEngine::of(target, dtype)); }
  std::vector<float> on(const Target& target, const MatmulEngine& engine) const {
    const DType dtype = engine.factors;
    const int width = engine.panel_width(columns);
    const LinkedObject pack(compile(engine.pack_b(dtype, columns, transposed), target), entry_name);
    const LinkedObject tile(compile(engine.tile(columns), target), entry_name);
    const std::int64_t size = size_of(dtype);
    const auto stored = [&](const std::vector<float>& values) {
      std::vector<std::byte> bytes(values.size() * size);
      for (std::size_t i = 0; i < values.size(); ++i) store_element(&bytes[i * size], dtype, values[i]);
      return bytes;
    };
    const std::vector<std::byte> left = stored(a);
    const std::vector<std::byte> right = stored(b);
    std::vector<float> c((rows + 1) * (columns + 1), untouched);
    const std::int64_t panel_stride = (depth + pack_depth_multiple) * width * 4;
    std::vector<std::byte> panels(static_cast<std::size_t>((columns / width + 1) * panel_stride));
    const PackArgs pack_args{address_of(right.data()),
                             size * (transposed ? depth : columns),
                             address_of(panels.data()),
                             panel_stride,
                             std::int64_t{4} * width,
                             depth,
                             columns};
    reinterpret_cast<PackFunction>(pack.entry())(&pack_args);
    const TileArgs tile_args{address_of(left.data()),
                             size * depth,
                             size,
                             size * depth * engine.tile_rows,
                             address_of(panels.data()),
                             panel_stride,
                             address_of(c.data()),
                             4 * (columns + 1),
                             rows,
                             columns,
                             depth,
                             0};
    reinterpret_cast<TileFunction>(tile.entry())(&tile_args);
    return c;
  }
};

Target with_registers(int vector_bytes, int vector_registers) {
  Target target = host_target();
  target.vector_bytes = vector_bytes;
  target.vector_registers = vector_registers;
  target.pair_dot = PairDot::Emulated;
  return target;
}

void expect_right_product(const Target& target, const MatmulEngine& engine, bool transposed, std::int64_t rows = 5) {
  constexpr std::int64_t depth = 19;
  constexpr std::int64_t columns = 75;
  Product product{rows, depth, columns, {}, {}, transposed};
  for (int i = 0; i < rows * depth; ++i) product.a.push_back(static_cast<float>(i - 40));
  for (int i = 0; i < depth * columns; ++i) product.b.push_back(static_cast<float>(i * 7 % 251 - 125));
  const std::vector<float> c = product.on(target, engine);
  for (std::int64_t i = 0; i <= rows; ++i) {
    for (std::int64_t j = 0; j <= columns; ++j) {
      float expected = i < rows && j < columns ? 0 : Product::untouched;
      for (std::int64_t k = 0; k < depth && i < rows && j < columns; ++k) {
        expected += product.a[i * depth + k] * product.b[transposed ? j * depth + k : k * columns + j];
      }
      ASSERT_EQ(c[i * (columns + 1) + j], expected) << i << ", " << j;
    }
  }
}

TEST(Targets, TheTilesOfEachRegisterFileMultiplyRightly) {
  for (const auto& [bytes, registers] : {std::pair(64, 32), {32, 16}, {16, 32}, {16, 16}}) {
    for (const bool transposed : {false, true}) {
      const Target target = with_registers(bytes, registers);
      expect_right_product(target, MatmulEngine::of(target, DType::Float32), transposed);
      if (registers == 32) expect_right_product(target, MatmulEngine::of(target, DType::BFloat16), transposed);
    }
  }
}

TEST(Targets, ATileOfAnyHeightMultipliesRightly) {
  MatmulEngine engine = MatmulEngine::of(host_target(), DType::Float32);
  for (const int height : {3, 8}) {
    engine.tile_rows = height;
    // A whole strip, and then each of the smaller tiles.
    for (int rest = 1; rest < height; rest += 2) expect_right_product(host_target(), engine, false, height + rest);
  }
}

TEST(Targets, ThePairDotProductFlushesSubnormals) {
  const Product product{1, 2, 2, {0x1p-130F, 0x1p-100F}, {0x1p100F, 0, 0, 0x1p-30F}};
  const Target target = with_registers(16, 16);
  EXPECT_THAT(product.on(target, DType::Float32), ElementsAre(0x1p-30F, 0x1p-130F, _, _, _, _));
  EXPECT_THAT(product.on(target, DType::BFloat16), ElementsAre(0, 0, _, _, _, _));
}

TEST(Targets, AKernelsCodeDoesNotDependOnWhatItsThreadCompiledBefore) {
  const MatmulEngine engine = MatmulEngine::of(host_target(), DType::Float32);
  const codegen::LoopKernel with_constants{.operands = {{DType::Float32, Access::Dense}},
                                           .steps = {{.kind = Step::Kind::Load, .operand = 0},
                                                     {.kind = Step::Kind::Compute, .op = ir::Op::Exp, .args = {0}}},
                                           .stores = {{.operand = 0, .value = 1}}};
  for (const Kernel& kernel : std::vector<Kernel>{with_constants, engine.tile(100),
                                                  engine.pack_b(DType::Float32, 100, true), with_constants}) {
    const auto code = [&] { return compile(kernel, host_target()); };
    EXPECT_EQ(code(), std::async(std::launch::async, code).get()) << to_string(kernel);
  }
}

void know_all_targets() {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
}

/// Counts the little-endian words of `code` that have `pattern` under `mask`, and the byte `next` after them.
int count_words(const std::string& code, std::uint32_t mask, std::uint32_t pattern, std::size_t step, int next = -1) {
  int count = 0;
  for (std::size_t i = 0; i + 5 <= code.size(); i += step) {
    std::uint32_t word = 0;
    std::memcpy(&word, &code[i], 4);
    if ((word & mask) == pattern && (next < 0 || code[i + 4] == next)) ++count;
  }
  return count;
}

TEST(Targets, BFloat16TilesUseTheDotInstruction) {
  know_all_targets();
  const Target zen4{"x86_64-unknown-linux-gnu", "znver4", "", 64, 32, PairDot::Native};
  const Target graviton3{"aarch64-unknown-linux-gnu", "neoverse-v1", "+bf16", 16, 32, PairDot::Native};
  const auto tile = [](const Target& target, DType dtype) {
    return compile(MatmulEngine::of(target, dtype).tile(100), target);
  };
  // EVEX.512.F3.0F38.W0 52 is vdpbf16ps; the other is bfdot on whole vectors.
  const auto vdpbf16ps = [](const std::string& code) { return count_words(code, 0x608707FF, 0x40060262, 1, 0x52); };
  const auto bfdot = [](const std::string& code) {
    return count_words(code, 0xFFE0FC00, 0x6E40FC00, 4) + count_words(code, 0xFFC0F400, 0x4F40F000, 4);
  };
  // A whole tile has an unrolled loop. It and each smaller one have a plain loop and a step for an odd depth.
  constexpr int tile_rows = 6;
  constexpr int expected = tile_rows * 4 * tile_unroll + (tile_rows * (4 + 3 + 2 + 1) + (4 + 2) * 4) * 2;
  EXPECT_EQ(vdpbf16ps(tile(zen4, DType::BFloat16)), expected);
  EXPECT_EQ(vdpbf16ps(tile(zen4, DType::Float32)), 0);
  EXPECT_EQ(bfdot(tile(graviton3, DType::BFloat16)), expected);
  EXPECT_EQ(bfdot(tile(graviton3, DType::Float32)), 0);
}

TEST(Targets, EachElementwiseOpCompilesForNeon) {
  know_all_targets();
  const Target neon{"aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32};
  for (const ir::OpInfo& op : ir::op_table::rows) {
    if (op.kind != ir::OpKind::Elementwise) continue;
    const bool on_integers = op.domain == ir::Domain::Integer || op.domain == ir::Domain::Bitwise;
    for (const DType dtype :
         on_integers ? std::array{DType::UInt8, DType::Int64} : std::array{DType::Float32, DType::Float64}) {
      const DType result = is_comparison(op.op) ? DType::Bool : op.op == ir::Op::Cast ? DType::Float16 : dtype;
      const DType first = op.op == ir::Op::Select ? DType::Bool : dtype;
      codegen::LoopKernel kernel;
      std::vector<int> arguments;
      for (int i = 0; i < op.arity; ++i) {
        kernel.operands.push_back({i == 0 ? first : dtype, Access::Dense});
        kernel.steps.push_back({.kind = Step::Kind::Load, .dtype = kernel.operands[i].dtype, .operand = i});
        arguments.push_back(i);
      }
      kernel.steps.push_back({.kind = Step::Kind::Compute, .dtype = result, .op = op.op, .args = arguments});
      kernel.operands.push_back({result, Access::Dense});
      kernel.stores = {{.operand = op.arity, .value = op.arity}};
      EXPECT_EQ(static_cast<unsigned char>(compile(kernel, neon).at(18)), EM_AARCH64) << to_string(kernel);
    }
  }
}

TEST(Targets, KernelsCompileForAvx512AndNeon) {
  know_all_targets();
  const codegen::LoopKernel normalise{
      .operands = {{DType::Float32, Access::Strided}, {DType::BFloat16, Access::Dense}},
      .steps = {{.kind = Step::Kind::Load, .operand = 0},
                {.kind = Step::Kind::Compute, .op = ir::Op::Exp, .args = {0}},
                {.kind = Step::Kind::Reduce, .op = ir::Op::Add, .args = {1}},
                {.kind = Step::Kind::Compute, .op = ir::Op::Div, .args = {1, 2}},
                {.kind = Step::Kind::Compute, .dtype = DType::BFloat16, .op = ir::Op::Cast, .args = {3}}},
      .stores = {{.operand = 1, .value = 4}}};
  const Target avx512{"x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32};
  const Target neon{"aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32};
  for (const auto& [target, elf_machine] : {std::pair(avx512, EM_X86_64), std::pair(neon, EM_AARCH64)}) {
    const MatmulEngine engine = MatmulEngine::of(target, DType::Float32);
    const int width = engine.panel_width(100);
    for (const Kernel& kernel : std::vector<Kernel>{
             normalise, engine.tile(100), TapKernel{DType::Float64, TapKernel::Form::AddsToWeights, 2, 8},
             PackKernel{DType::Float32, width, true}, engine.pack_a(DType::Float64),
             PackKernel{DType::BFloat16, width, true, true}, PackKernel{DType::BFloat16, width, false, true}}) {
      EXPECT_EQ(static_cast<unsigned char>(compile(kernel, target).at(18)), elf_machine) << to_string(kernel);
      EXPECT_NE(key_of(kernel, toolchain_key(target)), key_of(kernel, toolchain_key(detect_target("baseline"))));
    }
  }
}

}  // namespace
}  // namespace warmfuse::exec::cpu
