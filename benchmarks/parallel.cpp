// Times data-parallel steps against those of one process, with the batch per rank fixed:
//
//   WARMFUSE_NUM_THREADS=1 mpirun -n 2 warmfuse-bench-parallel gpt-base

#include <CLI/CLI.hpp>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "measure.h"
#include "models.h"

namespace {

namespace wf = warmfuse;
using benchmarks::Clock;
using wf::distributed::Grouping;

constexpr int steps_per_turn = 3;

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

/// The kinds of step take turns, so that a machine whose speed drifts slows all. Plain steps that end at a barrier show
/// what the machine itself loses when every rank works.
void measure(const std::string& name, Grouping grouping, int steps) {
  const wf::ProcessGroup world;
  wf::manual_seed(world.rank());
  const benchmarks::Workload plain = workload_named(name);
  const benchmarks::Workload replica = workload_named(name);
  const wf::distributed::DataParallel parallel(*replica.model, {.coalesce = {.mode = grouping}});
  const benchmarks::Step plain_step = make_training_step(plain, benchmarks::Mode::Once);
  const benchmarks::Step parallel_step = make_training_step(replica, benchmarks::Mode::Once);

  // The first step of a turn fills the caches again, and lets the ranks fall into line.
  const auto take_turn = [](const benchmarks::Step& step, const benchmarks::Workload& workload,
                            std::vector<double>& times) {
    step(workload.x, workload.y).item<float>();
    for (int i = 0; i < steps_per_turn; ++i) {
      const Clock::time_point start = Clock::now();
      step(workload.x, workload.y).item<float>();
      times.push_back(benchmarks::ms_since(start));
    }
  };
  std::vector<double> alone;
  std::vector<double> in_step;
  std::vector<double> together;
  const auto step_and_meet = [&](const wf::Tensor& x, const wf::Tensor& y) {
    wf::Tensor loss = plain_step(x, y);
    world.barrier();
    return loss;
  };
  while (std::ssize(together) < steps) {
    {
      const auto paused = parallel.no_sync();
      if (world.rank() == 0) take_turn(plain_step, plain, alone);
      take_turn(step_and_meet, plain, in_step);
    }
    take_turn(parallel_step, replica, together);
  }
  if (world.rank() != 0) return;
  const nlohmann::json figures = {{"workload", name},
                                  {"ranks", world.size()},
                                  {"groups", parallel.groups().size()},
                                  {"alone_ms", benchmarks::rounded(benchmarks::median(alone))},
                                  {"no_exchange_ms", benchmarks::rounded(benchmarks::median(in_step))},
                                  {"step_ms", benchmarks::rounded(benchmarks::median(together))}};
  std::cout << figures << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Grouping> groupings = {
      {"by_size", Grouping::BySize}, {"per_layer", Grouping::PerLayer}, {"single", Grouping::Single}};
  std::string name;
  std::string grouping = "by_size";
  int steps = 24;
  CLI::App app("Prints the median times of a data-parallel step, and of a plain one on rank 0 while the others rest.");
  app.add_option("WORKLOAD", name)->required()->check(CLI::IsMember({"gpt-base", "small-parameters"}));
  app.add_option("--grouping", grouping, "How gradients are coalesced")->check(CLI::IsMember(groupings));
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  measure(name, groupings.at(grouping), steps);
}
