// Graphs, failures and memory.

#include <cstdlib>
#include <thread>

#include "cuda/gpu.h"
#include "ir/collective.h"
#include "runtime/record/record.h"
#include "runtime/tensor/tensor_impl.h"

namespace warmfuse::test {
namespace {

using simulator::Counters;

struct Trainer {
  explicit Trainer(Capture capture, std::int64_t layers = 2) {
    manual_seed(7);
    for (std::int64_t i = 0; i < layers; ++i) {
      model.emplace_back<nn::Linear>(8, 8);
      model.emplace_back<nn::Dropout>(0.25);
    }
    optimizer.emplace(model.parameters());
    step = jit(
        [this](const Tensor& x, const Tensor& y) {
          optimizer->zero_grad();
          Tensor loss = cross_entropy(model(x), y);
          loss.backward();
          optim::clip_grad_norm_(model.parameters(), 1.0);
          optimizer->step();
          return loss;
        },
        {.capture = capture});
  }

  Tensor step_on_new_batch() const {
    const Tensor x = sample({4, 8});
    return step(x, tensor<std::int64_t>({1, 0, 7, 3}));
  }

  nn::Sequential model;
  std::optional<optim::AdamW> optimizer;
  std::function<Tensor(const Tensor&, const Tensor&)> step;
};

class Execution : public OnGpu {};

TEST_F(Execution, GraphsDrawFreshMasksFollowTheRateAndLeaveHeldResultsAlone) {
  const auto train = [](Device device, Capture capture) {
    const DeviceScope scope(device);
    Trainer trainer(capture);
    Tensors held;
    for (int i = 0; i < 14; ++i) {
      trainer.optimizer->set_lr(0.01 * (i + 1));
      held.push_back(trainer.step_on_new_batch());
      held.push_back(trainer.model.parameters()[0].grad());
      if (i % 5 == 0) held.push_back(trainer.model.state_dict()[0].second);
    }
    return held;
  };
  const Tensors expected = train(Device::cpu(), Capture::Always);
  for (const Capture capture : {Capture::Always, Capture::Once}) {
    clear_core_cache();
    const Calls calls;
    expect_close(train(gpu, capture), expected, 1e-4);
    if (calls) {
      EXPECT_GE(calls.of(&Counters::graph_launches), 7);
    }
  }
}

TEST_F(Execution, AWarmStepIsOneGraphThatNeitherAllocatesNorWaits) {
  const Trainer trainer(Capture::Once);
  Tensor loss;
  for (int i = 0; i < 12; ++i) loss = trainer.step_on_new_batch();
  const Calls calls;
  for (int i = 0; i < 5; ++i) loss = trainer.step_on_new_batch();
  if (calls) {
    EXPECT_EQ(calls.of(&Counters::graph_launches), 5);
    EXPECT_LE(calls.of(&Counters::launches), 2 * 5);  // The relays on either side.
    EXPECT_EQ(calls.of(&Counters::graph_instantiations), 0);
    EXPECT_EQ(calls.of(&Counters::allocations), 0);
    EXPECT_EQ(calls.of(&Counters::synchronizations), 0);
  }
  EXPECT_GT(loss.item<float>(), 0);
}

TEST_F(Execution, TwoModelsThatShareACoreEachGetAGraph) {
  const auto train = [](Device device) {
    const DeviceScope scope(device);
    const std::array<Trainer, 2> trainers{Trainer(Capture::Always), Trainer(Capture::Always)};
    for (int i = 0; i < 20; ++i) trainers[i % 2].step_on_new_batch();
    return Tensors{trainers[0].model.parameters()[0], trainers[1].model.parameters()[0]};
  };
  const Calls calls;
  expect_close(train(gpu), train(Device::cpu()), 1e-4);
  if (calls) {
    EXPECT_GE(calls.of(&Counters::graph_launches), 10);
  }
}

TEST_F(Execution, MoreParametersTakeNoMoreLaunchesToUpdate) {
  const auto update = [](int count) {
    Tensors parameters;
    for (int i = 1; i <= count; ++i) {
      parameters.push_back(sample({4 * i, 20}).requires_grad_());
      parameters.back().set_grad(sample({4 * i, 20}));
    }
    Tensors on_cpu;
    for (const Tensor& parameter : parameters) {
      on_cpu.push_back(parameter.detach().to(Device::cpu()).requires_grad_());
      on_cpu.back().set_grad(parameter.grad().to(Device::cpu()));
    }
    optim::AdamW optimizer(parameters);
    const auto step = jit([&] { optimizer.step(); });
    optim::AdamW twin(on_cpu);
    step();  // This one also stores the scalars.
    const Calls calls;
    step();
    if (calls) {
      EXPECT_EQ(calls.of(&Counters::launches), 3) << count;  // Two for the rates, and one for the elements.
    }
    twin.step();
    twin.step();
    expect_close(parameters, on_cpu);
  };
  update(2);
  update(50);
}

TEST_F(Execution, ABadLabelHoldsBackEveryUpdateUntilAReadReportsIt) {
  Trainer trainer(Capture::Once);
  for (int i = 0; i < 8; ++i) trainer.step_on_new_batch();
  const Tensor good = trainer.step_on_new_batch();
  const auto state = [&] {
    std::vector<std::vector<double>> values;
    for (const auto& [name, value] : trainer.model.state_dict()) values.push_back(value.to_vector<double>());
    for (const auto& [name, value] : trainer.optimizer->state_dict()) values.push_back(value.to_vector<double>());
    return values;
  };
  const auto before = state();

  const Tensor bad = trainer.step(sample({4, 8}), tensor<std::int64_t>({1, 1'000'000'000'000, 7, 3}));
  const Tensor later = trainer.step_on_new_batch();
  expect_error([&] { later.item<float>(); }, "cross_entropy: index 1000000000000 is out of range for size 8");
  EXPECT_EQ(state(), before);
  expect_error([&] { bad.item<float>(); }, "has no value, as an earlier call on cuda:0 failed");
  expect_error([&] { later + 1; }, "has no value");
  expect_error([&] { trainer.optimizer->step(); }, "has no value");
  EXPECT_GT(good.item<float>(), 0);

  EXPECT_GT(trainer.step_on_new_batch().item<float>(), 0);
  EXPECT_NE(state(), before);
}

TEST_F(Execution, AFailureAlsoHoldsBackUpdatesThatAreCopiedIntoPlace) {
  nn::Linear layer(4, 4);
  const Tensor before = layer.weight.detach().to(Device::cpu());
  const auto square_weight = jit([&](const Tensor& divisor) {
    const auto guard = no_grad();
    layer.weight.copy_(matmul(layer.weight, layer.weight));
    return floor_divide(divisor, divisor);
  });
  square_weight(tensor({0}));
  expect_error([] { synchronize(); }, "integer division by zero");
  expect_close(layer.weight, before, 0);
  square_weight(tensor({1}));
  expect_close(layer.weight, matmul(before, before));
}

TEST_F(Execution, AFailureLeavesATensorThatIsUpdatedByHandAsItWas) {
  const Tensor w = tensor({1.0F, 2.0F});
  w.sub_(index_select(w, 0, tensor<std::int64_t>({0, 9})));
  expect_error([] { synchronize(); }, "index 9 is out of range");
  expect_values(w, {1, 2});
}

// Each is updated in a copy that suits the GPU, which is written back whether or not the run fails.
TEST_F(Execution, AFailureLeavesAMisalignedTensorAndOneOnTheCpuAsTheyWere) {
  const Tensor misaligned = tensor({0.0F, 1.0F, 2.0F, 3.0F});
  runtime::Array& array = misaligned.impl()->storage->array;
  array.shape = {2};
  array.byte_offset = sizeof(float);
  const Tensor on_cpu = misaligned.to(Device::cpu()).clone();
  const Tensor amounts = tensor({10.0F, 20.0F});
  for (const Tensor* w : {&misaligned, &on_cpu}) {
    const auto update = jit([&](const Tensor& index) { w->add_(index_select(amounts, 0, index).to(w->device())); });
    const auto fail = [&] {
      update(tensor<std::int64_t>({0, 9}));
      synchronize();
    };
    expect_error(fail, "index 9 is out of range");
    expect_values(*w, {1, 2});
    update(tensor<std::int64_t>({1, 0}));
    expect_values(*w, {21, 12});
  }
  EXPECT_FALSE(array.suits(gpu));
}

TEST_F(Execution, AModuleMadeBehindAFailureIsVoidUntilItIsOverwritten) {
  index_select(ones({2}), 0, tensor<std::int64_t>({9}));
  const nn::Linear late(2, 1);
  expect_error([] { synchronize(); }, "index 9 is out of range");
  expect_error([&] { late(ones({2})); }, "has no value");
  nn::init::ones_(late.weight);
  nn::init::zeros_(late.bias);
  expect_values(late(ones({2})), {2});
}

TEST_F(Execution, NoThreadReadsAFailedResult) {
  const Tensor x = ones({2});
  const Tensor index = tensor<std::int64_t>({9});
  for (int round = 0; round < 200; ++round) {
    const Tensor failed = index_select(x, 0, index);
    const auto read = [&] { EXPECT_THROW(failed.item<float>(), Error); };
    const std::jthread other(read);
    read();
  }
}

TEST_F(Execution, WindowsThatMoveOverATensorShareAGraph) {
  const auto f = jit([](const Tensor& x) { return cumsum(cumsum(x * 2, 0) + 1, 1).sum(); });
  const Tensor data = sample({3, 200});
  const Calls calls;
  for (int i = 0; i < 20; ++i) expect_matches_oracle(f, data.slice(1, 8 * i, 8 * i + 8));
  if (calls) {
    EXPECT_GE(calls.of(&Counters::graph_launches), 14);
  }
}

TEST_F(Execution, AddressesThatNeverSettleCauseFewCaptures) {
  const auto f = jit([](const Tensor& x) { return cumsum(cumsum(x * 2, 0) + 1, 0).sum(); });
  Tensors batches;  // Their two elements lie too far apart to be relayed.
  for (int i = 0; i < 12; ++i) batches.push_back(runtime::make_state({2, 1 << 20}, DType::Float32, 0).select(1, 0));
  const Calls calls;
  for (int i = 0; i < 240; ++i) EXPECT_EQ(f(batches[i / 2 % 12]).item<float>(), 3);
  if (calls) {
    EXPECT_LE(calls.of(&Counters::graph_instantiations), 16);
  }
}

TEST_F(Execution, RunningOutOfMemoryIsAnErrorAfterWhichWorkGoesOn) {
  const Trainer trainer(Capture::Once);
  trainer.step_on_new_batch();
  const Tensor x = ones({1});
  constexpr std::int64_t huge = std::int64_t{1} << 20;
  expect_error([&] { x.expand({huge, huge}) * 2; }, "out of memory: cannot allocate 4398046511104 bytes on cuda:0");
  // Here it is the workspace that does not fit.
  const auto outer = jit([&](const Tensor& a) { return cumsum(a.expand({huge, huge}), 1).sum(); });
  expect_error([&] { outer(x); }, "out of memory");
  EXPECT_GT(trainer.step_on_new_batch().item<float>(), 0);
}

TEST_F(Execution, IdleBlocksAndTheWorkspaceMakeWayForANewSize) {
  clear_core_cache();
  constexpr std::int64_t megabyte = 1 << 20;
  simulator::Control* const control = simulator::control();
  const std::int64_t limit =
      control != nullptr ? control->set_memory_limit(control->counters().live_bytes + 3 * megabyte) : 0;
  EXPECT_EQ(jit([](const Tensor& x) { return cumsum(x.expand({1000, 300}), 0)[-1][0] + 0; })(ones({1})).item<float>(),
            1000);
  for (const std::int64_t bytes : {2 * megabyte, 5 * megabyte / 2, 3 * megabyte / 2}) {
    EXPECT_EQ(from_bytes(std::vector(bytes, std::byte{3}), {bytes}, DType::UInt8)[-1].item<int>(), 3);
  }
  if (control != nullptr) control->set_memory_limit(limit);
}

TEST_F(Execution, ThreadsShareACoreWithScalarsOfTheirOwn) {
  const auto f = jit([](const Tensor& x, double factor) { return cumsum(cumsum(x * factor, 0) + 1, 0).sum(); });
  const Tensor x = ones({4});
  std::vector<std::jthread> threads;
  for (int factor = 1; factor <= 4; ++factor) {
    threads.emplace_back([&, factor] {
      for (int i = 0; i < 20; ++i) EXPECT_EQ(f(x, factor).item<double>(), 20 * factor + 10);
    });
  }
}

TEST_F(Execution, ThreadsBuildCoresOfTheirOwnSideBySide) {
  const auto f = jit([](const Tensor& x, const Tensor& bias) { return relu(matmul(x, x) + bias).sum(); });
  std::vector<std::jthread> threads;
  for (int size = 8; size <= 32; size += 8) {
    threads.emplace_back(
        [&, size] { EXPECT_EQ(f(ones({size, size}), ones({size})).item<double>(), size * size * (size + 1)); });
  }
}

TEST_F(Execution, ACoreMayBeEvictedWhileItsWorkIsQueued) {
  const Trainer trainer(Capture::Once);
  for (int i = 0; i < 8; ++i) trainer.step_on_new_batch();
  const Tensor loss = trainer.step_on_new_batch();
  clear_core_cache();
  EXPECT_GT(loss.item<float>(), 0);
  EXPECT_GT(trainer.step_on_new_batch().item<float>(), 0);
}

#if __has_include(<nccl.h>)
TEST_F(Execution, NcclRunsEachCollectiveOnOneRank) {
  // The public ops would leave a lone rank's collectives out.
  const auto f = jit([](Tensor x) {
    for (const ir::Op op : {ir::Op::AllReduce, ir::Op::AllGather, ir::Op::ReduceScatter, ir::Op::FromRoot})
      x = runtime::tensor_of(ir::collective(op, runtime::value_of("test", x * 2), {}));
    return x + 1;
  });
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);  // Making an id opens a listening socket.
  for (int i = 0; i < 6; ++i) expect_values(f(tensor({1.0F, static_cast<float>(i)})), {17, 16.0 * i + 1});
}

TEST_F(Execution, TheLaunchesOnEachSideOfACollectiveAreAGraph) {
  const Tensor w = sample({4, 4});
  const auto four_products = [](const Tensor& x, const Tensor& m) {
    return matmul(matmul(matmul(matmul(x, m), m), m), m);
  };
  const auto f = jit([&](const Tensor& x) {
    return four_products(
        runtime::tensor_of(ir::collective(ir::Op::AllReduce, runtime::value_of("test", four_products(x, w)), {})), w);
  });
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  const auto step = [&] {
    const Tensor x = sample({2, 4});
    const Tensor m = w.to(Device::cpu());
    expect_close(f(x), four_products(four_products(x.to(Device::cpu()), m), m), 1e-4);
  };
  for (int i = 0; i < 8; ++i) step();
  const Calls calls;
  step();
  if (calls) {
    EXPECT_EQ(calls.of(&Counters::graph_launches), 2);
  }
}
#endif

TEST_F(Execution, SizesWithinABucketShareTheirKernels) {
  const auto f = jit([](const Tensor& x) { return softmax(x * 3, -1); });
  const auto kernels = [&] { return f.stats().kernels_compiled + f.stats().kernels_loaded; };
  f(sample({5, 132}));
  const std::int64_t first = kernels();
  for (const Shape& shape : {Shape{2, 256}, Shape{300, 200}}) expect_matches_oracle(f, sample(shape));
  EXPECT_EQ(kernels(), first);
}

}  // namespace
}  // namespace warmfuse::test
