// Times data-parallel steps, with the batch per rank fixed. Run it alone and under mpirun:
//
//   WARMFUSE_NUM_THREADS=1 mpirun -n 2 warmfuse-bench-parallel gpt-base

#include <CLI/CLI.hpp>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "measure.h"
#include "models.h"

namespace {

namespace wf = warmfuse;
using benchmarks::Clock;
using wf::distributed::Grouping;

/// 1,000 parameters of 16 or 256 elements.
struct ManyLayers : wf::nn::Module {
  ManyLayers() {
    for (int i = 0; i < 500; ++i) {
      layers.push_back(std::make_shared<wf::nn::Linear>(16, 16));
      register_module(std::to_string(i), layers.back());
    }
  }

  wf::Tensor loss(wf::Tensor x, const wf::Tensor& y) const {
    for (const auto& layer : layers) x = x + 0.01 * wf::tanh((*layer)(x));
    return wf::mse_loss(x, y);
  }

  std::vector<std::shared_ptr<wf::nn::Linear>> layers;
};

benchmarks::Workload workload_named(const std::string& name) {
  if (name == "gpt-base") {
    return benchmarks::make_workload(
        {{"model", "gpt"}, {"batch", 4}, {"time", 256}, {"width", 384}, {"heads", 6}, {"layers", 6}, {"vocab", 65}});
  }
  const auto model = std::make_shared<ManyLayers>();
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return model->loss(x, y); },
          .x = wf::randn({16, 16}),
          .y = wf::randn({16, 16})};
}

void measure(const std::string& name, std::optional<Grouping> grouping, int steps) {
  const wf::ProcessGroup world;
  wf::manual_seed(world.rank());
  const benchmarks::Workload workload = workload_named(name);
  std::optional<wf::distributed::DataParallel> parallel;
  if (grouping)
    parallel.emplace(*workload.model, wf::distributed::DataParallelOptions{.coalesce = {.mode = *grouping}});
  const benchmarks::Step step = make_training_step(workload, benchmarks::Mode::Once);

  constexpr int warm_up = 2;
  std::vector<double> times;
  for (int i = -warm_up; i < steps; ++i) {
    const Clock::time_point start = Clock::now();
    step(workload.x, workload.y).item<float>();
    if (i >= 0) times.push_back(benchmarks::ms_since(start));
  }
  const auto slowest = wf::all_reduce(wf::full({}, benchmarks::median(times)), wf::ReduceOp::Max).item<double>();
  const nlohmann::json figures = {{"workload", name},
                                  {"ranks", world.size()},
                                  {"groups", parallel ? parallel->groups().size() : 0},
                                  {"step_ms", benchmarks::rounded(slowest)}};
  if (world.rank() == 0) std::cout << figures << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::optional<Grouping>> groupings = {
      {"by_size", Grouping::BySize}, {"per_layer", Grouping::PerLayer}, {"single", Grouping::Single}, {"off", {}}};
  std::string name;
  std::string grouping = "by_size";
  int steps = 10;
  CLI::App app("Prints the median time of a data-parallel training step on the slowest rank.");
  app.add_option("WORKLOAD", name)->required()->check(CLI::IsMember({"gpt-base", "small-parameters"}));
  app.add_option("--grouping", grouping, "With off, each rank trains by itself")->check(CLI::IsMember(groupings));
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  measure(name, groupings.at(grouping), steps);
}
