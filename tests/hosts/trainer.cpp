// The ranks of the jobs in this folder:
//
//   hosts_trainer train CHECKPOINT STEPS [step|save STEP RANK FILE]
//   hosts_trainer time WIDTH LAYERS ROWS replicated|sharded
//
// `train` shards its model. It resumes from the checkpoint, if there is one, and saves after every second step. With
// the last four arguments, that rank stops in that step or in its save. It makes the file, and goes on once the file is
// gone. If something is written to the file, it exits with an error.
//
// `time` prints the least times of a data-parallel step and of its parts.

#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>

#include "warmfuse/warmfuse.h"

namespace {

namespace wf = warmfuse;
namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

struct Stack : wf::nn::Module {
  Stack(int width, int depth, bool bias = true) {
    for (int i = 0; i < depth; ++i)
      register_module(std::to_string(i), layers.emplace_back(std::make_shared<wf::nn::Linear>(width, width, bias)));
  }

  wf::Tensor loss(const wf::Tensor& input) const {
    wf::Tensor x = input;
    for (const auto& layer : layers) x = wf::tanh((*layer)(x));
    return wf::mse_loss(x, input);
  }

  std::vector<std::shared_ptr<wf::nn::Linear>> layers;
};

auto training_step(const Stack& model, wf::optim::Optimizer& optimizer) {
  const auto step = [&model, &optimizer](const wf::Tensor& x) {
    optimizer.zero_grad();
    wf::Tensor loss = model.loss(x);
    loss.backward();
    optimizer.step();
    return loss;
  };
  return wf::jit("step", step, {.capture = wf::Capture::Once});
}

void pause_on(const fs::path& file) {
  std::ofstream(file).close();
  while (exists(file)) {
    if (std::error_code gone; file_size(file, gone) > 0 && !gone) throw std::runtime_error("told to fail");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

/// If it is set, the next fsync pauses on this file.
const char* pause_at_fsync = nullptr;

void train(const Arguments& arguments) {
  constexpr int width = 192;  // A weight's parts are large enough for the ring, on four ranks.
  constexpr int rows = 24;
  const fs::path checkpoint = arguments.at(0);
  const wf::ProcessGroup world;
  wf::manual_seed(0);
  std::optional<wf::distributed::ShardScope> sharding(std::in_place);
  Stack model(width, 3);
  sharding.reset();
  const wf::distributed::DataParallel parallel(model, {.sharding = wf::distributed::Sharding::Parameters});
  wf::optim::AdamW optimizer(model.parameters(), {.lr = 0.01, .eps = 1e-4});
  const int done = exists(checkpoint) ? std::stoi(wf::load_checkpoint(checkpoint, model, optimizer).at("step")) : 0;
  const auto step = training_step(model, optimizer);

  for (int i = done + 1; i <= std::stoi(arguments.at(1)); ++i) {
    const auto stops_in = [&](const char* place) {
      return arguments.size() > 2 && arguments[2] == place && std::stoi(arguments.at(3)) == i &&
             std::stoi(arguments.at(4)) == world.rank();
    };
    wf::manual_seed(i);
    const wf::Tensor x = wf::randn({world.size(), rows / world.size(), width})[world.rank()].clone();
    if (stops_in("step")) pause_on(arguments.at(5));  // The others get as far as the step's first exchange.
    const wf::Tensor loss = wf::all_reduce(step(x).detach(), wf::ReduceOp::Avg);
    if (world.rank() == 0) fmt::print("step {} loss {}\n", i, loss.item<double>());
    if (stops_in("save")) pause_at_fsync = arguments.at(5).c_str();
    if (i % 2 == 0) wf::save_checkpoint(checkpoint, model, optimizer, {{"step", std::to_string(i)}});
  }
}

/// The parts take turns, so that a machine whose speed drifts slows all. Each time is the slowest rank's.
void time_parts(const Arguments& arguments) {
  constexpr int turns = 6;
  const int width = std::stoi(arguments.at(0));
  const int depth = std::stoi(arguments.at(1));
  const wf::ProcessGroup world;
  const Stack plain(width, depth, /*bias=*/false);
  const Stack replica(width, depth, /*bias=*/false);
  wf::distributed::DataParallelOptions options;
  if (arguments.at(3) == "sharded") {
    options.sharding = wf::distributed::Sharding::Parameters;
  } else {
    options.coalesce.mode = wf::distributed::Grouping::PerLayer;
  }
  const wf::distributed::DataParallel parallel(replica, options);
  wf::optim::SGD plain_optimizer(plain.parameters());
  wf::optim::SGD replica_optimizer(replica.parameters());
  const auto forward = wf::jit("forward", [&](const wf::Tensor& x) { return plain.loss(x).detach(); });
  const auto plain_step = training_step(plain, plain_optimizer);
  const auto parallel_step = training_step(replica, replica_optimizer);
  const wf::Tensor x = wf::randn({std::stoi(arguments.at(2)), width});
  const wf::Tensor gradients = wf::zeros({width, width});

  std::map<std::string, std::vector<double>> times;
  const auto measure = [&](const char* name, const auto& part) {
    world.barrier();
    const wf::TraceSpan span(name);
    const auto start = std::chrono::steady_clock::now();
    part();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    times[name].push_back(wf::all_reduce(wf::full({}, taken.count()), wf::ReduceOp::Max).item<double>());
  };
  for (int turn = 0; turn < turns; ++turn) {
    {
      const auto paused = parallel.no_sync();
      measure("forward", [&] { forward(x); });
      measure("compute", [&] { plain_step(x); });
    }
    measure("exchange", [&] { wf::all_reduce(gradients); });
    measure("step", [&] { parallel_step(x); });
  }
  for (const auto& [name, seconds] : times) {
    if (world.rank() == 0) fmt::print("{} takes {}\n", name, std::ranges::min(seconds));
  }
}

}  // namespace

/// Replaces the C library's. A save calls it when this rank has written its shard, and before the save is whole.
extern "C" int fsync(int file) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  if (const char* const path = std::exchange(pause_at_fsync, nullptr)) pause_on(path);
  return static_cast<int>(syscall(SYS_fsync, file));
}

int main(int argc, char** argv) {
  const Arguments all(argv, argv + argc);
  try {
    (all.at(1) == "train" ? train : time_parts)({all.begin() + 2, all.end()});
  } catch (const std::exception& error) {
    fmt::print(stderr, "hosts_trainer: {}\n", error.what());
    return 1;
  }
}
