// A mixture of experts learns a function that is linear in each quadrant. A router sends each point to two of the
// experts, so the size of every expert's batch depends on the data. To a grouped matmul those sizes are data too, so
// all steps are one program.

#include <fmt/format.h>
#include <warmfuse/warmfuse.h>

namespace wf = warmfuse;

namespace {

struct Mixture : wf::nn::ModuleOf<Mixture> {
  static constexpr int expert_count = 6;

  Mixture() {
    register_module("router", router);
    register_parameter("slopes", slopes);
    register_parameter("biases", biases);
  }

  wf::Tensor forward(const wf::Tensor& x) const {
    const auto [scores, chosen] = wf::topk(router(x), 2);
    // Each point has made two choices. Sorted, those of one expert lie together, and `ends` says where they end.
    const auto [experts, choices] = wf::sort(chosen.flatten());
    const wf::Tensor ends = wf::sum(experts <= wf::arange(expert_count).unsqueeze(1), 1);
    const wf::Tensor rows = wf::floor_divide(choices, 2);

    const wf::Tensor answers =
        wf::grouped_mm(wf::index_select(x, 0, rows), slopes, ends) + wf::index_select(biases, 0, experts);
    const wf::Tensor weights = wf::index_select(wf::softmax(scores, -1).reshape({-1, 1}), 0, choices);
    return wf::index_add(wf::zeros({x.size(0), 1}), 0, rows, answers * weights);
  }

  wf::nn::Linear router{2, expert_count};
  wf::Tensor slopes = 0.4 * wf::randn({expert_count, 2, 1});
  wf::Tensor biases = wf::zeros({expert_count, 1});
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
