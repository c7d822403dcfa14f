// Tuning, with times that the simulator makes up. What is found lasts for the process, so each test has its own sizes.

#include <cublasLt.h>
#include <gmock/gmock.h>

#include <functional>
#include <vector>

#include "cuda/gpu.h"
#include "jit/caller.h"
#include "support/settings.h"

namespace warmfuse::test {
namespace {

using simulator::Algorithms;
using simulator::Conduct;
using simulator::Work;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;

using Body = std::function<Tensors(const Tensors&)>;
constexpr int runs_to_be_tuned = 16;

class Tuning : public OnGpu {
 protected:
  void SetUp() override {
    if (control == nullptr) GTEST_SKIP() << "only the simulator's times can be chosen";
    ASSERT_EQ(settings().disk_cache_bytes, 0) << "set WARMFUSE_DISK_CACHE_MB=0, or an earlier run's winners are used";
  }
  void TearDown() override {
    if (control == nullptr) return;
    control->set_conduct({});
    control->set_algorithms(Algorithms::All);
  }

  /// Runs `body` until it has been tuned under `conduct`. The runs before that compute nothing, to save time.
  void tune(const Body& body, const Tensors& inputs, const std::function<Conduct(const Work&)>& conduct,
            double tolerance = default_tolerance) const {
    const auto f = jit(body);
    f(inputs);
    control->set_conduct([](const Work&) { return Conduct{.does_nothing = true}; });
    for (int run = 2; run < runs_to_be_tuned; ++run) f(inputs);
    control->set_conduct(conduct);
    expect_as_on_cpu(body, inputs, tolerance);
  }

  /// Checks one more run by value, and lists its work.
  std::vector<Work> work_of(const Body& body, const Tensors& inputs, double tolerance = default_tolerance) const {
    std::vector<Work> seen;
    control->set_conduct([&](const Work& work) {
      if (!work.kernel.starts_with("wf_relay")) seen.push_back(work);
      return Conduct();
    });
    expect_as_on_cpu(body, inputs, tolerance);
    control->set_conduct({});
    return seen;
  }

  simulator::Control* control = simulator::control();
};

Tensors product_of(const Tensors& in) { return {matmul(in[0], in[1])}; }

TEST_F(Tuning, AHotCoreGetsTheQuickestRightAlgorithmAndSoDoSimilarSizes) {
  control->set_algorithms(Algorithms::Several);
  const auto operands = [](std::int64_t rows) { return Tensors{sample({rows, 6}), sample({6, 5})}; };
  tune(product_of, operands(120), {});
  EXPECT_THAT(work_of(product_of, operands(120)), ElementsAre(Field(&Work::rank, 2)));
  EXPECT_THAT(work_of(product_of, operands(100)), ElementsAre(Field(&Work::rank, 2)));
  EXPECT_THAT(work_of(product_of, operands(129)), ElementsAre(Field(&Work::rank, 0)));
}

TEST_F(Tuning, ASmallGainDoesNotChangeTheBits) {
  control->set_algorithms(Algorithms::Several);
  const Tensors inputs{sample({300, 6}), sample({6, 5})};
  tune(product_of, inputs, [](const Work& work) { return Conduct{.milliseconds = work.rank == 2 ? 0.0097 : 0.01}; });
  EXPECT_THAT(work_of(product_of, inputs), ElementsAre(Field(&Work::rank, 0)));
}

TEST_F(Tuning, StopsWhenItsTimeIsSpent) {
  control->set_algorithms(Algorithms::Several);
  const Body body = [](const Tensors& in) { return Tensors{matmul(matmul(in[0], in[1]), in[2])}; };
  const Tensors inputs{sample({600, 6}), sample({6, 5}), sample({5, 3})};
  // The first product uses the time up, so the second keeps its slow algorithm.
  tune(body, inputs, [](const Work& work) { return Conduct{.milliseconds = work.rank == 2 ? 150.0 : 200}; });
  EXPECT_THAT(work_of(body, inputs), ElementsAre(Field(&Work::rank, 2), Field(&Work::rank, 0)));
}

TEST_F(Tuning, AnEpilogueGivesWayToItsTwinOnlyIfThatIsQuicker) {
  const Body body = [](const Tensors& in) { return Tensors{gelu(linear(in[0], in[1], in[2]), Approximate::Tanh)}; };
  const auto operands = [](std::int64_t depth) {
    return Tensors{sample({128, depth}), sample({128, depth}), sample({128})};
  };
  const auto slow = [](int part) {
    return [=](const Work& work) { return Conduct{.milliseconds = (work.epilogue & part) != 0 ? 1 : 0.1}; };
  };
  const auto library = [](int epilogue) { return Field(&Work::epilogue, epilogue); };
  tune(body, operands(2), slow(0));
  EXPECT_THAT(work_of(body, operands(2)), ElementsAre(library(CUBLASLT_EPILOGUE_GELU_BIAS)));
  tune(body, operands(4), slow(CUBLASLT_EPILOGUE_GELU));
  EXPECT_THAT(work_of(body, operands(4)), ElementsAre(library(CUBLASLT_EPILOGUE_BIAS), library(0)));
  tune(body, operands(8), slow(CUBLASLT_EPILOGUE_BIAS));
  EXPECT_THAT(work_of(body, operands(8)), ElementsAre(library(CUBLASLT_EPILOGUE_DEFAULT), library(0)));
}

/// Another library, which notes the sizes that it is asked for.
class NotingCaller final : public exec::Caller {
 public:
  explicit NotingCaller(const exec::Buffer& word) : Caller(gpu, nullptr, exec::address_of(word.data())) {}
  exec::Buffer allocate(std::int64_t bytes) override { return exec::Buffer(sizes.emplace_back(bytes), gpu); }

  std::vector<std::int64_t> sizes;
};

TEST_F(Tuning, ACallerIsAskedForTheMemoryThatATwinNeeds) {
  const Body body = [](const Tensors& in) { return Tensors{linear(in[0], in[1], in[2])}; };
  const Tensors inputs{sample({256, 2}), sample({64, 2}), sample({64})};
  exec::Buffer word(256, gpu);
  word.zero();
  NotingCaller caller(word);
  tune(body, inputs, [](const Work& work) { return Conduct{.milliseconds = work.epilogue > 1 ? 1 : 0.1}; });
  constexpr std::int64_t product_bytes = 256 * 64 * 4;
  caller.sizes.clear();
  EXPECT_EQ(work_of(body, inputs).size(), 2);
  EXPECT_THAT(caller.sizes, ::testing::Contains(product_bytes).Times(2));  // The result, and then the workspace.
}

TEST_F(Tuning, EveryEpilogueOfABlockMayGoButTheOneThatWritesAMask) {
  control->set_algorithms(Algorithms::ExactRelu);
  const Body body = [](const Tensors& in) {
    return with_gradients(linear(relu(linear(in[0], in[1], in[2])), in[3]), in[4], in);
  };
  const Tensors inputs{sample({128, 3}), sample({128, 3}).requires_grad_(), sample({128}).requires_grad_(),
                       sample({2, 128}), sample({128, 2})};
  tune(body, inputs, [](const Work& work) { return Conduct{.milliseconds = work.epilogue > 1 ? 1 : 0.1}; });
  std::vector<Work> work = work_of(body, inputs);
  std::erase_if(work, [](const Work& each) { return each.epilogue <= CUBLASLT_EPILOGUE_DEFAULT; });
  EXPECT_THAT(work, ElementsAre(Field(&Work::epilogue, CUBLASLT_EPILOGUE_RELU_AUX_BIAS)));
}

TEST_F(Tuning, ALoopGetsTheQuickestSizeOfBlockThatGivesItsValues) {
  const Body body = [](const Tensors& in) { return Tensors{in[0] - amax(in[0], {1}, true)}; };
  const Tensors inputs{sample({128, 128})};
  tune(body, inputs, [](const Work& work) {
    return Conduct{.milliseconds = work.threads == 256 ? 1 : work.threads / 1000.0,
                   .does_nothing = work.threads == 128};
  });
  EXPECT_THAT(work_of(body, inputs), ElementsAre(Field(&Work::threads, 512)));
}

TEST_F(Tuning, ColumnSumsAndTotalsAreRightWithSmallerBlocks) {
  const Tensors inputs{sample({4200, 8})};
  for (const Dims& dims : {Dims{0}, Dims{0, 1}}) {
    const Body body = [&](const Tensors& in) { return Tensors{in[0].sum(dims)}; };
    tune(
        body, inputs,
        [](const Work& work) { return Conduct{.milliseconds = work.threads == 128 ? 0.1 : work.threads / 256.0}; },
        1e-4);
    EXPECT_EQ(work_of(body, inputs, 1e-4).at(0).threads, 128);
  }
}

TEST_F(Tuning, AnUpdateIsMadeOnceInEachRun) {
  const Tensor state = sample({128, 129}) * 0;
  const auto f = jit([&] { state.add_(1); });
  for (int run = 0; run <= runs_to_be_tuned; ++run) f();
  EXPECT_THAT(state.to_vector<float>(), Each(runs_to_be_tuned + 1));
}

TEST_F(Tuning, AttentionGetsTheQuickestTiling) {
  const Body body = [](const Tensors& in) {
    return with_gradients(scaled_dot_product_attention(in[0], in[1], in[2], {.is_causal = true}), in[3], in);
  };
  Tensors inputs;
  for (int i = 0; i < 4; ++i) inputs.push_back(sample({1, 150, 16}, DType::BFloat16).requires_grad_(i < 3));
  // Whichever passes there is time to tune get twice the warps. The first always does.
  tune(body, inputs, [](const Work& work) { return Conduct{.milliseconds = work.threads == 256 ? 0.1 : 1}; }, 2e-2);
  std::vector<Work> work = work_of(body, inputs, 2e-2);
  std::erase_if(work, [](const Work& each) { return !each.kernel.starts_with("wf_attention"); });
  ASSERT_EQ(work.size(), 3);
  EXPECT_EQ(work[0].threads, 256);
}

}  // namespace
}  // namespace warmfuse::test
