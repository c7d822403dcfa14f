// Memory that another library's streams use too. The simulator runs a stream's work only when something waits for it,
// so each missing order gives wrong values.

#include <bit>
#include <cmath>
#include <memory>
#include <vector>

#include "cuda/gpu.h"
#include "jit/caller.h"
#include "jit/cuda/gpu.h"

namespace warmfuse::test {
namespace {

using exec::cuda::driver;
using simulator::Counters;
using Floats = std::vector<float>;

/// Stands in for another library: it has a stream, and a block that it reuses as soon as nothing holds that.
class Sharing : public OnGpu {
 protected:
  void SetUp() override {
    exec::cuda::check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
    exec::cuda::check(driver().cuMemAlloc(&block_, 256), "allocating");
    fill(address(), 64, 0);
    exec::cuda::check(driver().cuStreamSynchronize(stream), "waiting");
  }
  void TearDown() override {
    synchronize();
    EXPECT_FALSE(is_lent);
    driver().cuCtxSynchronize();
    driver().cuMemFree(block_);
  }

  float* address() const { return std::bit_cast<float*>(block_); }
  /// Queues the writes, one byte value for all of each element.
  void fill(void* to, std::size_t count, unsigned char byte) const {
    exec::cuda::check(driver().cuMemsetD8Async(std::bit_cast<CUdeviceptr>(to), byte, count * 4, stream), "filling");
  }
  static float of_bytes(unsigned char byte) { return std::bit_cast<float>(byte * 0x01010101U); }
  void queue_copy(void* to, const void* from, std::int64_t count) const {
    exec::cuda::copy_on(stream, exec::address_of(to), exec::address_of(from), count * 4);
  }
  Floats read(const void* from, std::size_t count) const {
    Floats values(count);
    exec::cuda::check(driver().cuMemcpyDtoHAsync(values.data(), std::bit_cast<CUdeviceptr>(from), count * 4, stream),
                      "reading");
    exec::cuda::check(driver().cuStreamSynchronize(stream), "waiting");
    return values;
  }
  SharedMemory offer(const Shape& shape, const Shape& strides, int first = 0) {
    is_lent = true;
    return {.data = address() + first,
            .shape = shape,
            .strides = strides,
            .owner = std::shared_ptr<const void>(address(), [this](const void*) { is_lent = false; }),
            .device = gpu,
            .stream = stream};
  }

  CUstream stream = nullptr;
  bool is_lent = false;

 private:
  exec::cuda::CurrentContext context_{exec::cuda::Gpu::of(gpu).context()};
  CUdeviceptr block_ = 0;
};

TEST_F(Sharing, ValuesGoBothWaysInOrderWithoutACopyOrAWait) {
  const auto round_trip = [&](unsigned char byte) {
    fill(address(), 4, byte);
    return share_memory(from_memory(offer({4}, {1})) * 2, stream);
  };
  round_trip(0);  // It fills the pool.
  synchronize();
  const Calls calls;
  const SharedMemory doubled = round_trip(0x40);
  if (calls) {
    EXPECT_EQ(calls.of(&Counters::synchronizations), 0);
    EXPECT_EQ(calls.of(&Counters::device_copies) + calls.of(&Counters::uploads) + calls.of(&Counters::downloads), 0);
  }
  EXPECT_EQ(doubled.device, gpu);
  EXPECT_EQ(read(doubled.data, 4), Floats(4, 2 * of_bytes(0x40)));
}

TEST_F(Sharing, WithoutAStreamTheHostWaits) {
  fill(address(), 4, 0x40);
  SharedMemory memory = offer({4}, {1});
  memory.stream = {};
  EXPECT_EQ(read(share_memory(from_memory(memory) * 2).data, 4), Floats(4, 2 * of_bytes(0x40)));
}

TEST_F(Sharing, BorrowedMemoryIsHeldUntilQueuedWorkHasReadIt) {
  fill(address(), 4, 0x40);
  const Tensor doubled = from_memory(offer({4}, {1})) * 2;
  if (!is_lent) fill(address(), 4, 0);
  read(address(), 4);
  EXPECT_EQ(doubled.to_vector<float>(), Floats(4, 2 * of_bytes(0x40)));
  EXPECT_FALSE(is_lent);
}

TEST_F(Sharing, LentMemoryIsNotReusedBeforeTheOtherStreamHasReadIt) {
  const Tensor x = tensor({1.0F, 2.0F, 3.0F, 4.0F});
  CUstream own = stream;
  for (CUstream consumer : {own, CUstream()}) {
    stream = consumer;
    {
      const SharedMemory memory = share_memory(x * 2, stream);
      queue_copy(address(), memory.data, 4);
    }
    expect_values(x * 3, {3, 6, 9, 12});
    EXPECT_EQ(read(address(), 4), (Floats{2, 4, 6, 8}));
  }
}

TEST_F(Sharing, WritesLandInTheSharedMemoryAtAnyAlignment) {
  for (const int first : {0, 9}) {
    const Tensor x = from_memory(offer({2, 2}, {2, 1}, first));
    x.add_(tensor({1.0, 2.0, 3.0, 4.0}).reshape({2, 2}));
    x[1].mul_(2);
    const SharedMemory again = share_memory(x, stream);
    EXPECT_EQ(again.data, address() + first);
    EXPECT_EQ(read(address() + first, 5), (Floats{1, 2, 6, 8, 0}));
  }
  const Tensor transposed = from_memory(offer({2, 2}, {1, 2}));
  expect_values(transposed + 0, {1, 6, 2, 8});
  expect_error([&] { transposed.add_(1); }, "shared memory on a GPU that is not contiguous");
}

TEST_F(Sharing, AnExportedTensorKeepsItsAddressWhateverLayoutItHad) {
  for (const Tensor& x : {zeros({2, 2}), jit([](const Tensor& a) { return (a * 0).t().detach(); })(ones({2, 2}))}) {
    const SharedMemory memory = share_memory(x, stream);
    x.add_(1);
    EXPECT_EQ(share_memory(x, stream).data, memory.data);
    EXPECT_EQ(read(memory.data, 4), Floats(4, 1));
  }
}

TEST_F(Sharing, EachOpAndTheBackwardSeeTheValuesOfTheirTime) {
  fill(address(), 4, 0x40);
  const Tensor x = from_memory(offer({4}, {1}));
  const Tensor weight = ones({4}).requires_grad_();
  const Tensor y = jit([&] {
    const Tensor first = x * weight;
    exec::cuda::check(driver().cuCtxSynchronize(), "waiting");
    fill(address(), 4, 0);
    read(address(), 4);
    return first + x;
  })();
  y.sum().backward();
  EXPECT_EQ(y.detach().to_vector<float>(), Floats(4, of_bytes(0x40)));
  EXPECT_EQ(weight.grad().to_vector<float>(), Floats(4, of_bytes(0x40)));
}

TEST_F(Sharing, ABadIndexIsThrownBeforeItsResultIsHandedOver) {
  const Tensor picked = index_select(tensor({1.0, 2.0}), 0, tensor<std::int64_t>({5}));
  expect_error([&] { share_memory(picked, stream); }, "index 5 is out of range");
  expect_error([&] { share_memory(picked, stream); }, "has no value");
}

/// Lends blocks that were allocated before, and keeps count.
class TestCaller final : public exec::Caller {
 public:
  TestCaller(CUstream queue, const exec::Buffer& memory)
      : Caller(gpu, queue, exec::address_of(memory.data())), memory_(memory) {}

  exec::Buffer allocate(std::int64_t bytes) override {
    EXPECT_LE(bytes, 1024);
    exec::Buffer block(memory_.data() + 1024 * ++blocks, bytes, std::make_shared<int>(), gpu);
    block.set_sharing(exec::Sharing::None);
    return block;
  }

  std::int64_t blocks = 0;

 private:
  const exec::Buffer& memory_;
};

TEST_F(Sharing, ACallersRunNeitherWaitsNorCopiesNorAllocatesAndHasItsOwnErrorWord) {
  exec::Buffer memory(8192, gpu);
  memory.zero();
  const auto function = jit(
      [](const Tensor& x, const Tensor& rows) {
        const Tensor picked = index_select(x, 0, rows);
        return matmul(matmul(picked, picked), picked);
      },
      {.capture = Capture::Once});
  const Tensor good = tensor<std::int64_t>({1, 0});
  const Tensor bad = tensor<std::int64_t>({1, 2});
  const auto call = [&](const Tensor& rows) {
    fill(address(), 4, 0x40);
    const Calls calls;
    TestCaller caller(stream, memory);
    const Tensor result = function(from_memory(offer({2, 2}, {2, 1})), rows);
    EXPECT_FALSE(is_lent);
    EXPECT_TRUE(caller.has_unread_checks);
    EXPECT_EQ(caller.blocks, 2);  // The result, and then the workspace.
    return calls
               ? calls.of(&Counters::synchronizations) + calls.of(&Counters::allocations) +
                     calls.of(&Counters::device_copies) + calls.of(&Counters::uploads) + calls.of(&Counters::downloads)
               : 0;
  };
  call(good);  // It builds the core.
  EXPECT_EQ(call(good), 0);
  EXPECT_FLOAT_EQ(read(memory.data() + 1024, 4).back(), 4 * std::pow(of_bytes(0x40), 3.0F));
  EXPECT_EQ(std::bit_cast<int>(read(memory.data(), 1)[0]), 0);
  call(bad);
  EXPECT_NE(std::bit_cast<int>(read(memory.data(), 1)[0]), 0);
  expect_values(index_select(good, 0, good), {0, 1});
}

TEST_F(Sharing, WorkStaysInOneOrderAcrossACaller) {
  exec::Buffer memory(8192, gpu);
  memory.zero();
  const Tensor x = tensor({1.0F, 2.0F});
  x.add_(1);
  {
    const TestCaller caller(stream, memory);
    x.mul_(3);
  }
  expect_values(x + 1, {7, 10});
}

}  // namespace
}  // namespace warmfuse::test
