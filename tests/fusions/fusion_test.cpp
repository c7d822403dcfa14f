#include "modes.h"

// What fuses, seen from outside: launches and kernels are counted, and values are held to the oracle.
namespace warmfuse::test {
namespace {

/// The figures of one checked call.
template <class Body, class... Args>
Stats one_call(const JitOptions& options, const Body& body, const Args&... args) {
  const auto f = jit(body, options);
  expect_matches_oracle(f, args...);
  return f.stats();
}

template <class Body, class... Args>
std::int64_t launches(const Body& body, const Args&... args) {
  return one_call({}, body, args...).launches;
}

TEST(Fusion, SoftmaxIsOneKernelAtAnySizeOnCpu) {
  const std::vector inputs{randn({2, 64}), randn({17, 5}), randn({300, 64}), randn({3, 5000})};
  clear_core_cache();
  const std::int64_t before = kernels_made();
  for (const Tensor& x : inputs) EXPECT_EQ(launches([](const Tensor& a) { return softmax(a, -1); }, x), 1);
  EXPECT_EQ(kernels_made() - before, 1);
}

TEST(Fusion, LayerNormAndItsThreeGradientsAreTwoKernels) {
  const Tensor x = random_leaf({6, 7, 40});
  const Tensor weight = random_leaf({40});
  const Tensor bias = random_leaf({40});
  const auto body = [&](const Tensor& seed) {
    const Tensor y = layer_norm(x, {40}, weight, bias);
    Tensors results = grad({y}, {x, weight}, {.grad_outputs = {seed}});
    results.push_back(y);
    return results;
  };
  EXPECT_EQ(launches(body, randn({6, 7, 40})), 2);
}

TEST(Fusion, ViewsAndGathersCostNoKernel) {
  const Tensor x = randn({6, 8, 10});
  EXPECT_EQ(launches([](const Tensor& a) { return a.transpose(0, 2).slice(1, 1, 7, 2).unsqueeze(0); }, x), 0);
  EXPECT_EQ(launches([](const Tensor& a) { return exp(a.transpose(1, 2)[2] * a[0].t()).flatten() + 1; }, x), 1);
  const auto look_up = [&](const Tensor& ids) { return tanh(embedding(ids, x[0])).sum(-1); };
  EXPECT_EQ(launches(look_up, randint(8, {5, 3})), 2);  // The check of the indices, and one kernel.
}

TEST(Fusion, PartsOfAConcatenationAreWrittenInPlace) {
  const auto body = [](const Tensor& a) {
    const Tensor shared = exp(a);
    return cat({shared + 1, shared * 2, shared}, 1);
  };
  EXPECT_EQ(launches(body, randn({5, 9})), 1);
}

TEST(Fusion, MatmulsWriteMergedHeadsStraightIntoAConcatenation) {
  const auto body = [](const Tensor& a, const Tensor& b) {
    const auto merged = [](const Tensor& heads) { return heads.transpose(1, 2).reshape({2, 7, 15}); };
    return cat({merged(matmul(a, b)), merged(matmul(a.transpose(2, 3), b))}, 2);
  };
  EXPECT_EQ(launches(body, randn({2, 3, 7, 7}), randn({2, 3, 7, 5})), 2);
}

TEST(Fusion, BiasActivationAndResidualAreAMatmulsEpilogue) {
  const auto body = [](const Tensor& x, const Tensor& w, const Tensor& b) { return gelu(linear(x, w, b)) + x; };
  const Tensors args{randn({3, 29, 37}), randn({37, 37}), randn({37})};
  EXPECT_EQ(one_call({}, body, args[0], args[1], args[2]).launches, 1);
  EXPECT_EQ(one_call({.disable_passes = {"fuse_gemm_epilogues"}}, body, args[0], args[1], args[2]).launches, 2);
}

TEST(Fusion, MatmulsOfEveryLayoutAndBlockingMatchTheOracle) {
  const auto f = jit([](const Tensor& a, const Tensor& b, const Tensor& bias) {
    const Tensor hidden = relu(matmul(a, b) + bias);
    return Tensors{hidden, hidden.sum(0), matmul(b.t(), a.t())};
  });
  const std::vector<Shape> sizes{{1, 1, 1},       {1, 9, 40},     {7, 1, 3},    {31, 17, 1},
                                 {101, 1100, 35}, {26, 300, 601}, {2100, 3, 18}};
  for (const DType dtype : {DType::Float32, DType::Float64}) {
    for (const Shape& size : sizes) {
      const auto matrix = [&](std::int64_t rows, std::int64_t columns, bool transposed) {
        return transposed ? randn({columns, rows}, dtype).t() : randn({rows, columns}, dtype);
      };
      for (const int transposes : {0, 1}) {
        SCOPED_TRACE(to_string(size));
        expect_matches_oracle(f, matrix(size[0], size[1], transposes == 1), matrix(size[1], size[2], false),
                              randn({size[2]}, dtype));
      }
    }
  }
}

TEST(Fusion, LargeReductionsOverAnyAxesMatchTheOracle) {
  const Tensor x = randn({5, 700, 90});
  for (const Dims& dims : {Dims(0), Dims(1), Dims(2), Dims{0, 1}, Dims{0, 2}, Dims{1, 2}, Dims()}) {
    const auto f = jit([&](const Tensor& a) { return Tensors{sum(a * a, dims), amax(a + 1, dims)}; });
    expect_matches_oracle(f, x);
    expect_matches_oracle(f, x.transpose(0, 2));
  }
}

TEST(Fusion, AChainOfUnfusedOpsPeaksAtTwoTemporaries) {
  const auto chain = [](Tensor x) {
    for (int i = 0; i < 20; ++i) x = tanh(x);
    return x;
  };
  const Stats stats = one_call({.disable_passes = {"fuse_loops"}}, chain, randn({1024}));
  EXPECT_EQ(stats.launches, 20);
  EXPECT_EQ(stats.workspace_bytes, 2 * 1024 * 4);
}

TEST(Fusion, AnUpdateWaitsForEveryReaderOfTheOldValue) {
  const nn::Linear layer(24, 24);
  const Tensor w = layer.weight;
  const auto guard = no_grad();
  const auto expect_update = [&](const auto& next_of) {
    const Tensor before = w.clone();
    const Tensor old_sum = jit([&] {
      const Tensor old = runtime::tensor_of(runtime::value_of("old", w));  // Unlike a clone, no copy.
      w.copy_(next_of(old));
      return old.sum(0);
    })();
    expect_close(w, next_of(before));
    expect_close(old_sum, before.sum(0));
    jit([&] { w.copy_(next_of(w)); })();
    expect_close(w, next_of(next_of(before)));
  };
  expect_update([](const Tensor& a) { return a * 2; });
  expect_update([](const Tensor& a) { return a + a.t(); });
  expect_update([](const Tensor& a) { return flip(a, 0) - a[3]; });
  expect_update([](const Tensor& a) { return matmul(a, a) + a; });
  expect_update([](const Tensor& a) { return a - a.mean(1, true); });
  expect_update([](const Tensor& a) { return roll(a, 5, 1); });
}

TEST(Fusion, EachOptionalPassCanBeLeftOut) {
  const Tensors leaves{random_leaf({9, 8}), random_leaf({8, 8})};
  const auto body = [&] { return grad({softmax(gelu(matmul(leaves[0], leaves[1])), -1).square().sum()}, leaves); };
  for (const char* pass : {"fold", "eliminate_common_subexpressions", "rematerialise", "fuse_gemm_epilogues",
                           "fuse_loops", "fuse_attention", "fuse_feedforward", "chain_rows", "narrow_rows",
                           "fuse_heads", "chunk_logits", "sink_permutes"}) {
    one_call({.disable_passes = {pass}}, body);
  }
  expect_error([&] { jit(body, {.disable_passes = {"fuse"}}); }, "'fuse': the optional passes are fold");
}

}  // namespace
}  // namespace warmfuse::test
