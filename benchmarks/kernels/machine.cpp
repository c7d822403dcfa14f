#include "machine.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "codegen/cpu/target.h"
#include "jit/cpu/thread_pool.h"
#include "jit/memory.h"
#include "measure.h"

namespace benchmarks {
namespace {

namespace cpu = warmfuse::exec::cpu;

constexpr std::int64_t rounds = 200'000;
constexpr int chains = 12;  // More than the latency times the units of any processor that has sixteen registers.

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

template <class Vector>
[[gnu::always_inline]] inline void multiply_add() {
  const volatile float half = 0.5F;
  const Vector factor = Vector{} + half;
  Vector sums[chains];  // NOLINT(*-avoid-c-arrays): a template argument would lose the vector's alignment.
  for (int i = 0; i < chains; ++i) sums[i] = factor * static_cast<float>(i);
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  Vector total = {};
  for (const Vector& sum : sums) total += sum;
  [[maybe_unused]] const volatile float kept = total[0];
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_add_512() { multiply_add<Floats16>(); }
[[gnu::target("avx2,fma")]] void multiply_add_256() { multiply_add<Floats8>(); }
#endif

void multiply_add_with([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes == 64) return multiply_add_512();
  if (vector_bytes == 32) return multiply_add_256();
#endif
  multiply_add<Floats4>();
}

}  // namespace

double best_seconds(const std::function<void()>& call) {
  double best = std::numeric_limits<double>::infinity();
  const Clock::time_point first = Clock::now();
  for (int calls = 0; calls < 5 || ms_since(first) < 50; ++calls) {
    const Clock::time_point start = Clock::now();
    call();
    best = std::min(best, ms_since(start) / 1e3);
  }
  return best;
}

double fma_peak() {
  const int vector_bytes = warmfuse::codegen::cpu::host_target().vector_bytes;
  const int threads = cpu::thread_count();
  const double seconds =
      best_seconds([&] { cpu::parallel_for(threads, [&](std::int64_t) { multiply_add_with(vector_bytes); }); });
  return 2.0 * rounds * chains * threads * vector_bytes / sizeof(float) / seconds;
}

double copy_seconds(std::int64_t bytes) {
  warmfuse::exec::Buffer from(bytes);
  const warmfuse::exec::Buffer to(bytes);
  from.zero();
  const std::int64_t threads = cpu::thread_count();
  return best_seconds([&] {
    cpu::parallel_for(threads, [&](std::int64_t part) {
      const std::int64_t first = part * bytes / threads;
      std::memcpy(to.data() + first, from.data() + first,
                  static_cast<std::size_t>((part + 1) * bytes / threads - first));
    });
  });
}

}  // namespace benchmarks
