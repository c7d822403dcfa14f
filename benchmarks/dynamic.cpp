// What a change of shape, depth or structure costs: kernels, planning time and memory. Prints lines of JSON.

#include <warmfuse/warmfuse.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string_view>
#include <vector>

#include "measure.h"
#include "models.h"

namespace benchmarks {
namespace {

using Row = nlohmann::ordered_json;

/// Counts those read from the disk cache too, so that the figure does not depend on what that holds.
std::int64_t kernels_made() { return wf::stats().kernels_compiled + wf::stats().kernels_loaded; }

/// Steps gpt-small at every batch from 19 down to 2 and every length from 64 down to 8.
void sweep_shapes() {
  const Workload workload = make_workload(
      {{"model", "gpt"}, {"batch", 19}, {"time", 64}, {"width", 128}, {"heads", 4}, {"layers", 4}, {"vocab", 65}});
  const Step step = make_training_step(workload, Mode::Once);
  std::int64_t kernels = 0;
  std::int64_t kernels_of_one = 0;
  std::vector<double> plan_ms;
  std::vector<double> peak_mb;
  for (int batch = 19; batch >= 2; --batch) {
    for (int length = 64; length >= 8; --length) {
      const auto cut = [&](const wf::Tensor& t) { return t.slice(0, 0, batch).slice(1, 0, length).contiguous(); };
      const wf::Tensor x = cut(workload.x);
      const wf::Tensor y = cut(workload.y);
      const std::int64_t kernels_before = kernels_made();
      const auto timed_step = [&] {
        const Clock::time_point start = Clock::now();
        step(x, y).item<float>();
        return ms_since(start);
      };
      const double first_ms = timed_step();  // Records, misses and plans; the second call only runs.
      plan_ms.push_back(first_ms - timed_step());
      kernels += kernels_made() - kernels_before;
      if (kernels_of_one == 0) kernels_of_one = kernels;
    }
    if (batch % 4 == 2) peak_mb.push_back(rounded(peak_rss_mb()));
  }
  std::cout << Row{{"benchmark", "shapes"},
                   {"shapes", plan_ms.size()},
                   {"kernels_of_one_shape", kernels_of_one},
                   {"kernels_of_all_shapes", kernels},
                   {"replan_ms", rounded(median(plan_ms))},
                   {"peak_rss_mb_along_the_way", peak_mb}}
            << '\n';
}

/// The first step of ever deeper networks, after a shallow one has loaded the kernels that they all share.
void sweep_depths() {
  for (const int layers : {4, 10, 30, 100, 300, 1000}) {
    const Workload workload =
        make_workload({{"model", "ffn"}, {"tokens", 8}, {"width", 16}, {"layers", layers}, {"dropout", 0.1}});
    const Step step = make_training_step(workload, Mode::Once);
    const std::int64_t kernels_before = kernels_made();
    const Clock::time_point start = Clock::now();
    step(workload.x, workload.y).item<float>();
    const double first_ms = ms_since(start);
    if (layers < 10) continue;
    std::cout << Row{{"benchmark", "depth"},
                     {"layers", layers},
                     {"first_step_ms", rounded(first_ms)},
                     {"ms_per_layer", rounded(first_ms / layers)},
                     {"new_kernels", kernels_made() - kernels_before}}
              << '\n';
  }
}

/// The Tree-LSTM of python/dynamic_models.py, as plain recursion.
class TreeModel {
 public:
  struct Tree {
    std::int64_t word;
    std::vector<Tree> children;
  };

  Tree draw_tree() { return draw_tree(5 + below(31)); }
  std::int64_t draw_label() { return below(classes); }

  wf::Tensor step(const std::vector<Tree>& trees, const std::vector<std::int64_t>& labels) {
    optimizer_.zero_grad();
    wf::Tensors roots;
    for (const Tree& tree : trees) roots.push_back(encode(tree).hidden);
    wf::Tensor loss = wf::cross_entropy(wf::linear(wf::cat(roots), head_), wf::tensor(labels));
    loss.backward();
    optimizer_.step();
    return loss;
  }

 private:
  static constexpr std::int64_t words = 2000;
  static constexpr std::int64_t width = 128;
  static constexpr std::int64_t classes = 5;
  struct State {
    wf::Tensor hidden;
    wf::Tensor cell;
  };

  static wf::Tensor parameter(const wf::Shape& shape) { return (0.1 * wf::randn(shape)).requires_grad_(); }
  std::int64_t below(std::int64_t bound) { return std::uniform_int_distribution<std::int64_t>(0, bound - 1)(random_); }

  Tree draw_tree(std::int64_t leaves) {
    if (leaves == 1) return {.word = below(words), .children = {}};
    const std::int64_t left = 1 + below(leaves - 1);
    return {.word = 0, .children = {draw_tree(left), draw_tree(leaves - left)}};
  }

  State encode(const Tree& tree) const {
    if (tree.children.empty()) {
      const wf::Tensor cell = wf::embedding(wf::tensor({tree.word}), table_);
      return {.hidden = wf::tanh(cell), .cell = cell};
    }
    const State left = encode(tree.children[0]);
    const State right = encode(tree.children[1]);
    const wf::Tensors gates = wf::linear(wf::cat({left.hidden, right.hidden}, 1), weight_, bias_).chunk(5, 1);
    const wf::Tensor cell = wf::sigmoid(gates[0]) * wf::tanh(gates[1]) + wf::sigmoid(gates[2]) * left.cell +
                            wf::sigmoid(gates[3]) * right.cell;
    return {.hidden = wf::sigmoid(gates[4]) * wf::tanh(cell), .cell = cell};
  }

  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): every run takes the same trees.
  wf::Tensor table_ = parameter({words, width});
  wf::Tensor weight_ = parameter({5 * width, 2 * width});
  wf::Tensor bias_ = parameter({5 * width});
  wf::Tensor head_ = parameter({classes, width});
  wf::optim::Adam optimizer_{wf::Tensors{table_, weight_, bias_, head_}};
};

/// 30 steps, each on 25 new trees.
void sweep_trees() {
  TreeModel model;
  const auto step = wf::jit(std::bind_front(&TreeModel::step, &model));
  std::vector<double> step_ms;
  while (step_ms.size() < 30) {
    std::vector<TreeModel::Tree> trees(25);
    std::vector<std::int64_t> labels(trees.size());
    std::ranges::generate(trees, [&] { return model.draw_tree(); });
    std::ranges::generate(labels, [&] { return model.draw_label(); });
    const Clock::time_point start = Clock::now();
    step(trees, labels).item<float>();
    step_ms.push_back(ms_since(start));
  }
  std::cout << Row{{"benchmark", "trees"}, {"step_ms", rounded(median(step_ms))}} << '\n';
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  const std::map<std::string_view, void (*)()> sweeps = {
      {"shapes", benchmarks::sweep_shapes}, {"depth", benchmarks::sweep_depths}, {"trees", benchmarks::sweep_trees}};
  if (argc != 2 || !sweeps.contains(argv[1])) {
    std::cerr << "usage: warmfuse-bench-dynamic shapes|depth|trees\n";
    return 2;
  }
  try {
    warmfuse::manual_seed(0);
    sweeps.at(argv[1])();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "warmfuse-bench-dynamic: " << error.what() << '\n';
    return 1;
  }
}
