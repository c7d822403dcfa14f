#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "warmfuse/jit.h"
#include "warmfuse/ops/collective.h"
#include "warmfuse/optim.h"

#pragma GCC visibility push(default)

namespace warmfuse::distributed {

/// Puts the ops that this thread records until the end of the scope in a chunk of the pipeline. Chunk c runs on stage
/// c mod stages. An op outside any scope goes with its latest operand.
class ChunkScope {
 public:
  [[nodiscard]] explicit ChunkScope(int chunk);
  ChunkScope(const ChunkScope&) = delete;
  ChunkScope& operator=(const ChunkScope&) = delete;
  ~ChunkScope();

 private:
  std::int16_t previous_;
};

/// The order of a stage's jobs.
enum class Schedule : std::uint8_t {
  FThenB,       ///< All forwards, then all backwards.
  OneFOneB,     ///< A backward as soon as may be. One chunk per stage.
  Interleaved,  ///< The same over several chunks per stage. The micro-batches are a multiple of the stages.
};

/// One micro-batch's forward or backward through one of a stage's own chunks.
struct Job {
  bool backward = false;  ///< False for a forward.
  int micro_batch = 0;    ///< From 0.
  int chunk = 0;          ///< Among the stage's own, from 0.
};

/// What a stage runs before the optimizer, in order.
std::vector<Job> schedule_jobs(Schedule schedule, int stages, int stage, int micro_batches, int chunks_per_stage = 1);

/// The options of a `Pipeline`.
struct PipelineOptions {
  /// The order of each stage's jobs.
  Schedule schedule = Schedule::OneFOneB;
  /// The parts that a batch is cut into.
  int micro_batches = 1;
  /// `Schedule::OneFOneB` allows only 1.
  int chunks_per_stage = 1;
  /// Its ranks are the stages.
  ProcessGroup group = {};
  /// As in `JitOptions`.
  std::vector<std::string> disable_passes = {};
};

/// Runs a model's chunks on different ranks. Every rank makes the same model from the same seed, and calls this with
/// the same batch, but computes and trains only its own chunks. The first update frees the other stages' parameters,
/// and reading one outside a pipeline is then an Error. If the model was made in a `ShardScope` of the stages, the
/// first run does, and no rank ever holds them all.
class Pipeline {
 public:
  /// From one micro-batch to its loss, a single number. It may not read values or change tensors in place.
  using Loss = std::function<Tensor(const Tensors& micro_batch)>;

  /// Every rank of the group must make one. If their seeds differ, all take the first stage's generator.
  explicit Pipeline(Loss loss, const PipelineOptions& options = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// Cuts each tensor evenly along its first dimension, and returns the mean of the losses on every rank. If gradients
  /// are on, it adds that mean's gradient to this stage's parameters, as `backward()` would.
  Tensor run(const Tensors& batch);
  /// `zero_grad`, `run`, and the optimizer's step.
  Tensor step(optim::Optimizer& optimizer, const Tensors& batch);

  /// Copies each trained parameter and its optimizer's state from its stage to the others, so that any rank can save or
  /// run the whole model.
  void share_parameters() const;
  /// What this stage has done. Each micro-batch holds one lease per chunk, from its forward to its backward.
  Stats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace warmfuse::distributed

#pragma GCC visibility pop
