// Times one workload through the public API, with the sizes and the timing loop of peers/workloads.py.

#include <CLI/CLI.hpp>

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "measure.h"
#include "models.h"

namespace benchmarks {
namespace {

using Json = nlohmann::json;
using Row = nlohmann::ordered_json;

constexpr const char* workloads = R"({
  "mlp": {"model": "mlp", "batch": 16, "sizes": [32, 64, 64, 10]},
  "ffn": {"model": "ffn", "tokens": 2048, "width": 256, "layers": 4, "dropout": 0.1, "subprograms": false},
  "gpt-small": {"model": "gpt", "batch": 12, "time": 64, "width": 128, "heads": 4, "layers": 4, "vocab": 65},
  "gpt-base": {"model": "gpt", "batch": 4, "time": 256, "width": 384, "heads": 6, "layers": 6, "vocab": 65},
  "gpt-large": {"model": "gpt", "batch": 8, "time": 1024, "width": 768, "heads": 12, "layers": 12, "vocab": 50304},
  "lstm": {"model": "lstm", "batch": 32, "time": 32, "width": 128, "scan": false},
  "pinn": {"model": "pinn", "points": 2048, "sizes": [2, 64, 64, 64, 64, 1]},
  "ragged": {"model": "gpt", "batch": 12, "time": 64, "width": 128, "heads": 4, "layers": 4, "vocab": 65}
})";

constexpr int ragged_steps = 300;
constexpr int golden_steps = 10;

/// The sequence length of a `ragged` step: each of 8..64 in turn, shuffled.
int ragged_length(int step) { return 8 + step * 23 % 57; }

Json configure(const std::string& name, const std::vector<std::string>& changes) {
  Json config = Json::parse(workloads).at(name);
  config["lr"] = 1e-3;
  for (const std::string& change : changes) {
    const std::size_t equals = change.find('=');
    const std::string key = change.substr(0, equals);
    if (equals == std::string::npos || !config.contains(key) || !Json::accept(change.substr(equals + 1))) {
      throw std::invalid_argument("--set " + change + ": needs KEY=VALUE, with a key of " + config.dump());
    }
    config[key] = Json::parse(change.substr(equals + 1));
  }
  return config;
}

/// Under "bf16" the loss is computed in mixed precision.
Workload in_dtype(Workload workload, const std::string& dtype) {
  if (dtype == "f32") return workload;
  workload.loss = [loss = workload.loss](const wf::Tensor& x, const wf::Tensor& y) {
    const wf::Autocast mixed;
    return loss(x, y);
  };
  return workload;
}

/// Prints a row, and with `repeat` another for each line of the input.
void measure(const std::string& name, const Json& config, Mode mode, const std::string& dtype, double seconds,
             bool repeat) {
  const Workload workload = in_dtype(make_workload(config), dtype);
  const Step step = make_training_step(workload, mode, config.at("lr").get<double>());
  const bool ragged = name == "ragged";
  double loss = 0;
  const auto timed = [&](int index) {
    const Clock::time_point start = Clock::now();
    const auto batch = [&](const wf::Tensor& t) {
      return ragged ? t.slice(1, 0, ragged_length(index)).contiguous() : t;
    };
    loss = step(batch(workload.x), batch(workload.y)).item<float>();
    return ms_since(start);
  };

  const double first_ms = timed(0);
  const auto report = [&](const char* figure, double ms) {
    const Row row = {{"system", "warmfuse"},
                     {"workload", name},
                     {"dtype", dtype},
                     {"device", to_string(wf::default_device())},
                     {"first_step_ms", rounded(first_ms)},
                     {figure, rounded(ms)},
                     {"last_loss", loss},
                     {"peak_rss_mb", rounded(peak_rss_mb())},
                     {"kernels_compiled", wf::stats().kernels_compiled}};
    std::cout << row << '\n' << std::flush;
  };
  if (ragged) {
    double total_ms = first_ms;
    for (int i = 1; i < ragged_steps; ++i) total_ms += timed(i);
    return report("total_ms", total_ms);
  }
  for (int i = 0; i < 3; ++i) timed(i);
  std::string line;
  do {
    std::vector<double> times;
    const Clock::time_point start = Clock::now();
    while (times.size() < 5 || ms_since(start) < seconds * 1e3) times.push_back(timed(0));
    report("step_ms", median(std::move(times)));
  } while (repeat && std::getline(std::cin, line));
}

Row losses_from(const std::string& path, Mode mode, const std::string& dtype) {
  const Workload workload = in_dtype(load_workload(wf::load_safetensors(path)), dtype);
  const Step step = make_training_step(workload, mode);
  std::vector<double> losses(golden_steps);
  for (double& loss : losses) loss = step(workload.x, workload.y).item<double>();
  return {{"losses", losses}};
}

void run(CLI::App& app, int argc, char** argv) {
  const std::map<std::string, Mode> modes = {{"once", Mode::Once}, {"always", Mode::Always}, {"eager", Mode::Eager}};
  const auto known = Json::parse(workloads).get<std::map<std::string, Json>>();
  std::string name;
  std::string file;
  std::string capture = "once";
  std::string dtype = "f32";
  std::string device;
  std::vector<std::string> changes;
  double seconds = 3;
  bool repeat = false;
  CLI::Option* workload = app.add_option("WORKLOAD", name, "What to time")->check(CLI::IsMember(known));
  app.add_option("--seconds", seconds, "How long to time it")->check(CLI::Range(0.0, 86400.0))->capture_default_str();
  app.add_flag("--repeat", repeat, "Time the steps again for each line of the input");
  app.add_option("--set", changes, "Change one size, or lr")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false)
      ->needs(workload);
  app.add_option("--capture", capture, "How steps run")->check(CLI::IsMember(modes))->capture_default_str();
  app.add_option("--dtype", dtype, "bf16 is mixed precision, with float32 weights")
      ->check(CLI::IsMember({"f32", "bf16"}))
      ->capture_default_str();
  app.add_option("--device", device, "cpu, cuda or cuda:N");
  app.add_option("--load", file, "Print the losses of ten steps from a file by make_golden.py")->excludes(workload);
  app.parse(argc, argv);
  if (name.empty() && file.empty()) throw CLI::RequiredError("WORKLOAD or --load");

  if (!device.empty()) wf::set_default_device(wf::Device(device));
  const Mode mode = modes.at(capture);
  if (!name.empty()) return measure(name, configure(name, changes), mode, dtype, seconds, repeat);
  std::cout << losses_from(file, mode, dtype) << '\n';
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  CLI::App app("Times training steps (forward, backward and AdamW) and prints one line of JSON.");
  try {
    warmfuse::manual_seed(0);
    benchmarks::run(app, argc, argv);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "warmfuse-bench: " << error.what() << '\n';
    return 1;
  }
}
