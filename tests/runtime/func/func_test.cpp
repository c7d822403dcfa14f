// vmap, grad and the other transforms. python/tests/test_func.py compares them with PyTorch's at large.

#include <gtest/gtest.h>

#include <map>

#include "ir/collective.h"
#include "modes.h"

namespace warmfuse::test {
namespace {

using TensorsByName = std::map<std::string, Tensor>;

class Transforms : public EachMode {};
INSTANTIATE_TEST_SUITE_P(Each, Transforms, all_modes(), ::testing::PrintToStringParamName());

TEST_P(Transforms, PerSampleGradientsAreThoseOfALoop) {
  const nn::Linear layer(4, 3);
  const auto loss = [&](const NamedTensors& parameters, const Tensor& x) {
    return sum(square(func::functional_call(layer, parameters, x)));
  };
  const auto per_sample = function([&](const Tensor& batch) {
    return vmap(func::grad(loss), {.in_dims = {std::nullopt, 0}})(layer.named_parameters(), batch);
  });
  for (int call = 0; call < 2; ++call) {
    const Tensor batch = randn({2, 4});
    const NamedTensors grads = per_sample(batch);
    for (int i = 0; i < 2; ++i) {
      expect_close({grads[0].second[i], grads[1].second[i]}, grad({sum(square(layer(batch[i])))}, layer.parameters()));
    }
  }
  EXPECT_TRUE(layer.weight.is_leaf());
  EXPECT_FALSE(layer.weight.grad().defined());
}

TEST_P(Transforms, BackwardPassesThroughThem) {
  const auto cube = [](const Tensor& x) { return x * x * x; };
  const auto slopes = function([&](const Tensor& x) { return vmap(func::grad(cube))(x); });
  const Tensor x = tensor({1.F, 2.F}).requires_grad_();
  sum(slopes(x)).backward();
  expect_values(x.grad(), {6, 12});
  EXPECT_FALSE(slopes(x.detach()).requires_grad());
}

TEST_P(Transforms, AHessianHasABlockForEachPairOfArguments) {
  const auto second = function([](const Tensor& a, const Tensor& b) {
    return hessian<0, 1>([](const Tensor& x, const Tensor& y) { return sum(x * x * y); })(a, b);
  });
  const auto [by_x, by_y] = second(tensor({1.F, 2.F}), tensor({3.F, 4.F}));
  expect_values(std::get<0>(by_x), {6, 0, 0, 8});
  expect_values(std::get<1>(by_x), {2, 0, 0, 4});
  expect_values(std::get<0>(by_y), {2, 0, 0, 4});
  expect_values(std::get<1>(by_y), {0, 0, 0, 0});
}

TEST(TransformsOnCpu, ContainersKeepTheirStructure) {
  const auto scaled = [](double factor, const TensorsByName& in) {
    return std::pair(std::array{in.at("a") * factor, in.at("a") * in.at("b")}, std::optional(in.at("b") + 1));
  };
  const TensorsByName in{{"a", tensor({1.F, 2.F})}, {"b", tensor({3.F, 4.F})}};
  const auto [blocks, aux] = jacrev<1>(scaled, has_aux)(5.0, in);
  expect_values(blocks[0].at("a"), {5, 0, 0, 5});
  expect_values(blocks[1].at("b"), {1, 0, 0, 2});
  expect_values(aux.value(), {4, 5});
  expect_values(jacfwd<1>(scaled, has_aux)(5.0, in).first[1].at("a"), {3, 0, 0, 4});
  expect_values(vmap(scaled, {.in_dims = {std::nullopt, 0}})(5.0, in).first[1], {3, 8});
  expect_error([&] { vmap(scaled)(5.0, in); }, "needs std::nullopt in in_dims");
}

TEST(TransformsOnCpu, ProductsWithAJacobian) {
  const auto product = [](const Tensor& a, const Tensor& b) { return a * b; };
  const auto with_sum = [](const Tensor& a, const Tensor& b) { return std::pair(sum(a * b), a + b); };
  const Tensor a = tensor({1.F, 2.F});
  const Tensor b = tensor({3.F, 4.F});
  expect_values(jvp(product, std::tuple(a, b), std::tuple(b, a)).second, {10, 20});
  expect_values(std::get<2>(jvp(with_sum, std::tuple(a, b), std::tuple(b, a), has_aux)), {4, 6});

  const auto [value, gradients] = vjp(product, a, b);
  expect_values(value, {3, 8});
  expect_values(std::get<1>(gradients(b)), {3, 8});
  expect_values(std::get<0>(vmap(gradients)(eye(2))), {3, 0, 0, 4});
  expect_values(std::get<2>(vjp(with_sum, has_aux, a, b)), {4, 6});

  const auto [grads, rest] = func::grad_and_value<1, 0>(with_sum, has_aux)(a, b);
  expect_close({std::get<0>(grads), std::get<1>(grads), rest.second}, {a, b, a + b});
  expect_values(rest.first, {11});
}

TEST(TransformsOnCpu, ASharedMatrixMakesOneMatmul) {
  const Tensor weight = randn({8, 8});
  const auto mapped = jit(vmap([&](const Tensor& x) { return matmul(weight, x); }, {.in_dims = {1}, .out_dims = {1}}));
  const Tensor columns = randn({8, 5});
  expect_close(mapped(columns), matmul(weight, columns));
  EXPECT_EQ(mapped.stats().matmul_launches, 1);
}

TEST(TransformsOnCpu, AFunctionalCallLeavesCapturesAlone) {
  const nn::Linear layer(2, 2);
  const auto compiled = jit([&](const Tensor& x) { return layer(x); }, {.capture = Capture::Once});
  const Tensor x = ones({2});
  const Tensor before = compiled(x);
  layer.with_tensors({{"weight", zeros({2, 2})}}, [&] { expect_close(compiled(x), layer.bias); });
  expect_close(compiled(x), before);
  EXPECT_EQ(compiled.stats().replays, 1);
  expect_error([&] { func::functional_call(layer, {{"wait", x}}, x); }, "no parameter or buffer \"wait\"");
}

TEST(TransformRefusals, OnlyWhatIsNotMappedCanBeRead) {
  const Tensor x = tensor({1.F, 2.F});
  const auto times_own_value = [](const Tensor& a) { return a * (a * a).item<double>(); };
  expect_values(func::grad(times_own_value)(x[1]), {4});
  expect_error([&] { vmap(times_own_value)(x); }, "item: cannot read a value that vmap maps over");
}

TEST(TransformRefusals, AMappedValueCannotLeaveButAsAResult) {
  const Tensor outside = zeros({});
  Tensor kept;
  const auto leaks = [&](const Tensor& a) {
    kept = a * 2;
    return outside.add_(a);
  };
  expect_error([&] { vmap(leaks)(ones({2})); }, "add_: cannot write a value that vmap maps over");
  expect_values(outside, {0});
  expect_error([&] { kept.item<double>(); }, "it stood for one example inside vmap");
}

TEST(TransformsOnCpu, ValuesThatRanksShareAreRefused) {
  const auto shared = [](const Tensor& x) {
    return runtime::record(
        [&] { return runtime::tensor_of(ir::collective(ir::Op::Replicate, runtime::value_of("share", x), {})); });
  };
  expect_error([&] { vmap(shared)(ones({2, 2})); }, "shares a mapped value between ranks");
  expect_error([&] { jacrev(shared)(ones({2})); }, "shares a value between ranks");
}

}  // namespace
}  // namespace warmfuse::test
