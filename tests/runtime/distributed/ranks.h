#pragma once

#include <functional>
#include <string>

#include "testing.h"
#include "warmfuse/warmfuse.h"

// Every rank runs every test, from the same seed, and so can work out by itself what one process would get. Tests with
// `Peers` in their names need two ranks or more, and those with `Alone` gain nothing from a second.
namespace warmfuse::test {

namespace dist = distributed;

inline constexpr int steps = 10;

inline int own_rank() { return ProcessGroup().rank(); }
inline int rank_count() { return ProcessGroup().size(); }

/// This rank's equal part.
inline Tensor own_part(const Tensor& whole, std::int64_t dim = 0, const ProcessGroup& group = {}) {
  return whole.chunk(group.size(), dim)[group.rank()];
}

/// The loss of each step, and then the parameters.
inline Tensors train(const nn::Module& model, const std::function<Tensor(int step)>& step) {
  Tensors results;
  for (int i = 0; i < steps; ++i) results.push_back(step(i).detach());
  for (const Tensor& parameter : model.parameters()) results.push_back(parameter.detach().clone());
  return results;
}

/// Inputs and targets for each step. They are drawn on the CPU, so that no test compiles a GPU's kernel for them.
struct Batches {
  Batches(std::int64_t rows, std::int64_t width) {
    const Device device = default_device();
    const DeviceScope on_cpu(Device::cpu());
    for (int i = 0; i < steps; ++i) {
      x.push_back(randn({rows, width}).to(device));
      y.push_back(randn({rows, width}).to(device));
    }
  }

  Tensors x;
  Tensors y;
};

/// AdamW with two groups that differ in rate and decay.
inline std::unique_ptr<optim::AdamW> two_group_optimizer(const nn::Module& model) {
  Tensors matrices;
  Tensors vectors;
  for (const Tensor& parameter : model.parameters()) (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
  auto optimizer =
      std::make_unique<optim::AdamW>(matrices, optim::AdamWOptions{.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1});
  optimizer->add_param_group(vectors, {.lr = 0.003, .eps = 1e-4, .weight_decay = 0});
  return optimizer;
}

}  // namespace warmfuse::test
