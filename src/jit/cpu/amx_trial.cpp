#include "jit/cpu/amx_trial.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <vector>

#include "ir/random.h"
#include "jit/cpu/tiles.h"
#include "jit/memory.h"
#include "support/element.h"
#include "support/error.h"
#include "support/log.h"

namespace warmfuse::exec::cpu {
namespace {

enum class AmxState : std::uint8_t { Untried, Ready, Unusable };
constinit std::atomic amx_state = AmxState::Untried;

/// One engine's kernels for the trial's product.
class TrialProduct {
 public:
  static constexpr Multiplier::Sizes sizes{.rows = 45, .columns = 51, .depth = 71};

  TrialProduct(KernelBatch& kernels, const MatmulEngine& engine, DType dtype)
      : element_(size_of(dtype)),
        packer_(kernels, engine.pack_b(dtype, sizes.columns, false)),
        multiplier_(kernels, engine, dtype, sizes.columns) {}

  std::vector<float> of(const std::vector<std::byte>& a, const std::vector<std::byte>& b) const {
    Scratch memory;
    const Address panels = address_of(memory.reserve(packer_.bytes(sizes.depth, sizes.columns)));
    std::vector<float> c(sizes.rows * sizes.columns);
    multiplier_.multiply(
        Matrix{address_of(a.data()), sizes.depth * element_, element_},
        packer_.pack({address_of(b.data()), sizes.columns * element_, element_}, sizes.depth, sizes.columns, panels),
        {address_of(c.data()), sizes.columns * 4, 4}, sizes, false);
    return c;
  }

 private:
  std::int64_t element_;
  Packer packer_;
  Multiplier multiplier_;
};

/// Values between -1 and 1, but for the first.
std::vector<std::byte> trial_operand(DType dtype, std::int64_t count, double first) {
  std::vector<std::byte> bytes(count * size_of(dtype));
  for (std::int64_t i = 0; i < count; ++i)
    store_element(&bytes[i * size_of(dtype)], dtype, i == 0 ? first : 2 * ir::random_uniform(count, i) - 1);
  return bytes;
}

bool passes_trials(KernelBatch& kernels) {
  const codegen::cpu::Target& target = codegen::cpu::host_target();
  if (target.amx == codegen::cpu::Amx::Native && !request_amx_permission()) {
    log(Topic::Kernels, "the system does not let this process use AMX, so matmuls use FMA");
    return false;
  }
  return agrees_with_fma(kernels, MatmulEngine::on_amx(DType::Float32, Float32MatmulPrecision::Highest),
                         DType::Float32) &&
         agrees_with_fma(kernels, MatmulEngine::on_amx(DType::BFloat16, Float32MatmulPrecision::Highest),
                         DType::BFloat16);
}

}  // namespace

bool request_amx_permission() {
#ifdef SYS_arch_prctl
  // ARCH_REQ_XCOMP_PERM and the number of the tiles' state, which older headers lack.
  constexpr long request_permission = 0x1023;
  constexpr long tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

bool agrees_with_fma(KernelBatch& kernels, const MatmulEngine& engine, DType dtype) {
  const TrialProduct tried(kernels, engine, dtype);
  const TrialProduct trusted(kernels, engine_for(DType::Float32), dtype);
  kernels.load();
  constexpr Multiplier::Sizes sizes = TrialProduct::sizes;
  const std::vector<std::byte> a =
      trial_operand(dtype, sizes.rows * sizes.depth, std::numeric_limits<double>::infinity());
  const std::vector<std::byte> b = trial_operand(dtype, sizes.depth * sizes.columns, 0x1p-100);
  const std::vector<float> found = tried.of(a, b);
  const std::vector<float> expected = trusted.of(a, b);
  // Rounding stays below this, and leaving out the smallest three products does not.
  constexpr float tolerance = 1e-5F;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] == expected[i] || std::abs(found[i] - expected[i]) <= tolerance) continue;
    warn(fmt::format("AMX gives {} for a product of {} where FMA gives {}, so matmuls use FMA", found[i], dtype,
                     expected[i]));
    return false;
  }
  return true;
}

void try_amx() {
  if (amx_state != AmxState::Untried || codegen::cpu::host_target().amx == codegen::cpu::Amx::None) return;
  KernelBatch kernels;  // It also keeps a fork from copying the lock of the next line.
  static const bool passes = passes_trials(kernels);
  amx_state = passes ? AmxState::Ready : AmxState::Unusable;
}

bool amx_is_ready() { return amx_state == AmxState::Ready; }

}  // namespace warmfuse::exec::cpu
