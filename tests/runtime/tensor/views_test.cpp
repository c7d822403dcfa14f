#include <thread>

#include "modes.h"
#include "runtime/record/recorder.h"

namespace warmfuse::test {
namespace {

class Views : public EachMode {};
INSTANTIATE_TEST_SUITE_P(, Views, all_modes(), ::testing::PrintToStringParamName());

Tensor counting(const Shape& shape) { return arange(shape.numel()).to(DType::Float32).reshape(shape); }

TEST_P(Views, AKeptOneSeesWritesToItsBase) {
  const Tensor buffer = zeros({2, 2});
  const Tensor flat = buffer.view({-1});
  const Tensor column = buffer.select(1, 1);
  const auto f = function([&](const Tensor& x) {
    const Tensor before = flat.sum();
    buffer[0].add_(x);
    return stack({before, flat.sum(), column.sum()});
  });
  for (const double call : {0, 1, 2}) expect_values(f(tensor({1.0F, 2.0F})), {3 * call, 3 * call + 3, 2 * call + 2});
  expect_values(flat, {3, 6, 0, 0});
}

TEST_P(Views, AWriteThroughAnyChainReachesTheBase) {
  using Chain = std::function<Tensor(const Tensor&)>;
  const std::vector<std::pair<Chain, std::vector<double>>> cases = {
      {[](const Tensor& x) { return x.select(1, 0); }, {9, 1, 2, 9, 4, 5}},
      {[](const Tensor& x) { return x.t()[2].slice(0, 1); }, {0, 1, 2, 3, 4, 9}},
      {[](const Tensor& x) { return x.flatten().slice(0, 1, to_end, 2); }, {0, 9, 2, 9, 4, 9}},
      {[](const Tensor& x) { return x.t().view({6}).slice(0, 1, 3); }, {0, 9, 2, 9, 4, 5}},
      {[](const Tensor& x) { return x.expand({4, 2, 3})[2][1]; }, {0, 1, 2, 9, 9, 9}},
      {[](const Tensor& x) { return x.chunk(3, 1)[1].detach(); }, {0, 9, 2, 3, 9, 5}},
      {[](const Tensor& x) { return x.contiguous(); }, {9, 9, 9, 9, 9, 9}},
      {[](const Tensor& x) { return x.slice(1, 2, 2); }, {0, 1, 2, 3, 4, 5}},
      // These are copies in PyTorch too.
      {[](const Tensor& x) { return x.t().contiguous(); }, {0, 1, 2, 3, 4, 5}},
      {[](const Tensor& x) { return x.t().reshape({6}); }, {0, 1, 2, 3, 4, 5}}};
  for (const auto& [chain, expected] : cases) {
    const Tensor outside = counting({2, 3});
    const auto f = function([&, &chain = chain] {
      const Tensor inside = counting({2, 3});
      for (const Tensor& x : {inside, outside}) chain(x).fill_(9);
      return inside;
    });
    for (int call = 0; call < 2; ++call) {
      outside.copy_(counting({2, 3}));
      expect_values(f(), expected);
      expect_values(outside, expected);
    }
  }
}

TEST_P(Views, AWriteReadsTheOldValuesOfWhatItOverlaps) {
  const Tensor x = counting({5});
  const auto shift = function([&] { x.slice(0, 1, 3).copy_(x.slice(0, 0, 2)); });
  shift();
  expect_values(x, {0, 0, 1, 3, 4});
  x[0].fill_(7);
  shift();
  expect_values(x, {7, 7, 0, 3, 4});
}

TEST_P(Views, AReturnedOneIsAViewOfTheArgument) {
  const auto second_row = function([](const Tensor& x) { return x.t()[1]; });
  for (const int first : {0, 1, 2}) {
    const Tensor all = zeros({4, 2});
    second_row(all.slice(0, first, first + 2)).fill_(1);
    expect_values(all.sum(0), {0, 2});
    expect_values(all[first], {0, 1});
  }
}

TEST_P(Views, AKeptTransposeOfAParameterTrainsIt) {
  const Tensor w = ones({2, 2}).requires_grad_();
  optim::SGD optimizer({w}, {.lr = 0.1});
  const Tensor transposed = w.t();
  const auto step = function([&] {
    optimizer.zero_grad();
    matmul(ones({1, 2}), transposed).square().sum().backward();
    optimizer.step();
  });
  for (int call = 0; call < 3; ++call) step();
  expect_close(w, full({2, 2}, 0.6 * 0.6 * 0.6));
}

TEST_P(Views, GradientsPassThroughWritesAndTheViewsFollow) {
  const Tensor x = tensor({1.0F, 2.0F}).requires_grad_();
  const auto f = function([&] {
    const Tensor out = zeros({3, 2});
    const Tensor last = out[2];
    out[0].copy_(x);
    for (const int t : {1, 2}) out[t].copy_(out[t - 1] * x);
    return Tensors{last.detach(), grad(last.sum(), x)};
  });
  for (int call = 0; call < 2; ++call) expect_close(f(), Tensors{tensor({1.0F, 8.0F}), tensor({3.0F, 12.0F})});
}

TEST_P(Views, AWriteWithoutGradientsLeavesTheHistory) {
  const Tensor x = tensor({0.4F, 1.6F}).requires_grad_();
  const auto f = function([&] {
    const Tensor y = x * 1;
    y.data().round_();
    return grad(y.square().sum(), x);
  });
  for (int call = 0; call < 2; ++call) expect_values(f(), {0, 4});
}

TEST_P(Views, ASavedValueIsNotSpoiltByALaterWrite) {
  const Tensor x = tensor({1.0F, 2.0F}).requires_grad_();
  const Tensor factors = counting({3});
  const auto f = function([&] { return (x * factors.slice(0, 1)).sum(); });
  for (int call = 0; call < 2; ++call) {
    factors.copy_(counting({3}));
    const Tensor y = f();
    factors[2].zero_();
    expect_values(grad(y, x), {1, 2});
  }
}

TEST_P(Views, ATensorThatRetainsItsGradientCollectsIt) {
  const Tensor x = leaf(2);
  const auto forward = [&] {
    const Tensor h = x * 3;
    h.retain_grad();
    h.add_(1);
    return Tensors{h, h * h};
  };
  const auto inside = function([&] {
    const Tensors results = forward();
    for (int pass = 0; pass < 2; ++pass) results[1].backward({}, true);
    return results[0].grad();
  });
  const auto outside = function(forward);
  for (int call = 0; call < 3; ++call) {
    expect_values(inside(), {28});
    const Tensors results = outside();
    results[1].backward();
    expect_values(results[0].grad(), {14});
  }
}

TEST_P(Views, AnEntryOfAStateDictIsASnapshotWhoseWritesReachTheModule) {
  const nn::Linear layer(1, 2);
  nn::init::ones_(layer.bias);
  const Tensor entry = layer.state_dict()[1].second;
  layer.bias.data().add_(1);
  expect_values(entry, {1, 1});
  const auto halve = function([&] { entry[0].mul_(0.5); });
  for (int call = 0; call < 3; ++call) halve();
  expect_values(layer.bias, {0.25, 2});
  expect_values(entry, {0.25, 1});
}

TEST_P(Views, AFailedCallChangesNoPartOfATensor) {
  const Tensor x = zeros({4});
  const auto f = function([&](const Tensor& index) { x.slice(0, 0, 1).copy_(index_select(ones({2}), 0, index)); });
  const auto fail = [&] {
    f(tensor<std::int64_t>({5}));
    synchronize();
  };
  for (int call = 0; call < 2; ++call) expect_error(fail, "index 5 is out of range");
  expect_values(x, {0, 0, 0, 0});
}

TEST(SetData, SharesTheElementsAndKeepsTheGradientAndHooks) {
  const Tensor p = leaf(1);
  int calls = 0;
  p.register_hook([&](const Tensor&) { return ++calls, Tensor(); });
  const Tensor old = p.detach();
  const auto step = jit([&] { p.square().backward(); });
  step();
  const Tensor data = full({1}, 3.0);
  p.set_data(data);
  data.add_(1);
  step();
  expect_values(p.grad(), {2 + 8});
  expect_values(old, {1});
  EXPECT_EQ(calls, 2);
  expect_error([&] { (p * 2).set_data(ones({2})); }, "cannot become f32[2]");
  expect_error([&] { jit([&] { p.set_data(old); }, {.capture = Capture::Once})(); }, "replaces a tensor's data");
}

TEST(SetData, IsTakenBackIfTheCallFails) {
  const DeviceScope on_cpu(Device::cpu());
  const Tensor p = leaf(1);
  const auto step = jit([&](std::int64_t index) {
    p.set_data(p.data() * 2);
    return index_select(p, 0, tensor({index}));
  });
  step(0);
  expect_error([&] { step(1); }, "index 1 is out of range");
  expect_values(p, {2});
}

TEST(ViewsInCaptures, WhereAViewStartsIsNoPartOfTheProgram) {
  const Tensor data = counting({40, 4});
  const auto total = jit([](const Tensor& batch) { return batch.view({-1}).sum(); });
  for (int start = 0; start < 40; start += 4)
    expect_values(total(data.slice(0, start, start + 4)), {64.0 * start + 120});
  EXPECT_EQ(total.stats().misses, 1);
}

TEST(ViewsInCaptures, AnArgumentMayBeAViewOfWhatTheBodyWritesAfterReadingIt) {
  const Tensor rows = counting({2, 1});
  const auto reads_first = jit([&](const Tensor& x) { rows.add_(x); }, {.capture = Capture::Once});
  for (int call = 0; call < 2; ++call) reads_first(rows[1]);
  expect_values(rows, {3, 4});
  const auto writes_first = jit([&](const Tensor& x) { return rows.add_(1) * x; }, {.capture = Capture::Once});
  writes_first(ones({1}));
  expect_error([&] { writes_first(rows[1]); }, "also an argument");
}

TEST(ViewsInCaptures, AReplayTellsAGradientFromATensorThatWasOrIsInItsElements) {
  const Tensor w = leaf(1);
  w.backward();
  const Tensor kept = w.grad();
  const auto read_after_pass = jit([&] { return (w * 3).backward(), kept * 1; }, {.capture = Capture::Once});
  expect_values(read_after_pass(), {4});
  w.set_grad(full({1}, 100.0));
  for (int call = 0; call < 2; ++call) expect_values(read_after_pass(), {4});
  w.grad().set_data(kept);
  expect_values(read_after_pass(), {7});
}

TEST(Snapshots, StayWholeForAThreadThatReadsThemDuringAnUpdateOnCpu) {
  const nn::Linear layer(512, 512);
  for (int round = 0; round < 20; ++round) {
    nn::init::constant_(layer.weight, round);
    const Tensor snapshot = layer.state_dict()[0].second;
    const std::jthread reader([&] { expect_values((snapshot != round).sum(), {0}); });
    layer.weight.data().add_(1);
  }
}

TEST(SliceWrites, AlongTwoAxesOrWithAStepTakeMemoryInProportionToTheSteps) {
  const Tensor w = random_leaf({64});
  const auto gradient = [&](int steps) {
    const Tensor h = zeros({2, steps, 64});
    const Tensor woven = zeros({64 * steps + 1});
    for (int t = 1; t < steps; ++t) {
      h[0][t].copy_(w + h[0][t - 1]);
      h[1][t].copy_(w + h[0][t]);
      woven.slice(0, t, to_end, steps).copy_(h[1][t]);
    }
    return grad(woven.square().mean(), w);
  };
  const auto compiled = jit(gradient);
  expect_close(compiled(10), gradient(10));
  const std::int64_t bytes_for_ten = compiled.stats().workspace_bytes;
  compiled(100);
  EXPECT_LT(compiled.stats().workspace_bytes, 20 * bytes_for_ten);  // A buffer for each step would make it 100.
}

TEST(SliceWrites, ThatAreReadBackEagerlyDoNotCopyTheBufferOnCpu) {
  const Tensor w = random_leaf({8});
  const Tensor out = ones({50, 8});
  out[0].zero_();
  const auto address = [&] { return runtime::array_of("test", out).data(); };
  const std::byte* const start = address();
  for (int t = 1; t < 50; ++t) {
    out[t].copy_(out[t - 1] * w + 1);
    ASSERT_EQ(address(), start);
  }
  expect_close(grad(out[3].sum(), w), 2 * w.detach() + 1);
}

TEST(SliceWrites, InACompiledLoopTakeMemoryForOneBuffer) {
  constexpr int steps = 100;
  const Tensor w = random_leaf({64});
  const auto forward = [&] {
    const Tensor out = zeros({steps, 64});
    for (int t = 0; t < steps; ++t) out[t].copy_(tanh(t == 0 ? w : out[t - 1] * w));
    return out.square().mean();
  };
  const auto whole = jit([&] { return grad(forward(), w); });
  const auto node = jit(forward);
  const Tensor loss = node();
  const std::int64_t buffer_bytes = std::int64_t{steps} * 64 * 4;
  EXPECT_LT(node.stats().saved_bytes, 4 * buffer_bytes);
  expect_close(grad(loss, w), grad(forward(), w));
  expect_close(whole(), grad(forward(), w));
  for (const Stats& stats : {whole.stats(), node.stats()}) EXPECT_LT(stats.workspace_bytes, 8 * buffer_bytes);
}

TEST(SliceWrites, LeaveTheBufferWhereItIsAndShareOneProgram) {
  const DeviceScope on_cpu(Device::cpu());
  const Tensor buffer = zeros({100, 8});
  const auto address = [&] { return runtime::array_of("test", buffer).data(); };
  const std::byte* const start = address();
  const Tensor row = ones({8});
  buffer[0].add_(row);
  const std::int64_t misses = stats().misses;
  for (int t = 1; t < 100; ++t) buffer[t].add_(row);
  EXPECT_EQ(stats().misses, misses);
  buffer[0].copy_(random_leaf({8}) * 0);
  EXPECT_EQ(address(), start);
  expect_values(buffer.sum(), {99 * 8});
}

TEST(ChainsOfViews, OfAnyLengthAreReadAndFreed) {
  constexpr int length = 50'000;
  const Tensor all = counting({length + 1});
  Tensor rest = all;
  for (int i = 0; i < length; ++i) rest = rest.slice(0, 1).unsqueeze(0)[0];
  rest.neg_();
  expect_values(all[-1], {-length});
}

TEST(ChainsOfViews, AreWrittenThroughInFewLaunchesWithTheirGradient) {
  constexpr int length = 500;
  const Tensor x = counting({length + 1}).requires_grad_();
  const Tensor all = x * 1;
  Tensor rest = all;
  for (int i = 0; i < length; ++i) rest = rest.slice(0, 1).unsqueeze(0)[0];
  const std::int64_t before = stats().launches;
  rest.mul_(3);
  EXPECT_LT(stats().launches - before, 20);
  expect_values(all.slice(0, -2), {length - 1, 3 * length});
  expect_values(grad(all.sum(), x).slice(0, -2), {1, 3});
}

TEST(ChainsOfViews, OfOneTensorAreTakenByManyThreads) {
  const Tensor w = counting({4, 4}).requires_grad_();
  const Tensor kept = w.t();
  const auto read = [&] {
    for (int i = 0; i < 50; ++i) expect_values(jit([&] { return (kept[1] + w.detach()[0]).sum(); })(), {28 + 6});
  };
  const std::jthread other(read);
  read();
}

TEST(InPlaceForms, GiveWhatTheirOpsGive) {
  const Tensor y = rand({2, 3}) + 1;
  const Tensor index = tensor<std::int64_t>({1, 1});
  const Tensor indices = zeros({1, 3}, DType::Int64);
  const auto check = [](const auto& in_place, const auto& op) {
    const Tensor source = (rand({3, 3}) * 3 + 0.1).requires_grad_();
    const Tensor base = source.clone();
    in_place(base.slice(0, 1));
    const Tensor expected = cat({source.slice(0, 0, 1), op(source.slice(0, 1))});
    expect_close(base, expected);
    expect_close(grad(base.square().sum(), source), grad(expected.square().sum(), source));
  };
#define CHECK_FORM(name, ...)                             \
  check([&](const Tensor& x) { x.name##_(__VA_ARGS__); }, \
        [&](const Tensor& x) { return name(x __VA_OPT__(, ) __VA_ARGS__); })
  // clang-format off
  CHECK_FORM(abs, ); CHECK_FORM(neg, ); CHECK_FORM(square, ); CHECK_FORM(sign, ); CHECK_FORM(floor, );
  CHECK_FORM(ceil, ); CHECK_FORM(round, ); CHECK_FORM(trunc, ); CHECK_FORM(reciprocal, ); CHECK_FORM(sqrt, );
  CHECK_FORM(rsqrt, ); CHECK_FORM(exp, ); CHECK_FORM(expm1, ); CHECK_FORM(log, ); CHECK_FORM(log1p, );
  CHECK_FORM(sin, ); CHECK_FORM(cos, ); CHECK_FORM(tanh, ); CHECK_FORM(sigmoid, ); CHECK_FORM(erf, );
  CHECK_FORM(relu, ); CHECK_FORM(add, y); CHECK_FORM(sub, y); CHECK_FORM(mul, y); CHECK_FORM(div, y);
  CHECK_FORM(pow, y); CHECK_FORM(remainder, y); CHECK_FORM(clamp, 1, 2); CHECK_FORM(clamp_min, y);
  CHECK_FORM(clamp_max, y); CHECK_FORM(lerp, y, 0.25); CHECK_FORM(masked_fill, y > 1.5, 0);
  CHECK_FORM(addcmul, y, y, 2); CHECK_FORM(addcdiv, y, y + 1, 2); CHECK_FORM(scatter_add, 0, indices, y);
  CHECK_FORM(index_add, 0, index, y);
  // clang-format on
#undef CHECK_FORM
  const Tensor drawn = zeros({2, 2000});
  drawn[0].uniform_(2, 4);
  drawn[1].normal_(-1, 0.5);
  expect_values(drawn.mean(1), {3, -1}, 0.02);
}

TEST(CustomGradients, AreSummedAndConvertedToFitTheirInputs) {
  const CustomOp scaled = {.name = "scaled",
                           .forward = [](const Tensors& inputs) { return Tensors{inputs[0] * ones({4, 2, 3})}; },
                           .backward = [](const Tensors&, const Tensors&, const Tensors& grads) { return grads; }};
  const Tensor x = ones({2, 1}, DType::BFloat16).requires_grad_();
  expect_close(grad(scaled({x})[0].sum(), x), full({2, 1}, 12, DType::BFloat16));
}

TEST(Hooks, MayWriteToTheGradientThatTheyAreGiven) {
  const Tensor x = leaf(1);
  const Tensor other = leaf(1);
  x.register_hook([](const Tensor& g) { return g.mul_(5), Tensor(); });
  (x + other).backward();
  expect_values(x.grad(), {5});
  expect_values(other.grad(), {1});
}

}  // namespace
}  // namespace warmfuse::test
