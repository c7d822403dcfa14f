// Tensors on more than one device. The default device stays the CPU here.

#include "child_process.h"
#include "cuda/gpu.h"
#include "modes.h"
#include "temporary_folder.h"

namespace warmfuse::test {
namespace {

const Device cpu = Device::cpu();

TEST(Device, IsNamedAsInPyTorch) {
  EXPECT_EQ(Device("cpu"), cpu);
  EXPECT_EQ(Device("cuda"), gpu);
  EXPECT_EQ(to_string(Device("cuda:12")), "cuda:12");
  for (const char* name : {"", "gpu", "cuda:", "cuda:1x", "cuda0", "CUDA"}) {
    expect_error([&] { Device{name}; }, "is not cpu, cuda or cuda:N");
  }
  expect_error([] { Device("cuda:-1"); }, "there is no cuda:-1");
}

TEST(Device, OneThatIsNotThereIsRefusedAtOnce) {
  const Device absent = Device::cuda(cuda_device_count());
  expect_error([&] { return ones({2}).to(absent); }, "cannot use " + to_string(absent) + ": the driver finds");
  expect_error([&] { set_default_device(absent); }, "cannot use");
  EXPECT_EQ(default_device(), cpu);
}

TEST(Device, ViewsAndEveryDtypeSurviveTheRoundTrip) {
  for (const DType dtype : {DType::Bool, DType::UInt8, DType::Int64, DType::Float16, DType::Float32}) {
    const Tensor x = arange(60).reshape({3, 4, 5}).to(dtype);
    for (const Tensor& view :
         {x, x.transpose(0, 2), x.slice(2, 1, 5, 2), x[1][2][3], x[0].expand({2, 4, 5}), x.slice(0, 0, 0)}) {
      const Tensor there = view.to(gpu);
      EXPECT_EQ(there.device(), gpu);
      EXPECT_TRUE(there.to(gpu).is_same(there));
      expect_close(there.to(cpu), view, 0);
    }
  }
}

TEST(Device, MoreThanTheStagingRingArrivesWhole) {
  const Tensor x = arange(5'000'001, DType::Int32);
  EXPECT_EQ(x.to(gpu).to_vector<std::int32_t>(), x.to_vector<std::int32_t>());
}

TEST(Device, OperandsMustAgreeButForASingleNumberOnTheCpu) {
  const Tensor x = tensor({1.0F, 2.0F});
  expect_error([&] { x.to(gpu) + x; }, "add: one tensor is on cuda:0 and another on cpu; move one with to()");
  const Tensor scaled = x.to(gpu) * x[1];
  EXPECT_EQ(scaled.device(), gpu);
  expect_values(scaled, {2, 4});
  EXPECT_EQ(zeros_like(scaled).device(), gpu);
  EXPECT_EQ(full_like(scaled, 2).device(), gpu);
  EXPECT_EQ(zeros({2}).device(), cpu);
  expect_error([&] { scaled.set_grad(x); }, "the tensor is on cuda:0 and the gradient on cpu");
}

TEST(Device, CompositesMakeTheirHelpersWhereTheirOperandsAre) {
  const Tensor x = randn({4, 6});
  const Tensor labels = randint(6, {4});
  const auto all = jit([](const Tensor& a, const Tensor& y) {
    return Tensors{cross_entropy(a, y), tril(a), one_hot(y, 6), layer_norm(a, {6}), argmax(a, 1), cumsum(a, 1)};
  });
  const Tensors there = all(x.to(gpu), labels.to(gpu));
  for (const Tensor& result : there) EXPECT_EQ(result.device(), gpu);
  expect_close(there, all(x, labels));
}

class Devices : public EachMode {};
INSTANTIATE_TEST_SUITE_P(Each, Devices, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Devices, EachResultAndGradientIsWhereItsTensorIs) {
  const Tensor w = tensor({1.0F, 2.0F}).requires_grad_();
  const Tensor v = tensor({3.0F, 4.0F}).to(gpu).requires_grad_();
  const auto f = function([&](const Tensor& x) { return std::pair((w.to(gpu) * v).to(cpu) * x, x + 1); });
  for (int call = 1; call <= 3; ++call) {
    const auto [y, beside] = f(tensor({5.0F, 6.0F}));
    EXPECT_EQ(y.device(), cpu);
    EXPECT_EQ(beside.device(), cpu);
    expect_values(y, {15, 48});
    y.sum().backward();
    EXPECT_EQ(w.grad().device(), cpu);
    EXPECT_EQ(v.grad().device(), gpu);
    expect_values(w.grad(), {15.0 * call, 24.0 * call});
    expect_values(v.grad(), {5.0 * call, 12.0 * call});
  }
}

TEST_P(Devices, AModelSplitOverBothTrainsAsOnTheCpu) {
  const auto train = [](Device second_device) {
    manual_seed(3);
    nn::Linear first(4, 8);
    nn::Linear second(8, 2);
    second.to(second_device);
    Tensors parameters = first.parameters();
    for (const Tensor& parameter : second.parameters()) parameters.push_back(parameter);
    optim::SGD optimizer(parameters, {.lr = 0.1, .momentum = 0.9});
    const auto step = function([&](const Tensor& x) {
      optimizer.zero_grad();
      second(first(x).to(second_device)).square().mean().backward();
      optimizer.step();
    });
    for (int i = 0; i < 3; ++i) step(randn({5, 4}));
    EXPECT_EQ(first.weight.device(), cpu);
    EXPECT_EQ(second.weight.device(), second_device);
    return parameters;
  };
  expect_close(train(gpu), train(cpu));
}

TEST(Device, CaptureOnceTellsDevicesApart) {
  const auto f = jit([](const Tensor& x) { return std::pair(x * 2, ones({2})); }, {.capture = Capture::Once});
  const Tensor x = ones({2});
  EXPECT_EQ(f(x).first.device(), cpu);
  EXPECT_EQ(f(x.to(gpu)).first.device(), gpu);
  EXPECT_EQ(f(x.to(gpu)).second.device(), cpu);
  const DeviceScope scope(gpu);
  EXPECT_EQ(f(x).second.device(), gpu);
}

TEST(Device, ACheckpointMovesBetweenDevices) {
  const TemporaryFolder folder;
  const Tensor x = randn({3, 4});
  const auto step = [&](nn::Linear& model, optim::Optimizer& optimizer) {
    optimizer.zero_grad();
    model(x.to(model.weight.device())).square().sum().backward();
    optimizer.step();
  };
  nn::Linear saved(4, 2);
  nn::Linear loaded(4, 2);
  saved.to(gpu);
  optim::SGD saved_optimizer(saved.parameters(), {.lr = 0.1, .momentum = 0.9});
  optim::SGD loaded_optimizer(loaded.parameters(), {.lr = 0.5, .momentum = 0.9});
  step(saved, saved_optimizer);
  save_checkpoint(folder.path() / "a", saved, saved_optimizer);
  load_checkpoint(folder.path() / "a", loaded, loaded_optimizer);
  step(loaded, loaded_optimizer);
  save_checkpoint(folder.path() / "b", loaded, loaded_optimizer);
  step(saved, saved_optimizer);
  expect_close(loaded.parameters(), saved.parameters());

  step(saved, saved_optimizer);
  load_checkpoint(folder.path() / "b", saved, saved_optimizer);
  EXPECT_EQ(saved.weight.device(), gpu);
  expect_close(saved.parameters(), loaded.parameters(), 0);
}

TEST(Device, AForkedChildIsToldWhyItCannotUseTheGpu) {
  const Tensor x = ones({2}).to(gpu);
  const pid_t child = start_child([&] {
    expect_error([&] { return x.to(cpu); }, "this process was forked after CUDA had started");
    expect_values(ones({2}) * 2, {2, 2});
    _exit(HasFailure() ? EXIT_FAILURE : EXIT_SUCCESS);  // The driver's exit handlers are the parent's.
  });
  EXPECT_TRUE(succeeded(child));
  expect_values(x, {1, 1});
}

}  // namespace
}  // namespace warmfuse::test
