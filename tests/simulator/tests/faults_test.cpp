// Faults planted in kernels. Each kernel is clean when its last argument is 0, and the tests run that twin too.
#include <array>

#include "simulator/tests/fixture.h"

namespace warmfuse::simulator {
namespace {

constexpr const char* faults_source = R"(
// Divides each row of 256 by its sum.
KERNEL __launch_bounds__(64) normalize(const float* x, float* y, int fault) {
  __shared__ float partial[2], total[1];
  float4 v = *(const float4*)(x + blockIdx.x * 256 + t * 4 + (fault == 1 ? 4 : fault == 2 ? 1 : 0));
  float sum = fault == 8 ? y[blockIdx.x * 256 + t * 4] : 0;
  sum += v.x + v.y + v.z + (fault == 9 ? -v.w : v.w);
  if (fault == 7 && t % 32 >= 16) return;
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (t % 32 == 0 && !(fault == 10 && t == 32)) partial[t / 32 + (fault == 3)] = sum;
  if (fault != 4) __syncthreads();
  if (t == 63) total[0] = partial[0] + partial[1];
  if (fault == 6 && t >= 32) return;
  __syncthreads();
  float scale = 1 / total[0];
  if (fault != 5) __syncthreads();
  if (t == 0) ((volatile float*)total)[0] = 0;
  *(float4*)(y + blockIdx.x * 256 + t * 4) = make_float4(v.x * scale, v.y * scale, v.z * scale, v.w * scale);
}

KERNEL add_up(const float* x, float* total, int fault) {
  if (!fault) atomicAdd(total, x[blockIdx.x * 32 + t]);
  else if (t == 0) *total += x[blockIdx.x];
}

KERNEL twice(const float* __restrict__ x, float* __restrict__ y) { y[t] = 2 * x[t]; }
KERNEL twice_in_place(const float* x, float* y) { y[t] = 2 * x[t]; }

KERNEL rotate(float* y, int fault) {
  __shared__ float s[32];
  s[t] = t;
  if (!fault) __syncwarp();
  y[t] = s[(t + 1) % 32];
}

KERNEL half_shuffle(float* y, unsigned mask) {
  float v = t;
  if (t < 16) v = __shfl_xor_sync(mask, v, 1);
  __syncthreads();
  y[t] = v;
}

KERNEL two_barriers(float* y, int split) {
  if (t < split) {
    asm volatile("bar.sync 0;");
    y[t] = 1;
  } else {
    y[t] = 2;
    asm volatile("bar.sync 1;");
  }
}

KERNEL local_array(float* y, int written, int index) {
  float a[16];
  for (int i = 0; i < written; ++i) a[i] = i * t;
  y[t] = a[index];
}

struct Table { int values[100]; };
KERNEL look_up(const __grid_constant__ Table table, int* y, int first) { y[t] = table.values[first + t]; }

KERNEL dynamic(float* y) {
  extern __shared__ float s[];
  s[t] = t;
  __syncthreads();
  y[t] = s[31 - t];
}

KERNEL narrow(const float* x, unsigned char* y, int divisor) { y[(blockIdx.x * 32 + t) / divisor] = x[t]; }
KERNEL raise_flag(int* flag) { *flag = 1; }

// The block that finishes last adds up what all wrote.
KERNEL last_block(float* partial, unsigned* tickets, float* y, int fault) {
  __shared__ bool last;
  partial[blockIdx.x * 64 + t] = blockIdx.x;
  if (fault != 1) __threadfence();
  if (fault != 2) __syncthreads();
  if (t == 0) last = atomicAdd(tickets, 1) == gridDim.x - 1;
  __syncthreads();
  if (!last) return;
  float sum = 0;
  for (int i = 0; i < gridDim.x; ++i) sum += ((volatile float*)partial)[i * 64 + t];
  y[t] = sum;
  if (t == 0) *tickets = 0;
}
)";

class Faults : public Simulator {
 protected:
  static CUmodule module() {
    static const auto loaded = load(faults_source);
    return loaded;
  }

  CUresult normalize(int fault, unsigned threads = 64) {
    result = allocate(512 * sizeof(float));
    return run(module(), "normalize", {2, threads}, ramp(512), result, fault);
  }

  bool is_normalized() {
    const auto y = download(result, 512);
    for (int i = 0; i < 512; ++i) {
      if (!(std::abs(y[i] - i / (i < 256 ? 32640.0 : 98176.0)) < 1e-8)) return false;
    }
    return true;
  }

  CUdeviceptr result = 0;
};

constexpr CUresult illegal = CUDA_ERROR_ILLEGAL_ADDRESS, failed = CUDA_ERROR_LAUNCH_FAILED;

TEST_F(Faults, WrongArithmeticShowsInTheValues) {
  ok(normalize(0));
  EXPECT_TRUE(is_normalized());
  ok(normalize(9));
  EXPECT_FALSE(is_normalized());
}

TEST_F(Faults, DiagnosisNamesTheKernelTheThreadAndTheInstruction) {
  EXPECT_EQ(normalize(1), illegal);
  const std::string diagnosis = control()->diagnosis();
  for (const char* part : {"out of bounds: 16 bytes at offset 2048", "kernel normalize", "thread (63, 0, 0)",
                           "block (1, 0, 0)", "PTX line", "ld.global.v4"}) {
    EXPECT_NE(diagnosis.find(part), std::string::npos) << part;
  }
}

TEST_F(Faults, BadAddresses) {
  EXPECT_TRUE(caught(normalize(2), CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access: 16 bytes"));
  EXPECT_TRUE(caught(normalize(3), illegal, "out of bounds: 4 bytes at offset 8 of shared"));
  std::array<float, 32> host{};
  EXPECT_TRUE(caught(run(module(), "twice", {}, host.data(), allocate(128)), illegal, "host pointer"));
  EXPECT_TRUE(caught(run(module(), "twice", {}, nullptr, allocate(128)), illegal, "null pointer"));
  EXPECT_TRUE(caught(run(module(), "twice", {}, ramp(32), allocate(128) - 4), illegal, "at offset -4"));
}

TEST_F(Faults, MissingBarriers) {
  EXPECT_TRUE(caught(normalize(4), failed, "race within a block"));
  EXPECT_TRUE(caught(normalize(5), failed, "race within a warp"));
  const CUdeviceptr y = allocate(128);
  ok(run(module(), "rotate", {}, y, 0));
  EXPECT_EQ(download(y, 32)[30], 31);
  EXPECT_TRUE(caught(run(module(), "rotate", {}, y, 1), failed, "race within a warp"));
}

TEST_F(Faults, DivergentBarriers) {
  EXPECT_TRUE(caught(normalize(6), failed, "divergent barrier: thread 32 ended"));
  ok(run(module(), "two_barriers", {1, 64}, allocate(256), 64));
  EXPECT_TRUE(caught(run(module(), "two_barriers", {1, 64}, allocate(256), 32), failed, "thread 32 waits at another"));
}

TEST_F(Faults, ShuffleMasks) {
  EXPECT_TRUE(caught(normalize(7), failed, "shuffle from an absent lane"));
  const CUdeviceptr y = allocate(128);
  ok(run(module(), "half_shuffle", {}, y, 0xFFFFU));
  EXPECT_EQ(download(y, 32)[14], 15);
  EXPECT_TRUE(caught(run(module(), "half_shuffle", {}, y, ~0U), failed, "divergent warp"));
  EXPECT_TRUE(caught(run(module(), "half_shuffle", {}, y, 0xFFU), failed, "bad lane mask"));
}

TEST_F(Faults, UninitialisedReads) {
  EXPECT_TRUE(caught(normalize(8), failed, "uninitialised read: 4 bytes at offset 0 of an allocation"));
  EXPECT_TRUE(caught(normalize(10), failed, "was never written"));
  const CUdeviceptr x = ramp(512);
  ok(cuMemsetD32Async(x + 12, poison_word, 1, stream));
  EXPECT_TRUE(caught(run(module(), "normalize", {2, 64}, x, allocate(2048), 0), failed, "byte 12 was never written"));
}

TEST_F(Faults, LocalArrays) {
  const CUdeviceptr y = allocate(128);
  ok(run(module(), "local_array", {}, y, 16, 15));
  EXPECT_EQ(download(y, 32)[3], 45);
  EXPECT_TRUE(
      caught(run(module(), "local_array", {}, y, 8, 9), failed, "uninitialised read: 4 bytes at offset 36 of local"));
  EXPECT_TRUE(caught(run(module(), "local_array", {}, y, 16, 16), illegal, "offset 64 of local"));
}

TEST_F(Faults, ParametersIndexedAtRunTime) {
  std::array<int, 100> table{};
  table[99] = 7;
  const CUdeviceptr y = allocate(128);
  ok(run(module(), "look_up", {}, table, y, 68));
  EXPECT_EQ(download<int>(y, 32)[31], 7);
  EXPECT_TRUE(caught(run(module(), "look_up", {}, table, y, 69), illegal, "offset 400 of parameter"));
}

TEST_F(Faults, DynamicSharedMemoryHasTheSizeOfTheLaunch) {
  const CUdeviceptr y = allocate(128);
  ok(run(module(), "dynamic", {1, 32, 128}, y));
  EXPECT_EQ(download(y, 32)[1], 30);
  EXPECT_TRUE(caught(run(module(), "dynamic", {1, 32, 124}, y), illegal, "offset 124 of shared"));
}

TEST_F(Faults, BlockLargerThanTheLaunchBounds) {
  EXPECT_TRUE(caught(normalize(0, 96), CUDA_ERROR_INVALID_VALUE, "launch bounds: normalize allows 64"));
}

TEST_F(Faults, PlainSumAcrossBlocks) {
  const CUdeviceptr total = ramp(1);
  ok(run(module(), "add_up", {2, 32}, ramp(64), total, 0));
  EXPECT_EQ(download(total, 1)[0], 2016);
  EXPECT_TRUE(caught(run(module(), "add_up", {2, 32}, ramp(64), total, 1), failed, "race between blocks"));
}

TEST_F(Faults, RestrictOnAliasedBuffers) {
  const CUdeviceptr x = ramp(32);
  ok(run(module(), "twice_in_place", {}, x, x));
  EXPECT_EQ(download(x, 32)[5], 10);
  EXPECT_TRUE(caught(run(module(), "twice", {}, x, x), failed, "write to read-only data"));
}

TEST_F(Faults, StoresRaceOnlyOnTheSameByteWithDifferentValues) {
  ok(run(module(), "narrow", {2, 32}, ramp(32), allocate(64), 1));
  ok(run(module(), "raise_flag", {2, 64}, allocate(4)));
  EXPECT_TRUE(caught(run(module(), "narrow", {2, 32}, ramp(32), allocate(64), 2), failed, "race within a warp"));
}

TEST_F(Faults, AFenceAndAnAtomicOrderBlocks) {
  const CUdeviceptr partial = allocate(1024), tickets = ramp(1), y = allocate(256);
  ok(run(module(), "last_block", {4, 64}, partial, tickets, y, 0));
  EXPECT_EQ(download(y, 64), std::vector<float>(64, 6));
  EXPECT_TRUE(caught(run(module(), "last_block", {4, 64}, partial, tickets, y, 1), failed, "race between blocks"));
  EXPECT_TRUE(caught(run(module(), "last_block", {4, 64}, partial, ramp(1), y, 2), failed, "race between blocks"));
}

}  // namespace
}  // namespace warmfuse::simulator
