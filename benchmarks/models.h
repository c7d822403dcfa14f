#pragma once

#include <warmfuse/warmfuse.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>

// The benchmark's models: peers/torch_models.py has the same ones, with the same parameter names.
namespace benchmarks {

namespace wf = warmfuse;

/// From an input and a target to a loss.
using Step = std::function<wf::Tensor(const wf::Tensor& x, const wf::Tensor& y)>;

/// A model with one batch.
struct Workload {
  std::shared_ptr<wf::nn::Module> model;
  Step loss;
  wf::Tensor x;
  /// Undefined if the loss needs no target.
  wf::Tensor y;
};

/// The model that `config` names and sizes, as in peers/workloads.py, with random weights and a random batch.
Workload make_workload(const nlohmann::json& config);
/// The model, weights and batch in a file written by peers/make_golden.py.
Workload load_workload(const wf::TensorFile& file);

enum class Mode : std::uint8_t { Eager, Always, Once };

/// Forward, backward and an AdamW update. The gradients stay in place until the next step.
Step make_training_step(const Workload& workload, Mode mode, double lr = 1e-3);

}  // namespace benchmarks
