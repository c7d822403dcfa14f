#include <bitset>
#include <functional>

#include "modes.h"

namespace warmfuse::test {
namespace {

using Block = std::function<Tensor(const Tensor&)>;

constexpr std::int64_t width = 6;
constexpr std::int64_t hidden_width = 20;
constexpr std::int64_t block_rows = 94;  // Four bands, the last not full.
constexpr std::int64_t hidden_bytes = block_rows * hidden_width * 4;

const JitOptions unfused{.disable_passes = {"fuse_feedforward", "fuse_gemm_epilogues", "rematerialise", "chain_rows"}};

Tensor small_leaf(const Shape& shape) { return (randn(shape) * 0.5).requires_grad_(); }

struct Drop {
  double p = 0;
  bool training = true;
  DropoutMode mode = DropoutMode::UpscaleInTrain;

  Tensor operator()(const Tensor& x) const { return dropout(x, p, training, mode); }
};

struct Form {
  bool parallel = false;
  bool pre_norm = true;
  bool residual = true;
  Drop first = {};
  Drop second = {};
  Block activation = [](const Tensor& h) { return gelu(h); };
};

class FeedForward : public ::testing::Test {
 protected:
  Block block(const Form& form) const {
    return [=, this](const Tensor& input) {
      const auto norm = [&](const Tensor& t) { return layer_norm(t, {width}, gain, shift); };
      Tensor u = form.pre_norm ? norm(input) : input;
      if (form.parallel) u = replicate(u);
      const Tensor a = form.first(form.activation(linear(u, w1, b1)));
      Tensor r = form.second(form.parallel ? all_reduce(linear(a, w2)) + b2 : linear(a, w2, b2));
      if (form.residual) r = input + r;
      return form.pre_norm ? r : norm(r);
    };
  }

  Tensors with_gradients(const Tensor& y) const {
    Tensors all =
        grad({y}, {x, w1, b1, w2, b2, gate, gain, shift}, {.grad_outputs = {seed.to(y.dtype())}, .allow_unused = true});
    all.push_back(y);
    return all;
  }

  /// Holds the output and all gradients to the unfused run, with the backward inside the compiled function and
  /// outside it. Returns the figures of the former.
  Stats checked(const Block& f, double tolerance = default_tolerance) const {
    const auto whole = [&] { return with_gradients(f(x)); };
    manual_seed(5);
    const Tensors expected = jit(whole, unfused)();
    const auto step = jit(whole);
    manual_seed(5);
    expect_close(step(), expected, tolerance);
    manual_seed(5);
    expect_close(with_gradients(jit(f)(x)), expected, tolerance);
    return step.stats();
  }

  /// The hidden-width float32 tensors that a forward saves. All narrower values together are less than one.
  std::int64_t saved_tensors(const Block& f, const JitOptions& options = {}) const {
    const auto forward = jit(f, options);
    const Tensor y = forward(x);
    return forward.stats().saved_bytes / hidden_bytes;
  }

  Stats inference(const Block& f) const {
    const auto guard = no_grad();
    const auto forward = jit(f);
    forward(x);
    return forward.stats();
  }

  Block swiglu() const {
    return [this](const Tensor& input) {
      const Tensor u = rms_norm(input, {width}, gain);
      const Tensor opened = silu(linear(u, gate));
      return input + linear(opened * linear(u, w1), w2);
    };
  }

  Tensor x = small_leaf({2, block_rows / 2, width});
  Tensor seed = randn({2, block_rows / 2, width});
  Tensor w1 = small_leaf({hidden_width, width});
  Tensor b1 = small_leaf({hidden_width});
  Tensor w2 = small_leaf({width, hidden_width});
  Tensor b2 = small_leaf({width});
  Tensor gate = small_leaf({hidden_width, width});
  Tensor gain = small_leaf({width});
  Tensor shift = small_leaf({width});
};

/// The five bits of a variant: model-parallel, pre-norm, residual, and the two dropouts.
Form variant(int number, double p) {
  const std::bitset<5> has(static_cast<unsigned>(number));
  return {.parallel = has[0],
          .pre_norm = has[1],
          .residual = has[2],
          .first = {has[3] ? p : 0},
          .second = {has[4] ? p : 0}};
}

class Variant : public FeedForward, public ::testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(FeedForward, Variant, ::testing::Range(0, 32));

// The eight variants without dropout are the others at p = 0, where the op records nothing.
TEST_P(Variant, MatchesTheUnfusedRunAndSavesOneHiddenTensor) {
  const Form form = variant(GetParam(), 0.5);
  const Stats step = checked(block(form));
  EXPECT_EQ(step.matmul_launches, 6);
  // Besides: the norm and its gradient, and a kernel for a gradient that reads only the seed: that of a last norm's
  // shift, or of a last dropout.
  EXPECT_EQ(step.launches, !form.pre_norm || form.second.p > 0 ? 9 : 8);
  EXPECT_EQ(saved_tensors(block(form)), 1);
  EXPECT_EQ(inference(block(form)).launches, 3);
  if (GetParam() >= 8) checked(block(variant(GetParam(), 1)));
}

TEST_F(FeedForward, NothingInsideAnyVariantReachesMemoryOnCpu) {
  for (int number = 0; number < 32; ++number)
    EXPECT_EQ(inference(block(variant(number, 0.5))).workspace_bytes, 0) << number;
  EXPECT_EQ(inference(swiglu()).workspace_bytes, 0);
  const Autocast mixed;  // Only the rounded weights and biases are stored.
  for (const Block& f : {block({}), swiglu()}) EXPECT_LT(inference(f).workspace_bytes, block_rows * width * 2);
}

TEST_F(FeedForward, TakesEachActivation) {
  for (const Block& activation : std::vector<Block>{relu, [](const Tensor& h) { return gelu(h, Approximate::Tanh); }}) {
    const Block f = block({.first = {0.5}, .activation = activation});
    EXPECT_EQ(checked(f).launches, 8);
    EXPECT_EQ(saved_tensors(f), 1);
    EXPECT_EQ(saved_tensors(f, {.disable_passes = {"fuse_feedforward"}}), 2);
  }
}

TEST_F(FeedForward, EachDropoutHasItsOwnRateModeAndState) {
  using enum DropoutMode;
  const std::vector<Drop> drops{{0.25, true, DownscaleInInfer},
                                {0.5, false, DownscaleInInfer},
                                {0.75, false, UpscaleInTrain},
                                {1, true, DownscaleInInfer}};
  for (std::size_t i = 0; i < drops.size(); ++i) {
    const Block f = block({.first = drops[i], .second = drops[(i + 1) % drops.size()]});
    checked(f);
    EXPECT_EQ(saved_tensors(f), 1);
  }
}

TEST_F(FeedForward, IsFoundHoweverItIsWritten) {
  const Tensor up = w1.t().contiguous().detach().requires_grad_();
  const std::vector<Block> blocks{
      [&](const Tensor& t) { return b2 + matmul(gelu(b1 + matmul(t, up)), w2.t()) + t; },
      [&](const Tensor& t) { return linear(relu(linear(t, w1)), w2); },
      [&](const Tensor& t) { return linear(gelu(linear(t.flatten(0, 1), w1.detach(), b1)), w2).view(t.shape()); }};
  for (const Block& f : blocks) {
    const Stats step = checked(f);
    EXPECT_EQ(step.launches, step.matmul_launches);
    EXPECT_EQ(saved_tensors(f), 1);
  }
}

TEST_F(FeedForward, MayBeAppliedTwiceOrCheckpointed) {
  const Block once = block({.first = {0.5}, .second = {0.5}});
  const Block twice = [&](const Tensor& t) { return once(once(t)); };
  EXPECT_EQ(checked(twice).matmul_launches, 12);
  EXPECT_LE(saved_tensors(twice), 3);  // The second block's narrow values add up to one more.
  const Block checkpointed = [&](const Tensor& t) { return checkpoint([&] { return once(t); }); };
  checked(checkpointed);
  EXPECT_EQ(saved_tensors(checkpointed), 0);
}

TEST_F(FeedForward, AnIntermediateMayAlsoBeReturned) {
  const auto parts = [&](const Tensor& t) {
    const Tensor h = linear(t, w1, b1);
    const Tensor a = dropout(gelu(h));
    return Tensors{linear(a, w2, b2), h, a};
  };
  const auto all = [&](const Tensors& results) {
    Tensors found = with_gradients(results[0] + (results[1] * results[2]).sum(-1, true));
    found.insert(found.end(), results.begin(), results.end());
    return found;
  };
  expect_matches_oracle(jit([&] { return all(parts(x)); }));
  expect_matches_oracle([&] { return all(jit(parts)(x)); });
}

TEST_F(FeedForward, AGatedBlockSavesOneTensorPerProjection) {
  const Stats step = checked(swiglu());
  EXPECT_EQ(step.matmul_launches, 9);
  EXPECT_EQ(step.launches, 12);  // The norm, and the gradients of its input and its gain.
  EXPECT_EQ(saved_tensors(swiglu()), 2);
  EXPECT_GT(saved_tensors(swiglu(), {.disable_passes = {"fuse_feedforward"}}), 2);

  const Tensor both = cat({gate, w1}).detach().requires_grad_();
  const Block one_matmul = [&](const Tensor& t) {
    const Tensors halves = linear(t, both).chunk(2, -1);
    return linear(silu(halves[0]) * halves[1], w2);
  };
  checked(one_matmul);
  EXPECT_EQ(saved_tensors(one_matmul), 2);
}

TEST_F(FeedForward, SavesSixteenBitsInMixedPrecision) {
  const Block f = [&](const Tensor& t) {
    const Autocast mixed;
    return linear(dropout(gelu(linear(t, w1, b1))), w2, b2);
  };
  checked(f, 0x1p-8);
  EXPECT_EQ(saved_tensors(f), 0);
}

TEST_F(FeedForward, HasASecondDerivative) {
  x = x.slice(1, 0, 4).detach().requires_grad_();
  const Block f = block({.parallel = true, .first = {0.5}});
  const auto second = [&](const Block& g) {
    return grad({grad(g(x).square().sum(), x, {.create_graph = true}).square().sum()}, {x, w1, w2});
  };
  const Tensors expected = by_oracle(second, f);
  const RandomState state = get_rng_state();
  expect_close(jit([&] { return second(f); })(), expected, 1e-4);
  set_rng_state(state);
  expect_close(second(jit(f)), expected, 1e-4);
}

TEST_F(FeedForward, RowsThatMeetAreNotPassedInTiles) {
  const std::vector<Block> mixers{
      [](const Tensor& h) { return flip(h, 1); },
      [](const Tensor& h) { return h - h.mean({0, 1}, true); },
      [](const Tensor& h) { return h * h[0][0]; },
      [](const Tensor& h) { return h / h.square().sum(); },
      [](const Tensor& h) { return roll(h, 1, 1); },
      [](const Tensor& h) { return flip(h, 2); },
      [](const Tensor& h) { return embedding(randint(block_rows, {2, block_rows / 2}), h.flatten(0, 1)); }};
  for (const Block& mix : mixers)
    expect_matches_oracle(jit([&] { return with_gradients(linear(mix(tanh(linear(x, w1, b1))), w2)); }));
}

TEST_F(FeedForward, AnUpdateInsideTheBlockWaitsForItsReaders) {
  const auto guard = no_grad();
  const Tensor state = randn({block_rows, width});
  runtime::pin(state);
  const auto next_of = [&](const Tensor& old) {
    const Tensor moved = linear(relu(linear(old, w1)), w2);
    return std::pair(moved, linear(relu(linear(moved, w1)), w2) + flip(old, 0));
  };
  const auto [moved, result] = next_of(state);
  expect_close(jit([&] {
                 const auto [next, returned] = next_of(state.detach());
                 state.copy_(next);
                 return returned;
               })(),
               result);
  expect_close(state, moved);
}

}  // namespace
}  // namespace warmfuse::test
