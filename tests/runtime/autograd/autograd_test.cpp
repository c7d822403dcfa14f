#include <cmath>

#include "modes.h"

namespace warmfuse::test {
namespace {

/// The cube, computed on the host.
const CustomOp custom_cube{
    .name = "cube",
    .forward = [](const Tensors& inputs) { return Tensors{tensor({std::pow(inputs[0].item<float>(), 3.0F)})}; },
    .backward = [](const Tensors& inputs, const Tensors&,
                   const Tensors& grads) { return Tensors{grads[0] * 3 * inputs[0] * inputs[0]}; }};

class Autograd : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, Autograd, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Autograd, GradientsAccumulateUntilCleared) {
  const Tensor w = leaf(2);
  const auto f = function([&](const Tensor& x) { (w * w * x).backward(); });
  for (int call = 1; call <= 4; ++call) {
    f(tensor({1.0F}));
    expect_values(w.grad(), {4.0 * call});
  }
  w.set_grad({});
  f(tensor({3.0F}));
  expect_values(w.grad(), {12});
}

TEST_P(Autograd, TwoLeavesNeverShareOneGradient) {
  const Tensor a = leaf(1);
  const Tensor b = leaf(2);
  function([&] { (a + b).backward(); })();
  a.grad().mul_(5);
  expect_values(cat({a.grad(), b.grad()}), {5, 1});
}

TEST_P(Autograd, GradTakesIntermediatesAndViewsAndLeavesSlotsAlone) {
  const Tensor x = leaf(3);
  const auto f = function([&] {
    const Tensor same = x.reshape({1});
    const Tensor square = x * x;
    return cat(grad({square * same + x}, {x, same, square}));
  });
  for (int call = 0; call < 2; ++call) expect_values(f(), {28, 9, 3});
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(Autograd, ASecondDerivativeReachesOnlyTheLeavesThatItDependsOn) {
  const Tensor scale = leaf(3);
  const Tensor shift = leaf(1);
  function([&](const Tensor& at) {
    const Tensor x = at.detach().requires_grad_();
    grad(scale * x * x + shift, x, {.create_graph = true}).backward();
  })(tensor({2.0F}));
  expect_values(scale.grad(), {4});
  EXPECT_FALSE(shift.grad().defined());
}

TEST_P(Autograd, ALossThatHasBeenBackpropagatedCannotBeAgain) {
  const Tensor w = leaf(2);
  const auto f = function([&](bool retain) {
    const Tensor loss = w * w;
    loss.backward({}, retain);
    return loss;
  });
  for (int call = 0; call < 3; ++call) {
    w.set_grad({});
    f(true).backward();
    expect_values(w.grad(), {8});
    expect_error([&] { f(false).backward(); }, "retain_graph");
  }
}

TEST_P(Autograd, AUsedUpGraphDoesNotStopAPassThatAvoidsIt) {
  const Tensor w = leaf(2);
  const Tensor b = leaf(5);
  const Tensor h = function([&] {
    const Tensor square = w * w;
    square.backward();
    return square;
  })();
  expect_values(grad(h * b, b), {4});
  expect_error([&] { grad(h * b, w); }, "retain_graph");
}

TEST_P(Autograd, ALeafThatIsFrozenForAWhileKeepsItsGradient) {
  const Tensor w = leaf(3);
  const auto f = function([&] {
    w.requires_grad_(true);
    const Tensor counted = w * w;
    w.requires_grad_(false);
    const Tensor ignored = w * 5;
    w.requires_grad_(true);
    (counted + ignored).backward();
    w.requires_grad_(false);
  });
  for (int call = 1; call <= 5; ++call) {
    w.requires_grad_(call == 4);
    f();
    EXPECT_FALSE(w.requires_grad());
    expect_values(w.grad(), {6.0 * call});
  }
}

TEST_P(Autograd, AGradientsHistoryPassesThroughTheResultsThatItReads) {
  const Tensor t = leaf(1);
  const auto [x, cubed] = function([&] {
    const Tensor doubled = t * 2;
    return std::pair(doubled, doubled * doubled * doubled);
  })();
  expect_values(grad(grad(cubed, x, {.create_graph = true}) * x, x), {36});

  const Tensor zero = leaf(0);
  const Tensor y = function([&] { return exp(zero); })();
  expect_values(grad(grad(y, zero, {.create_graph = true}) * y, y), {2});
}

TEST_P(Autograd, AGradientWithoutAGraphHasNoneOfItsSeedsHistory) {
  const Tensor x = leaf(1);
  const Tensor seed = leaf(3);
  expect_values(function([&] { return grad(grad(x + 1, x, {.grad_outputs = {seed}}) * seed, seed); })(), {3});
}

TEST_P(Autograd, InPlaceOpsCarryHistory) {
  const Tensor x = tensor({1.0F, 2.0F, 3.0F}).requires_grad_();
  const auto f = function([&] {
    const Tensor y = x * 2;
    const Tensor before = y.slice(0, 0, 2).clone();
    y.mul_(x).assign_slice_(0, 0, 1, 7);
    return cat({y, before, grad(y.sum(), x)});
  });
  for (int call = 0; call < 2; ++call) expect_values(f(), {7, 8, 18, 2, 4, 0, 8, 12});
}

TEST_P(Autograd, ACheckpointChangesNoGradient) {
  const Tensor w = randn({8, 8}).requires_grad_();
  const Tensor x = randn({5, 8});
  const auto block = [&] { return softmax(dropout(matmul(tanh(matmul(x, w)), w), 0.3), -1); };
  const auto f = function([&] { return grad(checkpoint(block).square().sum(), w); });
  for (const unsigned seed : {1U, 2U}) {
    manual_seed(seed);
    const Tensor expected = grad(block().square().sum(), w);
    manual_seed(seed);
    expect_close(f(), expected);
  }
}

TEST(Checkpoint, AWholeStepNeedsLessWorkspaceWithIt) {
  const Tensor w = (randn({64, 64}) / 8).requires_grad_();
  const auto workspace = [&](bool thrifty) {
    const auto step = jit([&](Tensor h) {
      const auto block = [&] { return tanh(matmul(tanh(matmul(tanh(matmul(tanh(matmul(h, w)), w)), w)), w)); };
      for (int i = 0; i < 8; ++i) h = thrifty ? checkpoint(block) : block();
      return grad(h.sum(), w);
    });
    step(randn({256, 64}));
    return step.stats().workspace_bytes;
  };
  EXPECT_LT(2 * workspace(true), workspace(false));
}

class HostCallbacks : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, HostCallbacks, ::testing::Values(Mode::Eager, Mode::CaptureAlways),
                         ::testing::PrintToStringParamName());

TEST_P(HostCallbacks, AHookSeesUsesFromBeforeItWasRegisteredAndMayReadValues) {
  const Tensor x = leaf(2);
  float seen = 0;
  function([&] {
    const Tensor square = x * x;
    const Tensor early = square * 5;
    square.register_hook([&](const Tensor& whole) {
      seen = whole.item<float>();
      return whole / 2;
    });
    (early + square * 3).backward();
  })();
  EXPECT_EQ(seen, 8);
  expect_values(x.grad(), {16});
}

TEST_P(HostCallbacks, HooksOnALeafRunInOrderUntilRemoved) {
  const Tensor x = leaf(1);
  const auto remove = x.register_hook([](const Tensor& g) { return g + 1; });
  x.register_hook([](const Tensor& g) { return g * 10; });
  const auto f = function([&] { return grad(x * 2 + x, x); });
  expect_values(f(), {40});
  remove();
  expect_values(f(), {30});
}

TEST_P(HostCallbacks, AHookOutlastsAFreeze) {
  const Tensor x = leaf(1);
  x.register_hook([](const Tensor& g) { return g * 10; });
  x.requires_grad_(false).requires_grad_(true);
  function([&] { (x * 2).backward(); })();
  expect_values(x.grad(), {20});
}

TEST_P(HostCallbacks, ReadingAValueDoesNotTieTwoPassesTogether) {
  const Tensor a = leaf(3);
  const Tensor b = leaf(2);
  const Tensor slope = function([&] {
    const Tensor h = a * a;
    const Tensor z = h * b;
    EXPECT_EQ(z.item<float>(), 18);
    Tensor by_b = grad(z, b);
    h.backward();
    return by_b;
  })();
  expect_values(cat({slope, a.grad()}), {9, 6});
}

TEST_P(HostCallbacks, ACustomOpHasItsOwnDerivativeToAnyOrder) {
  const Tensor x = leaf(1);
  const auto f = function([&] { return custom_cube({x * 2})[0] * 5; });
  const Tensor y = f();
  const Tensor slope = grad(y, x, {.create_graph = true});
  expect_values(cat({y, slope, grad(slope, x)}), {40, 120, 240});
  function([&] { (custom_cube({x * 2})[0] * 5).backward(); })();
  expect_values(x.grad(), {120});
}

TEST_P(HostCallbacks, BackwardGoesOnIntoHistoryFromBeforeTheCall) {
  const Tensor x = leaf(3);
  function([](const Tensor& square) { (square * square).backward(); })(x * x);
  expect_values(x.grad(), {108});
}

TEST(AutogradErrors, NameTheCause) {
  const Tensor x = leaf(1);
  const Tensor wide = ones({3}).requires_grad_();
  expect_error([] { ones({1}).backward(); }, "does not depend on any tensor that requires a gradient");
  expect_error([&] { (wide * 2).backward(); }, "[3] is not a single element");
  expect_error([&] { (wide * 2).backward(ones({4})); }, "f32[3] cannot be f32[4]");
  expect_error([&] { grad(x * 2, wide); }, "allow_unused");
  EXPECT_FALSE(grad(x * 2, wide, {.allow_unused = true}).defined());
  expect_error([] { arange(3).requires_grad_(); }, "i64 cannot have a gradient");
  expect_error([&] { x.add_(1); }, "no_grad");
  expect_error([] { ones({1}).expand({3}).zero_(); }, "a view that repeats elements");
  expect_error([&] { wide[0].zero_(); }, "a view of a leaf");

  CustomOp wrong = custom_cube;
  wrong.forward = [](const Tensors& inputs) { return inputs; };
  wrong.backward = [](const Tensors&, const Tensors&, const Tensors&) { return Tensors{ones({2})}; };
  expect_error([&] { wrong({wide})[0].sum().backward(); }, "cube: the gradient of f32[3] cannot be f32[2]");
  const Tensor y = x * 2;
  y.register_hook([](const Tensor& g) { return g.to(DType::Float64); });
  expect_error([&] { y.backward(); }, "a hook's result");
  EXPECT_FALSE(x.grad().defined());
}

}  // namespace
}  // namespace warmfuse::test
