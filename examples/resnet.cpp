// Loads ResNet-18, and fine-tunes it to tell in which of four directions the stripes in a noisy image run.
//
//   warmfuse-resnet [WEIGHTS [SAMPLE]]
//
// WEIGHTS is a safetensors file with torchvision's names, such as that of timm/resnet18.a1_in1k. Without it the network
// starts from random weights. SAMPLE has "images" and another library's "logits" for them, to compare with.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <array>
#include <cstdint>
#include <exception>
#include <map>
#include <numbers>
#include <stdexcept>
#include <string>
#include <vector>

namespace wf = warmfuse;
namespace nn = wf::nn;

namespace {

struct Block : nn::ModuleOf<Block> {
  Block(std::int64_t inputs, std::int64_t outputs, std::int64_t stride)
      : conv1(inputs, outputs, 3, {.stride = stride, .padding = 1, .bias = false}),
        bn1(outputs),
        conv2(outputs, outputs, 3, {.padding = 1, .bias = false}),
        bn2(outputs) {
    register_module("conv1", conv1);
    register_module("bn1", bn1);
    register_module("conv2", conv2);
    register_module("bn2", bn2);
    register_module("downsample", downsample);
    if (stride == 1) return;
    downsample.emplace_back<nn::Conv2d>(inputs, outputs, 1, nn::ConvLayerOptions{.stride = stride, .bias = false});
    downsample.emplace_back<nn::BatchNorm2d>(outputs);
  }

  wf::Tensor forward(const wf::Tensor& x) const {
    return wf::relu(bn2(conv2(wf::relu(bn1(conv1(x))))) + downsample(x));
  }

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  nn::Conv2d conv2;
  nn::BatchNorm2d bn2;
  nn::Sequential downsample;
};

struct ResNet18 : nn::ModuleOf<ResNet18> {
  ResNet18() {
    register_module("conv1", conv1);
    register_module("bn1", bn1);
    for (int i = 0; i < 4; ++i) {
      const std::int64_t width = 64 << i;
      stages[i].emplace_back<Block>(i == 0 ? width : width / 2, width, i == 0 ? 1 : 2);
      stages[i].emplace_back<Block>(width, width, 1);
      register_module(fmt::format("layer{}", i + 1), stages[i]);
    }
    register_module("fc", fc);
  }

  wf::Tensor features(const wf::Tensor& images) const {
    const wf::Tensor stem = wf::max_pool2d(wf::relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
    return wf::adaptive_avg_pool2d(stages[3](stages[2](stages[1](stages[0](stem)))), 1).flatten(1);
  }
  wf::Tensor forward(const wf::Tensor& images) const { return fc(features(images)); }

  nn::Conv2d conv1{3, 64, 7, {.stride = 2, .padding = 3, .bias = false}};
  nn::BatchNorm2d bn1{64};
  std::array<nn::Sequential, 4> stages;
  nn::Linear fc{512, 1000};
};

constexpr std::int64_t directions = 4;

wf::Tensor stripes(const wf::Tensor& labels) {
  constexpr std::int64_t size = 32;
  const std::int64_t count = labels.size(0);
  const wf::Tensor angle = labels.reshape({count, 1, 1, 1}) * (std::numbers::pi / directions);
  const wf::Tensor along = wf::arange(size) * wf::cos(angle) + wf::arange(size).unsqueeze(1) * wf::sin(angle);
  return wf::sin(along + wf::rand({count, 1, 1, 1}) * 7) + wf::randn({count, 3, size, size});
}

void compare(ResNet18& model, const std::string& path) {
  const wf::NamedTensors tensors = wf::load_safetensors(path).tensors;
  const std::map<std::string, wf::Tensor> sample(tensors.begin(), tensors.end());
  if (!sample.contains("images") || !sample.contains("logits"))
    throw std::runtime_error(path + " needs images and logits");
  model.eval();
  const wf::GradMode guard = wf::no_grad();
  const auto logits = wf::jit([&](const wf::Tensor& images) { return model(images); });
  fmt::print("logit_error {:.2e}\n", wf::max(wf::abs(logits(sample.at("images")) - sample.at("logits"))).item<float>());
}

void fine_tune(ResNet18& model) {
  const nn::Linear head(512, directions);
  wf::Tensors parameters = model.parameters();
  parameters.insert(parameters.end(), {head.weight, head.bias});
  wf::optim::AdamW optimizer(parameters);
  const auto step = wf::jit("train_step",
                            [&] {
                              const wf::Tensor labels = wf::randint(directions, {16});
                              const wf::Tensor loss = wf::cross_entropy(head(model.features(stripes(labels))), labels);
                              optimizer.zero_grad();
                              loss.backward();
                              optimizer.step();
                              return loss;
                            },
                            {.capture = wf::Capture::Once});
  model.train();
  constexpr int steps = 40;
  for (int i = 1; i <= steps; ++i) {
    optimizer.set_lr(1e-3 * (steps + 1 - i) / steps);
    const wf::Tensor loss = step();
    if (i % 10 == 0) fmt::print("step {} loss {:.3f}\n", i, loss.item<float>());
  }

  model.eval();
  const wf::GradMode guard = wf::no_grad();
  const auto accuracy = wf::jit([&](const wf::Tensor& labels) {
    return wf::mean((wf::argmax(head(model.features(stripes(labels))), 1) == labels).to(wf::DType::Float32));
  });
  fmt::print("directions_found {:.3f}\n", accuracy(wf::randint(directions, {128})).item<float>());
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> files(argv + 1, argv + argc);
  wf::manual_seed(0);
  ResNet18 model;
  if (!files.empty()) model.load_state_dict(wf::load_safetensors(files[0]).tensors);
  if (files.size() > 1) compare(model, files[1]);
  fine_tune(model);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "warmfuse-resnet: {}\n", error.what());
  return 1;
}
