// A mixture of experts learns a function that is linear in each quadrant. A router sends each point to two of the
// experts, so the size of every expert's batch depends on the data.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

#include <cstdint>

namespace wf = warmfuse;

namespace {

struct Mixture : wf::nn::ModuleOf<Mixture> {
  static constexpr int expert_count = 6;

  Mixture() {
    for (int i = 0; i < expert_count; ++i) experts.emplace_back(2, 1);
    register_module("router", router);
    register_module("experts", experts);
  }

  wf::Tensor forward(const wf::Tensor& x) const {
    const auto [scores, chosen] = wf::topk(router(x), 2);
    const wf::Tensor weights = wf::softmax(scores, -1).flatten();
    wf::Tensor result = wf::zeros({x.size(0), 1});
    for (int i = 0; i < expert_count; ++i) {
      // nonzero reads a count, which ends a segment of the compiled step; recording then goes on.
      const wf::Tensor choices = wf::nonzero(chosen.flatten() == i).flatten();
      if (choices.numel() == 0) continue;
      const wf::Tensor rows = wf::floor_divide(choices, 2);
      const wf::Tensor answers = experts[i](wf::index_select(x, 0, rows));
      result = wf::index_add(result, 0, rows, answers * wf::index_select(weights, 0, choices).unsqueeze(1));
    }
    return result;
  }

  wf::nn::Linear router{2, expert_count};
  wf::nn::ModuleList<wf::nn::Linear> experts;
};

wf::Tensor target(const wf::Tensor& x) { return wf::abs(x.slice(1, 0, 1)) - 2 * wf::abs(x.slice(1, 1, 2)); }

void train() {
  const Mixture model;
  wf::optim::Adam optimizer(model.parameters(), {.lr = 0.03});
  const auto step = wf::jit("train_step", [&](const wf::Tensor& x) {
    optimizer.zero_grad();
    wf::mse_loss(model(x), target(x)).backward();
    optimizer.step();
  });
  for (int i = 0; i < 600; ++i) step(wf::randn({64, 2}));
  const wf::Stats stats = step.stats();
  fmt::print("{} steps ran {} segments, of which {} were new\n", stats.calls, stats.hits + stats.misses, stats.misses);

  // No single linear map explains any of the target's variance.
  const auto guard = wf::no_grad();
  const wf::Tensor x = wf::randn({4096, 2});
  fmt::print("unexplained_variance {:.4f}\n", (wf::mse_loss(model(x), target(x)) / wf::var(target(x))).item<float>());
}

}  // namespace

int main() {
  wf::manual_seed(0);
  train();
  return 0;
}
