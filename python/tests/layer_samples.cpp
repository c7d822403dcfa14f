// Writes what the C++ layers hold and compute to a safetensors file, for test_layers.py. Each tensor's name is the
// Python expression for its layer, a bar, and "input.N", "output" or "state.NAME".

#include <iostream>
#include <string>

#include "warmfuse/warmfuse.h"

namespace wf = warmfuse;
namespace nn = wf::nn;

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: layer_samples FILE\n";
    return 2;
  }
  wf::TensorFile file;
  const auto add = [&](const std::string& expression, const auto& layer, const auto&... inputs) {
    int number = 0;
    (file.tensors.emplace_back(expression + "|input." + std::to_string(number++), inputs), ...);
    for (const auto& [name, value] : layer.state_dict())
      file.tensors.emplace_back(std::string(expression).append("|state.").append(name), value);
    file.tensors.emplace_back(expression + "|output", layer(inputs...).detach());
    wf::manual_seed(0);  // For the next layer.
  };

  wf::manual_seed(1);
  const wf::Tensor x = wf::randn({4, 2, 3});
  const wf::Tensor tiny = x * 1e-3;  // So that a norm's eps shows.
  const wf::Tensor logits = wf::randn({4, 3});
  const wf::Tensor rows = wf::tensor<std::int64_t>({0, 2, 1, 2});
  const wf::Tensor classes = wf::tensor<std::int64_t>({0, -100, 1, 2});
  wf::manual_seed(0);

  add("Linear(3, 5)", nn::Linear(3, 5), x);
  add("Linear(3, 5, False)", nn::Linear(3, 5, false), x);
  add("Embedding(3, 5)", nn::Embedding(3, 5), rows);
  add("Embedding(3, 5, -1, sparse=True)", nn::Embedding(3, 5, -1, true), rows);
  add("LayerNorm(3)", nn::LayerNorm(3), tiny);
  add("LayerNorm((2, 3), 0.5, True, False)", nn::LayerNorm({2, 3}, 0.5, true, false), x);
  add("LayerNorm(3, elementwise_affine=False)", nn::LayerNorm(3, 1e-5, false), x);
  add("RMSNorm(3)", nn::RMSNorm(3), tiny);
  add("RMSNorm((2, 3), 0.5, False)", nn::RMSNorm({2, 3}, 0.5, false), x);
  add("Dropout()", nn::Dropout(), x);
  add("Dropout(0.25)", nn::Dropout(0.25), x);
  add("GELU()", nn::GELU(), x);
  add("GELU('tanh')", nn::GELU(wf::Approximate::Tanh), x);
  add("ReLU()", nn::ReLU(), x);
  add("Sigmoid()", nn::Sigmoid(), x);
  add("SiLU()", nn::SiLU(), x);
  add("Tanh()", nn::Tanh(), x);
  add("Identity()", nn::Identity(), x);
  add("CrossEntropyLoss()", nn::CrossEntropyLoss(), logits, classes);
  add("CrossEntropyLoss(arange(1.0, 4.0), ignore_index=1, reduction='sum', label_smoothing=0.1)",
      nn::CrossEntropyLoss({.weight = wf::tensor({1.0F, 2.0F, 3.0F}),
                            .ignore_index = 1,
                            .reduction = wf::Reduction::Sum,
                            .label_smoothing = 0.1}),
      logits, rows);
  add("MSELoss()", nn::MSELoss(), x, tiny);
  add("MSELoss(reduction='none')", nn::MSELoss(wf::Reduction::None), x, tiny);
  wf::save_safetensors(argv[1], file);
}
