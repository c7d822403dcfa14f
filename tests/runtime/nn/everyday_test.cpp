#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "warmfuse/jit.h"
#include "warmfuse/nn.h"
#include "warmfuse/ops.h"
#include "warmfuse/random.h"

namespace warmfuse::nn {
namespace {

TEST(ModuleHooks, ReplaceInputsAndOutputsUntilTheyAreRemovedAndCapturesNotice) {
  ReLU layer;
  const Tensor x = tensor({-1.0F});
  auto call = jit("hooked", [&](const Tensor& input) { return layer(input); }, {.capture = Capture::Once});
  const auto twice = [&] { return call(x).item<float>() + call(x).item<float>(); };
  EXPECT_EQ(twice(), 0);
  const auto remove_first = layer.register_forward_pre_hook([](const Tensors& inputs) { return Tensors{-inputs[0]}; });
  EXPECT_EQ(twice(), 2);
  layer.register_forward_hook(
      [](const Tensors& inputs, const Tensors& outputs) { return Tensors{outputs[0] + 10 * inputs[0]}; });
  EXPECT_EQ(twice(), 22);
  remove_first();
  EXPECT_EQ(twice(), -20);
  EXPECT_EQ(x.item<float>(), -1);
  layer.register_forward_pre_hook([](const Tensors& inputs) { return Tensors{inputs[0], inputs[0]}; });
  EXPECT_THROW(layer(x), Error);
}

TEST(ModuleHooks, SeeEachTensorOfAResult) {
  LSTM layer(2, 3);
  std::vector<Shape> seen;
  layer.register_forward_hook([&](const Tensors& /*inputs*/, const Tensors& outputs) {
    for (const Tensor& output : outputs) seen.push_back(output.shape());
    return Tensors();
  });
  layer(zeros({4, 2}));
  EXPECT_EQ(seen, (std::vector<Shape>{{4, 3}, {1, 3}, {1, 3}}));
}

TEST(Containers, AParameterDictTrainsWhatItIsGiven) {
  ParameterDict gains;
  gains.insert("low", ones({2}));
  EXPECT_THROW(gains.insert("low", ones({3})), Error);
  EXPECT_TRUE(gains.contains("low") && !gains.contains("high"));
  EXPECT_TRUE(gains.at("low").requires_grad());
  EXPECT_EQ(gains.state_dict().at(0).first, "low");
  EXPECT_EQ(gains.at("low").numel(), 2);
}

TEST(Containers, NameTheirMembersAndApplyVisitsChildrenFirst) {
  ModuleDict<ParameterList> lists;
  lists.emplace("b").push_back(ones({2}));
  lists.emplace("a");
  EXPECT_THROW(lists.emplace("a"), Error);
  EXPECT_EQ(lists.named_parameters().at(0).first, "b.0");
  EXPECT_TRUE(lists.at("b")[0].requires_grad());
  std::vector<std::string> paths;
  lists.apply([&](Module& module) { paths.push_back(module.path()); });
  EXPECT_EQ(paths, (std::vector<std::string>{"b", "a", ""}));
}

TEST(Recurrent, EachPackedSequenceGetsWhatItWouldAlone) {
  const GRU layer(2, 3, {.bidirectional = true});
  const Tensors sequences = {randn({2, 2}), randn({5, 2})};
  const auto [packed, last] = layer(utils::rnn::pack_sequence(sequences, false));
  const auto [padded, lengths] = utils::rnn::pad_packed_sequence(packed, true);
  EXPECT_EQ(lengths.to_vector<std::int64_t>(), (std::vector<std::int64_t>{2, 5}));
  for (int i = 0; i < 2; ++i) {
    const auto [alone, hidden] = layer(sequences[i]);
    EXPECT_TRUE(allclose(padded[i].slice(0, 0, alone.size(0)), alone, 1e-5, 1e-6));
    EXPECT_TRUE(allclose(last.select(1, i), hidden, 1e-5, 1e-6));
  }
}

}  // namespace
}  // namespace warmfuse::nn
