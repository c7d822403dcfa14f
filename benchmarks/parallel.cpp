// Times data-parallel steps against those of one process, or sharded ones against those, with the batch per rank fixed:
//
//   WARMFUSE_NUM_THREADS=1 mpirun -n 2 warmfuse-bench-parallel gpt-base
//   WARMFUSE_NUM_THREADS=1 mpirun -n 2 warmfuse-bench-parallel gpt-small --sharding parameters
//   WARMFUSE_NUM_THREADS=1 mpirun -n 4 warmfuse-bench-parallel gpt-100m --sharding parameters --memory
//
// peers/torch_parallel_peer.py times PyTorch's DDP and FSDP2 on the same GPTs.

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
using wf::distributed::Sharding;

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
  const auto gpt = [](int batch, int time, int width, int heads, int layers, int vocab) {
    return benchmarks::make_workload({{"model", "gpt"},
                                      {"batch", batch},
                                      {"time", time},
                                      {"width", width},
                                      {"heads", heads},
                                      {"layers", layers},
                                      {"vocab", vocab}});
  };
  if (name == "gpt-small") return gpt(12, 64, 128, 4, 4, 65);
  if (name == "gpt-base") return gpt(4, 256, 384, 6, 6, 65);
  if (name == "gpt-100m") return gpt(1, 256, 768, 12, 12, 19456);
  const auto model = std::make_shared<ManyLayers>();
  return {.model = model,
          .loss = [model](const wf::Tensor& x, const wf::Tensor& y) { return model->loss(x, y); },
          .x = wf::randn({16, 16}),
          .y = wf::randn({16, 16})};
}

/// Under `Sharding::Parameters`, no rank ever holds it whole.
benchmarks::Workload workload_for(const std::string& name, Sharding sharding) {
  const wf::distributed::ShardScope scope(sharding == Sharding::Parameters ? wf::ProcessGroup()
                                                                           : wf::ProcessGroup::self());
  return workload_named(name);
}

/// The first step of a turn fills the caches again, and lets the ranks fall into line.
void take_turn(const benchmarks::Step& step, const benchmarks::Workload& workload, std::vector<double>& times) {
  step(workload.x, workload.y).item<float>();
  for (int i = 0; i < steps_per_turn; ++i) {
    const Clock::time_point start = Clock::now();
    step(workload.x, workload.y).item<float>();
    times.push_back(benchmarks::ms_since(start));
  }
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

/// Sharded steps take turns with plain data-parallel ones.
void measure_sharded(const std::string& name, Sharding sharding, int steps) {
  const wf::ProcessGroup world;
  wf::manual_seed(world.rank());
  const benchmarks::Workload whole = workload_named(name);
  const benchmarks::Workload divided = workload_for(name, sharding);
  const wf::distributed::DataParallel plain(*whole.model);
  const wf::distributed::DataParallel sharded(*divided.model, {.sharding = sharding});
  const benchmarks::Step plain_step = make_training_step(whole, benchmarks::Mode::Once);
  const benchmarks::Step sharded_step = make_training_step(divided, benchmarks::Mode::Once);

  std::vector<double> plain_times;
  std::vector<double> sharded_times;
  while (std::ssize(sharded_times) < steps) {
    {
      const auto paused = sharded.no_sync();
      take_turn(plain_step, whole, plain_times);
    }
    const auto paused = plain.no_sync();
    take_turn(sharded_step, divided, sharded_times);
  }
  if (world.rank() != 0) return;
  const nlohmann::json figures = {{"workload", name},
                                  {"ranks", world.size()},
                                  {"step_ms", benchmarks::rounded(benchmarks::median(plain_times))},
                                  {"sharded_ms", benchmarks::rounded(benchmarks::median(sharded_times))}};
  std::cout << figures << '\n';
}

/// The most that any rank has had resident, from its start to the end of a few steps.
void measure_memory(const std::string& name, Sharding sharding, int batches) {
  const wf::ProcessGroup world;
  const benchmarks::Workload workload = workload_for(name, sharding);
  std::optional<wf::distributed::DataParallel> parallel;
  if (world.size() > 1) parallel.emplace(*workload.model, wf::distributed::DataParallelOptions{.sharding = sharding});
  const benchmarks::Step step = make_training_step(workload, benchmarks::Mode::Once);
  const wf::Tensor x = wf::cat(wf::Tensors(batches, workload.x));
  const wf::Tensor y = wf::cat(wf::Tensors(batches, workload.y));
  for (int i = 0; i < steps_per_turn; ++i) step(x, y).item<float>();

  const wf::Tensor own_peak = wf::full({}, benchmarks::peak_rss_mb());
  const auto peak = wf::all_reduce(own_peak, wf::ReduceOp::Max).item<double>();
  std::int64_t parameters = 0;
  for (const wf::Tensor& parameter : workload.model->parameters()) parameters += parameter.numel();
  if (world.rank() != 0) return;
  const nlohmann::json figures = {{"workload", name},
                                  {"ranks", world.size()},
                                  {"parameters", parameters},
                                  {"peak_rss_mb", benchmarks::rounded(peak)}};
  std::cout << figures << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Grouping> groupings = {
      {"by_size", Grouping::BySize}, {"per_layer", Grouping::PerLayer}, {"single", Grouping::Single}};
  const std::map<std::string, Sharding> shardings = {{"none", Sharding::None},
                                                     {"optimizer_state", Sharding::OptimizerState},
                                                     {"gradients", Sharding::Gradients},
                                                     {"parameters", Sharding::Parameters}};
  std::string name;
  std::string sharding = "none";
  bool memory = false;
  int batches = 1;
  std::string grouping = "by_size";
  int steps = 24;
  CLI::App app("Prints the median times of a data-parallel step, and of a plain one on rank 0 while the others rest.");
  app.add_option("WORKLOAD", name)
      ->required()
      ->check(CLI::IsMember({"gpt-small", "gpt-base", "gpt-100m", "small-parameters"}));
  app.add_option("--grouping", grouping, "How gradients are coalesced")->check(CLI::IsMember(groupings));
  app.add_option("--sharding", sharding, "Time steps that shard this against plain data-parallel ones")
      ->check(CLI::IsMember(shardings));
  CLI::Option* const of_memory = app.add_flag("--memory", memory, "Print the peak memory of a rank instead");
  app.add_option("--batches", batches, "Give each rank the batches of so many")
      ->check(CLI::PositiveNumber)
      ->needs(of_memory);
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  if (memory) {
    measure_memory(name, shardings.at(sharding), batches);
  } else if (sharding != "none") {
    measure_sharded(name, shardings.at(sharding), steps);
  } else {
    measure(name, groupings.at(grouping), steps);
  }
}
