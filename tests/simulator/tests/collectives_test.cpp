// What threads do together: shuffles, votes, atomics, calls on divergent paths, and a tensor-core product.
#include <array>

#include "simulator/halves.h"
#include "simulator/tests/fixture.h"

namespace warmfuse::simulator {
namespace {

constexpr const char* collectives_source = R"(
__device__ __noinline__ int2 triangle(const int* limit) {
  int sum = 0;
  for (int i = 1; i <= *limit; ++i) sum += i;
  return make_int2(sum, -sum);
}

KERNEL exchange(int* y) {
  __shared__ int shared[64];
  int own = t % 5;
  shared[t] = t % 7;
  y += t * 12;
  y[0] = __shfl_up_sync(~0u, t, 3, 8);
  y[1] = __shfl_down_sync(~0u, t, 3, 8);
  y[2] = __shfl_sync(~0u, t, 2, 16);
  y[3] = __shfl_xor_sync(t % 32 < 16 ? 0xFFFF : 0xFFFF0000, t, 5);
  y[4] = __ballot_sync(~0u, t % 4 == 0);
  y[5] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40);
  y[6] = __syncthreads_count(t % 3 == 0);
  y[7] = !!__syncthreads_or(t == 63) + 2 * !!__syncthreads_and(t != 63);
  y[8] = __reduce_add_sync(~0u, t);
  y[9] = __match_any_sync(~0u, t / 4);
  int2 sums = t % 3 ? triangle(t % 2 ? &own : &shared[t]) : make_int2(0, 0);
  y[10] = sums.x;
  y[11] = __shfl_xor_sync(~0u, sums.y, 1);
}

KERNEL atomics(int* y, double* total) {
  atomicAdd(y, t);
  atomicMin(y + 1, -t);
  atomicMax((unsigned*)y + 2, -t);
  atomicOr(y + 3, 1 << t % 8);
  atomicAdd(y + 5, atomicCAS(y + 4, 0, 9) == 0);
  atomicAdd(y + 7, atomicExch(y + 6, 1));
  atomicAdd(total, 0.5);
}

// C[16, 8] += A[16, 16] B[16, 8], all row-major, by way of shared memory.
KERNEL product(const unsigned short* a, const unsigned short* b, float* c, int fault) {
  __shared__ __align__(16) unsigned short sa[256], sb[128];
  auto at = [](void* p) { return (unsigned)__cvta_generic_to_shared(p); };
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(at(sa + t * 8)), "l"(a + t * 8));
  asm volatile("cp.async.commit_group;");
  // The last row of B is filled with zeros.
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" :: "r"(at(sb + t * 4)), "l"(b + t * 4), "r"(t < 30 ? 8 : 0));
  asm volatile("cp.async.commit_group;");
  if (fault == 1) asm volatile("cp.async.wait_group 1;"); else asm volatile("cp.async.wait_group 0;");
  if (fault != 2) __syncthreads();
  unsigned x[4], y[2];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at(sa + t % 16 * 16 + t / 16 * 8 + (fault == 3) * 4)));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(y[0]), "=r"(y[1]) : "r"(at(sb + t % 16 * 8)));
  if (fault == 4 && t == 31) return;
  float* d = c + t / 4 * 8 + t % 4 * 2;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[64]), "+f"(d[65])
               : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
}
)";

class Collectives : public Simulator {
 protected:
  static CUmodule module() {
    static const auto loaded = load(collectives_source);
    return loaded;
  }

  static int a(int i) { return i * 37 % 101 - 50; }
  static int b(int i) { return i * 53 % 89 - 44; }

  CUresult multiply(CUdeviceptr c, int fault) {
    std::vector<uint16_t> left(256), right(120);
    for (int i = 0; i < 256; ++i) left[i] = bfloat16.encode(a(i));
    for (int i = 0; i < 120; ++i) right[i] = bfloat16.encode(b(i));
    return run(module(), "product", {}, upload(left), upload(right), c, fault);
  }
};

TEST_F(Collectives, LanesExchangeValuesAndMeetAgainAfterDiverging) {
  const CUdeviceptr y = allocate(sizeof(int) * 64 * 12);
  ok(run(module(), "exchange", {1, 64}, y));
  using Row = std::array<int, 12>;
  const auto rows = download<Row>(y, 64);
  const auto triangle = [](int t) {
    const int n = t % 3 == 0 ? 0 : t % 2 ? t % 5 : t % 7;
    return n * (n + 1) / 2;
  };
  for (int t = 0; t < 64; ++t) {
    const Row expected = {t % 8 >= 3 ? t - 3 : t,
                          t % 8 < 5 ? t + 3 : t,
                          t / 16 * 16 + 2,
                          t ^ 5,
                          0x11111111,
                          t < 32 ? 2 : 1,
                          22,
                          1,
                          t < 32 ? 496 : 1520,
                          0xF << t % 32 / 4 * 4,
                          triangle(t),
                          -triangle(t ^ 1)};
    EXPECT_EQ(rows[t], expected) << "thread " << t;
  }
}

TEST_F(Collectives, AtomicsDoNotRaceWithEachOther) {
  const CUdeviceptr y = upload(std::vector<int>(8)), total = upload(std::vector<double>(1));
  ok(run(module(), "atomics", {3, 40}, y, total));
  EXPECT_EQ(download<int>(y, 8), (std::vector{2340, -39, -1, 255, 9, 1, 1, 119}));
  EXPECT_EQ(download<double>(total, 1)[0], 60);
}

TEST_F(Collectives, TensorCoresGiveThePlainProduct) {
  const CUdeviceptr c = ramp(128);
  ok(multiply(c, 0));
  const auto result = download(c, 128);
  for (int i = 0; i < 128; ++i) {
    int expected = i;
    for (int k = 0; k < 15; ++k) expected += a(i / 8 * 16 + k) * b(k * 8 + i % 8);
    EXPECT_EQ(result[i], expected) << "element " << i;
  }
}

TEST_F(Collectives, FaultsAroundTensorCoresAreCaught) {
  EXPECT_TRUE(caught(multiply(ramp(128), 1), CUDA_ERROR_LAUNCH_FAILED, "a cp.async that was not awaited"));
  EXPECT_TRUE(caught(multiply(ramp(128), 2), CUDA_ERROR_LAUNCH_FAILED, "race within a warp"));
  EXPECT_TRUE(caught(multiply(ramp(128), 3), CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access"));
  EXPECT_TRUE(caught(multiply(ramp(128), 4), CUDA_ERROR_LAUNCH_FAILED, "partial warp"));
}

}  // namespace
}  // namespace warmfuse::simulator
