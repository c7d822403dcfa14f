#include "codegen/cpu/vector_math.h"

#include <gtest/gtest.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/TargetSelect.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <memory>
#include <string>
#include <vector>

namespace warmfuse::codegen::cpu {
namespace {

using ir::Op;

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

enum class Target : std::uint8_t { Host, Generic };

/// One function on vectors of `lanes` elements of `T`, as machine code.
template <class T>
class Compiled {
 public:
  Compiled(Op op, unsigned lanes, Target target = Target::Host) : lanes_(lanes) {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    auto machine = llvm::cantFail(llvm::orc::JITTargetMachineBuilder::detectHost());
    if (target == Target::Generic) machine = llvm::orc::JITTargetMachineBuilder(machine.getTargetTriple());
    jit_ = llvm::cantFail(llvm::orc::LLJITBuilder().setJITTargetMachineBuilder(machine).create());
    llvm::cantFail(jit_->addIRModule(emit(op)));
    function_ = llvm::cantFail(jit_->lookup("apply")).template toPtr<void(T*, const T*)>();
  }

  /// `exponents` is for Pow.
  std::vector<T> operator()(std::vector<T> values, std::vector<T> exponents = {}) const {
    const std::size_t count = values.size();
    values.resize(count + lanes_);
    exponents.resize(count + lanes_);
    for (std::size_t i = 0; i < count; i += lanes_) function_(&values[i], &exponents[i]);
    values.resize(count);
    return values;
  }

 private:
  llvm::orc::ThreadSafeModule emit(Op op) const {
    auto context = std::make_unique<llvm::LLVMContext>();
    auto module = std::make_unique<llvm::Module>("test", *context);
    llvm::IRBuilder<> builder(*context);
    llvm::Type* vector = llvm::FixedVectorType::get(llvm::Type::getScalarTy<T>(*context), lanes_);
    auto* type = llvm::FunctionType::get(builder.getVoidTy(), {builder.getPtrTy(), builder.getPtrTy()}, false);
    auto* function = llvm::Function::Create(type, llvm::Function::ExternalLinkage, "apply", *module);
    builder.SetInsertPoint(llvm::BasicBlock::Create(*context, "entry", function));
    const llvm::Align align(alignof(T));
    llvm::Value* x = builder.CreateAlignedLoad(vector, function->getArg(0), align);
    llvm::Value* y = builder.CreateAlignedLoad(vector, function->getArg(1), align);
    llvm::Value* result = op == Op::Pow ? call_per_lane(builder, "pow", {x, y}) : emit_math(builder, op, x);
    builder.CreateAlignedStore(result, function->getArg(0), align);
    builder.CreateRetVoid();
    EXPECT_FALSE(llvm::verifyModule(*module, &llvm::errs()));
    return {std::move(module), std::move(context)};
  }

  unsigned lanes_;
  std::unique_ptr<llvm::orc::LLJIT> jit_;
  void (*function_)(T*, const T*) = nullptr;
};

struct Function {
  const char* name;
  Op op;
  double (*exact)(double);
  /// The bound that vector_math.h states.
  double max_ulp;
  /// No result lies outside [low, high].
  double low;
  double high;
};

void PrintTo(const Function& function, std::ostream* stream) { *stream << function.name; }

double sigmoid(double x) { return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)); }

constexpr auto functions = std::to_array<Function>({
    {"exp", Op::Exp, std::exp, 1.99, 0, inf},
    {"expm1", Op::Expm1, std::expm1, 1.53, -1, inf},
    {"log", Op::Log, std::log, 0.92, -inf, inf},
    {"log1p", Op::Log1p, std::log1p, 0.91, -inf, inf},
    {"sin", Op::Sin, std::sin, 1.86, -1, 1},
    {"cos", Op::Cos, std::cos, 1.85, -1, 1},
    {"tanh", Op::Tanh, std::tanh, 3.00, -1, 1},
    {"sigmoid", Op::Sigmoid, sigmoid, 3.50, 0, 1},
    {"erf", Op::Erf, std::erf, 3.71, -1, 1},
});

/// The error in units of the last place of `exact`. A wrong NaN, infinity or sign is infinitely wrong.
double ulp_error(float actual, double exact) {
  if (std::isnan(exact) || std::isnan(actual)) return std::isnan(exact) == std::isnan(actual) ? 0 : inf;
  if (std::signbit(actual) != std::signbit(exact)) return inf;
  if (std::isinf(static_cast<float>(exact))) return std::isinf(actual) ? 0 : inf;
  const auto binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(exact) & 0x7FF0000000000000);
  return std::abs(actual - exact) / std::max(binade * 0x1p-23, 0x1p-149);
}

/// The floats whose bits are first, first + stride, ... below `end`.
std::vector<float> bit_patterns(std::uint64_t first, std::uint64_t end, std::uint64_t stride) {
  std::vector<float> values;
  for (std::uint64_t bits = first; bits < end; bits += stride) {
    values.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  return values;
}

template <class T>
void expect_identical(T actual, T expected, double argument) {
  const bool same =
      std::isnan(expected) ? std::isnan(actual) : actual == expected && std::signbit(actual) == std::signbit(expected);
  EXPECT_TRUE(same) << "at " << argument << ": " << actual << " is not " << expected;
}

constexpr std::uint64_t all_patterns = std::uint64_t{1} << 32;

class VectorMath : public ::testing::TestWithParam<Function> {};

// WARMFUSE_TEST_STRIDE=1 measures every float, in one to four minutes per function if this file is optimised.
TEST_P(VectorMath, StaysWithinItsStatedErrorAndRange) {
  const Function& function = GetParam();
  const char* setting = std::getenv("WARMFUSE_TEST_STRIDE");
  const std::uint64_t stride = setting != nullptr ? std::stoull(setting) : 4099;
  const std::uint64_t batch = stride * 4096;
  const Compiled<float> compiled(function.op, 8);

  double worst = 0;
  float worst_at = 0;
  std::int64_t out_of_range = 0;
  for (std::uint64_t first = 0; first < all_patterns; first += batch) {
    const std::vector<float> x = bit_patterns(first, std::min(first + batch, all_patterns), stride);
    const std::vector<float> y = compiled(x);
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (y[i] < function.low || y[i] > function.high) ++out_of_range;
      const double error = ulp_error(y[i], function.exact(x[i]));
      if (error > worst) {
        worst = error;
        worst_at = x[i];
      }
    }
  }
  std::cout << function.name << ": " << worst << " ULP at " << worst_at << '\n';
  EXPECT_LE(worst, function.max_ulp);
  EXPECT_EQ(out_of_range, 0);
}

TEST_P(VectorMath, IsExactAtZerosLimitsAndNan) {
  const Function& function = GetParam();
  const std::vector<float> x = {0.0F, -0.0F, inf, -inf, not_a_number, 1e30F, -1e30F, 200, -200, 1, -1};
  const std::vector<float> y = Compiled<float>(function.op, 8)(x);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const auto exact = static_cast<float>(function.exact(x[i]));
    const bool special = !std::isnormal(exact) || std::abs(exact) == 1 || exact == 0.5F;
    if (special) expect_identical(y[i], exact, x[i]);
  }
}

TEST_P(VectorMath, GivesTheSameBitsAtAnyWidthBesideAnyNeighboursOnAnyTarget) {
  // A stride this large puts tiny, moderate and huge arguments in one vector.
  std::vector<float> x(4000);
  for (std::uint32_t i = 0; i < x.size(); ++i) x[i] = std::bit_cast<float>(i * 0x9E3779B9U);
  const Op op = GetParam().op;
  const std::vector<float> alone = Compiled<float>(op, 1)(x);
  for (const auto& y :
       {Compiled<float>(op, 3)(x), Compiled<float>(op, 32)(x), Compiled<float>(op, 4, Target::Generic)(x)}) {
    for (std::size_t i = 0; i < x.size(); ++i) expect_identical(y[i], alone[i], x[i]);
  }
}

TEST_P(VectorMath, MatchesTheCLibraryOnDoubles) {
  const std::vector<double> x = {0.0, -0.0, inf, -inf, not_a_number, 1e-310, 0.3, -0.7, 1, -1, 25, -720, 1e300};
  const std::vector<double> y = Compiled<double>(GetParam().op, 4)(x);
  for (std::size_t i = 0; i < x.size(); ++i) expect_identical(y[i], GetParam().exact(x[i]), x[i]);
}

INSTANTIATE_TEST_SUITE_P(Each, VectorMath, ::testing::ValuesIn(functions), ::testing::PrintToStringParamName());

template <class T>
void expect_pow_matches_the_c_library() {
  const std::vector<T> values = {0.0, -0.0, 1, -1, 0.5, 2, -2, 3, -3.5, 200, inf, -inf, not_a_number};
  const Compiled<T> compiled(Op::Pow, 4);
  for (const T exponent : values) {
    const std::vector<T> y = compiled(values, std::vector<T>(values.size(), exponent));
    for (std::size_t i = 0; i < values.size(); ++i) expect_identical(y[i], std::pow(values[i], exponent), values[i]);
  }
}

TEST(VectorPow, MatchesTheCLibrary) {
  expect_pow_matches_the_c_library<float>();
  expect_pow_matches_the_c_library<double>();
}

}  // namespace
}  // namespace warmfuse::codegen::cpu
