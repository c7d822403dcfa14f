#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "runtime/record/record.h"
#include "testing.h"
#include "warmfuse/warmfuse.h"

namespace warmfuse::test {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> names_of(const NamedTensors& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

double stddev_of(const Tensor& x) { return warmfuse::std(x).item<double>(); }

/// Has every kind of member, and ties the weights of its two layers.
struct Net : nn::ModuleOf<Net> {
  Net() {
    layers.emplace_back(2, 2);
    layers.emplace_back(2, 2, false).weight = layers[0].weight;
    register_parameter("scale", scale);
    register_buffer("calls", calls);
    register_module("layers", layers);
    register_module("dropout", dropout);
  }

  Tensor forward(Tensor x, double shift = 0) const {
    calls += 1;
    for (const nn::Linear& layer : layers) x = layer(x);
    return dropout(x) * scale + shift;
  }

  using Module::register_buffer;
  using Module::register_module;
  using Module::register_parameter;

  Tensor scale = ones({2});
  Tensor calls = zeros({}, DType::Int64);
  nn::ModuleList<nn::Linear> layers;
  nn::Dropout dropout;
};

TEST(Module, ListsTiedParametersOnceAndSavesEveryName) {
  const Net net;
  EXPECT_THAT(names_of(net.named_parameters()), ElementsAre("scale", "layers.0.weight", "layers.0.bias"));
  EXPECT_THAT(names_of(net.named_buffers()), ElementsAre("calls"));
  EXPECT_THAT(names_of(net.state_dict()),
              ElementsAre("scale", "calls", "layers.0.weight", "layers.0.bias", "layers.1.weight"));
  for (const Tensor& parameter : net.parameters()) EXPECT_TRUE(parameter.requires_grad());
}

TEST(Module, FollowsAMemberThatIsReassigned) {
  Net net;
  net.scale = full({2}, 3.0).requires_grad_();
  EXPECT_TRUE(net.parameters()[0].is_same(net.scale));
}

TEST(Module, RefusesBadRegistrations) {
  Net net;
  Tensor integers = arange(2);
  Tensor computed = net.scale * 2;
  expect_error([&] { net.register_buffer("scale", integers); }, "register_buffer: the name \"scale\" is taken");
  expect_error([&] { net.register_buffer("a.b", integers); }, "is empty or has a dot");
  expect_error([&] { net.register_parameter("p", integers); }, "register_parameter: \"p\" is i64");
  expect_error([&] { net.register_parameter("p", computed); }, "has a history");
  expect_error([&] { net.register_module("m", nullptr); }, "is null");
  expect_error([&] { net.register_module("m", net); }, "contain itself");
}

TEST(Module, ModesAndRatesReachACapturedCall) {
  nn::Sequential net;
  nn::Dropout& layer = net.emplace_back<nn::Sequential>().emplace_back<nn::Dropout>(1.0);
  const auto f = jit([&](const Tensor& x) { return net(x); }, {.capture = Capture::Once});
  const Tensor x = ones({2});
  expect_values(f(x), {0, 0});
  net.eval();
  EXPECT_FALSE(layer.is_training());
  expect_values(f(x), {1, 1});
  net.train();
  expect_values(f(x), {0, 0});
  layer.set_p(0);
  expect_values(f(x), {1, 1});
}

TEST(Module, ClearsAndFreezesGradients) {
  const Net net;
  net(ones({1, 2}), 1.5).sum().backward();
  EXPECT_EQ(net.calls.item<std::int64_t>(), 1);
  for (const Tensor& parameter : net.parameters()) EXPECT_TRUE(parameter.grad().defined());
  net.zero_grad();
  for (const Tensor& parameter : net.parameters()) EXPECT_FALSE(parameter.grad().defined());
  net.requires_grad_(false);
  EXPECT_FALSE(net(ones({1, 2})).requires_grad());
}

TEST(Module, CallsStampTheirPathOnNodes) {
  struct Probe : nn::ModuleOf<Probe> {
    Tensor forward(const Tensor& x) {
      seen = ir::text_of(runtime::builder().origin.module);
      return x;
    }
    std::string seen;
  };
  nn::Sequential net;
  net.emplace_back<nn::ReLU>();
  const auto inner = std::make_shared<nn::Sequential>();
  const Probe& probe = inner->emplace_back<Probe>();
  net.push_back(inner);
  runtime::with_recording([&] {
    net(ones({1}));
    EXPECT_EQ(runtime::builder().origin.module, 0);
  });
  EXPECT_EQ(probe.path(), "1.0");
  EXPECT_EQ(probe.seen, "1.0");
}

TEST(Module, ConversionKeepsTiesAndIntegers) {
  Net net;
  const Tensor before = net.layers[0].weight.to(DType::Float64);
  net.to(DType::Float64);
  expect_close(net.layers[0].weight, before, 0);
  EXPECT_TRUE(net.layers[0].weight.is_same(net.layers[1].weight));
  EXPECT_TRUE(net.scale.is_leaf() && net.scale.requires_grad());
  EXPECT_EQ(net.calls.dtype(), DType::Int64);
}

TEST(StateDict, IsASnapshotThatLoadsInPlace) {
  Net net;
  const Tensors handles = net.parameters();
  const NamedTensors saved = net.state_dict();
  nn::init::constant_(net.scale, 5);
  net.calls += 3;
  net.load_state_dict(saved);
  expect_values(handles[0], {1, 1});
  expect_values(net.calls, {0});
  EXPECT_TRUE(net.scale.is_leaf() && net.scale.requires_grad());
}

TEST(StateDict, AFaultAnywhereLoadsNothing) {
  Net net;
  NamedTensors state = net.state_dict();
  state[0].second = zeros({2}, DType::Float64);
  const auto expect_refused = [&](const NamedTensors::value_type& last, std::string_view message) {
    NamedTensors changed = state;
    changed.back() = last;
    expect_error([&] { net.check_state_dict(changed); }, message);
    expect_error([&] { net.load_state_dict(changed); }, message);
    expect_values(net.scale, {1, 1});
  };
  expect_refused({"layers.1.weight", ones({2})}, "\"layers.1.weight\" is f32[2], and must be f32[2, 2]");
  expect_refused({"layers.1.weight", ones({2, 2}, DType::Int32)}, "is i32[2, 2]");
  expect_refused({"layers.1.weight", Tensor()}, "is undefined");
  expect_refused({"other", ones({2})}, "load_state_dict: unexpected tensor \"other\"");
  expect_refused(state[0], "\"scale\" comes twice");

  state.pop_back();
  expect_error([&] { net.load_state_dict(state); }, "missing tensor \"layers.1.weight\"");
  state.emplace_back("other", ones({2}));
  net.load_state_dict(state, false);
  expect_close(net.scale, zeros({2}), 0);
}

TEST(Layers, SequentialAppliesEachInTurn) {
  nn::Sequential net;
  const nn::Embedding& table = net.emplace_back<nn::Embedding>(5, 4);
  net.emplace_back<nn::LayerNorm>(4, 0.1);
  const nn::Linear& layer = net.emplace_back<nn::Linear>(4, 3);
  net.emplace_back<nn::GELU>(Approximate::Tanh);
  net.emplace_back<nn::RMSNorm>(3, 0.2);
  net.emplace_back<nn::SiLU>();
  net.emplace_back<nn::Tanh>();
  net.emplace_back<nn::ReLU>();
  const Tensor tokens = tensor<std::int64_t>({4, 0, 4});
  const Tensor hidden = linear(layer_norm(embedding(tokens, table.weight), {4}, {}, {}, 0.1), layer.weight, layer.bias);
  expect_close(net(tokens), relu(tanh(silu(rms_norm(gelu(hidden, Approximate::Tanh), {3}, {}, 0.2)))));
  EXPECT_THAT(names_of(net.named_parameters()),
              ElementsAre("0.weight", "1.weight", "1.bias", "2.weight", "2.bias", "4.weight"));
}

TEST(Layers, StartAsInPyTorch) {
  manual_seed(1);
  const nn::Linear layer(400, 300);
  for (const Tensor& parameter : layer.parameters()) {
    EXPECT_LE(max(abs(parameter)).item<float>(), 0.05F);
    EXPECT_GT(max(parameter).item<float>(), 0.045F);
    EXPECT_LT(min(parameter).item<float>(), -0.045F);
  }
  const nn::Embedding table(1000, 100, -1);
  EXPECT_NEAR(stddev_of(table.weight), 1, 0.02);
  EXPECT_FALSE(any(table.weight[999]).item<bool>());
  EXPECT_TRUE(nn::LayerNorm({2, 3}, 1e-5, false).parameters().empty());
  expect_error([] { nn::Linear(-1, 2); }, "Linear: shape [2, -1] has a negative size");
  expect_error([] { nn::Embedding(3, 2, 3); }, "Embedding: padding_idx 3 is out of range for 3 rows");
  expect_error([] { nn::Dropout(-0.5); }, "Dropout: the probability -0.5");
}

TEST(Init, DrawsWithTheStatedSpread) {
  manual_seed(2);
  const Tensor weight = zeros({300, 100, 2}).requires_grad_();  // Fan in 200, fan out 600.
  nn::init::normal_(weight, 3, 0.5);
  EXPECT_NEAR(weight.mean().item<double>(), 3, 0.01);
  EXPECT_NEAR(stddev_of(weight), 0.5, 0.01);
  nn::init::xavier_normal_(weight, 2);
  EXPECT_NEAR(stddev_of(weight), 0.1, 0.002);
  nn::init::xavier_uniform_(weight);
  EXPECT_NEAR(max(weight).item<double>(), 0.05 * std::sqrt(3), 1e-4);
  nn::init::kaiming_normal_(weight);
  EXPECT_NEAR(stddev_of(weight), 0.1, 0.002);
  nn::init::kaiming_uniform_(weight, std::sqrt(5));
  EXPECT_NEAR(min(weight).item<double>(), -1 / std::sqrt(200), 1e-4);
  nn::init::ones_(weight);
  expect_close(weight, ones_like(weight), 0);
  expect_error([&] { nn::init::uniform_(weight, 1, 0); }, "uniform_: cannot draw from 1 to 0");
  expect_error([] { nn::init::xavier_normal_(ones({3})); }, "xavier_normal_: needs at least 2 dimensions");
}

}  // namespace
}  // namespace warmfuse::test
