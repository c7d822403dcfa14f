#include <gtest/gtest.h>
#include <llvm/Support/TargetSelect.h>

#include <cstddef>
#include <numeric>
#include <vector>

#include "codegen/cpu/kernels.h"
#include "jit/cpu/linker.h"
#include "jit/instruction.h"

// The schedules of processors other than the one that runs the tests.
namespace warmfuse::exec::cpu {
namespace {

using namespace codegen::cpu;
using codegen::Access;
using codegen::Step;

/// Multiplies 5 by 19 and 19 by 75 with the given registers' tiles, in this processor's own instructions.
void expect_right_product(int vector_bytes, int vector_registers, bool transposed) {
  Target target = host_target();
  target.vector_bytes = vector_bytes;
  target.vector_registers = vector_registers;
  constexpr std::int64_t rows = 5;
  constexpr std::int64_t depth = 19;
  constexpr std::int64_t columns = 75;
  const int width = panel_width(target, DType::Float32, columns);
  const LinkedObject pack(compile(PackKernel{DType::Float32, width, transposed}, target), entry_name);
  const LinkedObject tile(compile(TileKernel{DType::Float32, width}, target), entry_name);

  std::vector<float> a(rows * depth);
  std::vector<float> b(depth * columns);
  std::iota(a.begin(), a.end(), -40.0F);
  std::iota(b.begin(), b.end(), -700.0F);
  constexpr float untouched = 0.5F;
  std::vector<float> c((rows + 1) * (columns + 1), untouched);
  const std::int64_t panel_stride = std::int64_t{24} * width * 4;
  std::vector<std::byte> panels(static_cast<std::size_t>((columns / width + 1) * panel_stride));
  const PackArgs pack_args{address_of(b.data()),
                           4 * (transposed ? depth : columns),
                           address_of(panels.data()),
                           panel_stride,
                           std::int64_t{4} * width,
                           depth,
                           columns};
  reinterpret_cast<PackFunction>(pack.entry())(&pack_args);
  const TileArgs tile_args{address_of(a.data()),
                           4 * depth,
                           4,
                           address_of(panels.data()),
                           panel_stride,
                           address_of(c.data()),
                           4 * (columns + 1),
                           rows,
                           columns,
                           depth,
                           0};
  reinterpret_cast<TileFunction>(tile.entry())(&tile_args);

  for (std::int64_t i = 0; i <= rows; ++i) {
    for (std::int64_t j = 0; j <= columns; ++j) {
      float expected = i < rows && j < columns ? 0 : untouched;
      for (std::int64_t k = 0; k < depth && i < rows && j < columns; ++k) {
        expected += a[i * depth + k] * b[transposed ? j * depth + k : k * columns + j];
      }
      ASSERT_EQ(c[i * (columns + 1) + j], expected) << i << ", " << j;
    }
  }
}

TEST(Targets, TheTilesOfEachRegisterFileMultiplyRightly) {
  for (const bool transposed : {false, true}) {
    expect_right_product(64, 32, transposed);
    expect_right_product(32, 16, transposed);
    expect_right_product(16, 32, transposed);
    expect_right_product(16, 16, transposed);
  }
}

TEST(Targets, KernelsCompileForAvx512AndNeon) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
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
  for (const auto& [target, elf_machine] : {std::pair(avx512, 62), std::pair(neon, 183)}) {
    const int width = panel_width(target, DType::Float32, 100);
    for (const Kernel& kernel :
         std::vector<Kernel>{normalise, TileKernel{DType::Float32, width}, PackKernel{DType::Float32, width, true},
                             PackKernel{DType::Float64, tile_rows, false}}) {
      EXPECT_EQ(static_cast<unsigned char>(compile(kernel, target).at(18)), elf_machine) << to_string(kernel);
      EXPECT_NE(key_of(kernel, toolchain_key(target)), key_of(kernel, toolchain_key(detect_target("baseline"))));
    }
  }
}

}  // namespace
}  // namespace warmfuse::exec::cpu
