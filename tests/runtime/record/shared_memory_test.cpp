#include "warmfuse/shared_memory.h"

#include <gmock/gmock.h>

#include "testing.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops.h"
#include "warmfuse/optim.h"
#include "warmfuse/placement.h"

namespace warmfuse::test {
namespace {

using ::testing::ElementsAre;

TEST(SharedMemory, EachSideSeesTheOthersWritesAtAnyStrides) {
  std::vector<float> values = {0, 1, 2, 3, 4};
  const Tensor x = from_memory({.data = &values[4], .shape = {3}, .strides = {-2}});
  const Tensor view = x.slice(0, 0, 2);
  const Tensor copy = x.clone();
  values[2] = 7;
  x += 10;
  EXPECT_THAT(values, ElementsAre(10, 1, 17, 3, 14));
  expect_values(view, {14, 17});
  expect_values(copy, {4, 2, 0});
}

TEST(SharedMemory, TheOwnerLivesAsLongAsAnyTensorInItsMemory) {
  auto values = std::make_shared<std::vector<float>>(4, 1.0F);
  const std::weak_ptr alive = values;
  Tensor row = from_memory({.data = values->data(), .shape = {2, 2}, .strides = {2, 1}, .owner = values})[1];
  values.reset();
  EXPECT_FALSE(alive.expired());
  row = Tensor();
  EXPECT_TRUE(alive.expired());
}

TEST(SharedMemory, AnExportOutlivesItsTensorAndFollowsItsWrites) {
  const DeviceScope on_cpu(Device::cpu());
  SharedMemory memory;
  {
    const Tensor x = tensor({1.0F, 2.0F});
    memory = share_memory(x);
    const Tensor old = x.clone();
    x *= 3;
    expect_values(old, {1, 2});
    EXPECT_EQ(share_memory(x[1]).data, static_cast<float*>(memory.data) + 1);
    EXPECT_FALSE(share_memory(x[1]).read_only);
    EXPECT_TRUE(share_memory(x.expand({2, 2})).read_only);
  }
  expect_values(tensor({8.0F, 9.0F}), {8, 9});
  expect_values(from_memory(memory), {3, 6});
}

TEST(SharedMemory, AParameterMadeOfAViewIsAtItsBasesAddress) {
  const DeviceScope on_cpu(Device::cpu());
  const Tensor base = tensor({1.0F, 2.0F});
  const optim::SGD pins_base({base});
  const void* const address = share_memory(base.detach()).data;
  const Tensor other = base.detach();
  const optim::SGD pins_other({other});
  other += 1;
  EXPECT_EQ(share_memory(base.detach()).data, address);
  expect_values(base, {2, 3});
}

TEST(SharedMemory, ACompiledBodySeesEachRefillAndShowsEachWrite) {
  const DeviceScope on_cpu(Device::cpu());
  for (const std::int64_t size : {2, 5 << 20}) {  // The larger is soon read where it lies.
    std::vector<float> values(static_cast<std::size_t>(size));
    const Tensor x = from_memory({.data = values.data(), .shape = {size}, .strides = {1}});
    const Tensor total = jit([&] {
      Tensor sum = zeros({});
      for (const float value : {1.0F, 2.0F, 3.0F}) {
        values.back() = value;
        sum = sum + x.sum();
      }
      x[0].fill_(5);
      EXPECT_EQ(values[0], 5);
      return sum;
    })();
    expect_values(total, {6});
  }
}

TEST(SharedMemory, ABackwardPassUsesWhatItsForwardSaw) {
  const DeviceScope on_cpu(Device::cpu());
  for (const Capture capture : {Capture::Always, Capture::Once}) {
    float value = 0;
    const Tensor w = zeros({}).requires_grad_();
    const Tensor y =
        jit([&](const Tensor& x) { return tanh(x + w) * 2; }, {.capture = capture})(from_memory({.data = &value}));
    value = 5;
    expect_values(grad(y, w), {2});
  }
}

TEST(SharedMemory, BadDescriptionsAreRefused) {
  std::vector<float> values(4);
  void* const odd = reinterpret_cast<std::byte*>(values.data()) + 1;
  expect_error([&] { from_memory({.data = odd, .shape = {2}, .strides = {1}}); }, "not a multiple");
  expect_values(copy_from_memory({.data = odd, .shape = {2}, .strides = {1}}), {0, 0});
  expect_error([&] { from_memory({.data = values.data(), .shape = {2}}); }, "strides [] is not valid");
  expect_error([&] { from_memory({.data = values.data(), .shape = {-1}, .strides = {1}}); }, "not valid");
  expect_error([&] { from_memory({.data = values.data(), .shape = {3}, .strides = {to_end}}); }, "not valid");
  expect_error([] { from_memory({.shape = {2}, .strides = {1}}); }, "null");
  expect_error([&] { from_memory({.data = values.data(), .read_only = true}).zero_(); }, "read-only");
}

}  // namespace
}  // namespace warmfuse::test
