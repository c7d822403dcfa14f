// Runs the C++ samples of the README and the manual. None may throw.

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <iostream>
#include <utility>

#include "gpt.h"
#include "temporary_folder.h"
#include "warmfuse/warmfuse.h"

namespace {

namespace wf = warmfuse;
using examples::Gpt;

constexpr int width = 16;

struct Classifier : wf::nn::ModuleOf<Classifier> {
  Classifier() { register_module("layer", layer); }
  wf::Tensor forward(const wf::Tensor& x) const { return layer(x); }
  wf::Tensor loss(const wf::Tensor& x, const wf::Tensor& y) const { return wf::cross_entropy(layer(x), y); }

  wf::nn::Linear layer{width, 4};
};

struct Batches {
  std::pair<wf::Tensor, wf::Tensor> next() {
    rows += 8;
    return {wf::randn({rows, width}), wf::randint(4, {rows})};
  }

  int rows = 0;
};

/// What the samples take as given. Each runs in an empty folder.
class Manual : public ::testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::current_path(folder_.path());
    for (int i = 0; i < layers; ++i) blocks.emplace_back(width, width);
  }
  void TearDown() override { std::filesystem::current_path(home_); }

  static double schedule(int i) { return 1e-3 / (i + 1); }

  [[maybe_unused]] bool seeded = (wf::manual_seed(0), true);  // Before the members that draw.
  int steps = 3;
  int layers = 2;
  int chunks = 1;
  examples::GptConfig config;
  Batches data;
  Classifier model;
  wf::nn::Linear block{width, width};
  wf::nn::LayerNorm norm{width};
  wf::nn::ModuleList<wf::nn::Linear> blocks;
  wf::optim::AdamW optimizer{model.parameters()};
  wf::ProcessGroup world;
  wf::ProcessGroup group;
  wf::Tensor x = wf::randn({8, width});
  wf::Tensor y = wf::randint(4, {8});
  wf::Function<std::function<wf::Tensor(wf::Tensor, wf::Tensor)>> step{
      "step", std::bind_front(&Classifier::loss, &model), {}};

 private:
  wf::TemporaryFolder folder_;
  std::filesystem::path home_ = std::filesystem::current_path();
};

#define SAMPLE(name) TEST_F(Manual, name)
#define COMPILED_SAMPLE(name)           \
  struct Manual_##name final : Manual { \
    [[gnu::used]] void sample();        \
  };                                    \
  void Manual_##name::sample()

#include "samples.inc"

}  // namespace
