#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "warmfuse/optim.h"

#pragma GCC visibility push(default)

// Schedules of the learning rate, with PyTorch's names and rates. An epoch is one call of a scheduler's `step`, which
// comes after the optimizer's. A new rate compiles nothing. The optimizer must outlive its scheduler.
namespace warmfuse::optim::lr_scheduler {

/// A scheduler's progress, which can be a checkpoint's metadata.
using SchedulerState = std::map<std::string, std::string>;

/// A rate for each epoch: `floor`, and `factor` times what the first rate has above that.
struct Schedule {
  /// The rate at `epoch`, for a group whose first rate was `base_lr`.
  double at(double epoch, double base_lr) const { return floor + (base_lr - floor) * factor(epoch); }
  /// The same from the rate `lr` of the epoch before. If that was changed by other means, a relative schedule keeps
  /// the change.
  double next(double epoch, double lr, double base_lr) const;

  std::function<double(double epoch)> factor;  ///< Usually 1 at first.
  double floor = 0;                            ///< The rate at a factor of 0.
  bool is_relative = true;                     ///< Whether each rate is made from the one before.
};

/// Has every group follow a schedule. A group's first rate is kept as its key "initial_lr".
class LRScheduler {
 public:
  /// Sets the rates of epoch 0.
  LRScheduler(Optimizer& optimizer, Schedule schedule);
  LRScheduler(const LRScheduler&) = delete;
  LRScheduler& operator=(const LRScheduler&) = delete;
  virtual ~LRScheduler() = default;

  /// Sets the rates of the next epoch.
  void step();
  /// The number of steps so far.
  std::int64_t last_epoch() const { return last_epoch_; }
  /// Reads each group's rate.
  std::vector<double> get_last_lr() const;
  /// The progress. The rates themselves are the optimizer's state.
  SchedulerState state_dict() const;
  /// Restores it, and ignores other keys.
  void load_state_dict(const SchedulerState& state);

 protected:
  /// For a scheduler that overrides `set_rates`, and calls that for epoch 0 itself.
  explicit LRScheduler(Optimizer& optimizer);
  /// Gives the groups their options for `epoch`.
  virtual void set_rates(std::int64_t epoch) const;
  /// The optimizer.
  Optimizer& optimizer() const { return *optimizer_; }

 private:
  friend class ChainedScheduler;
  friend class SequentialLR;

  Optimizer* optimizer_;
  Schedule schedule_;
  std::int64_t last_epoch_ = 0;
};

/// The first rate times `lr_lambda(epoch)`.
class LambdaLR : public LRScheduler {
 public:
  LambdaLR(Optimizer& optimizer, std::function<double(std::int64_t epoch)> lr_lambda);
};

/// Multiplies the rate by `lr_lambda(epoch)` at each epoch but the first.
class MultiplicativeLR : public LRScheduler {
 public:
  MultiplicativeLR(Optimizer& optimizer, std::function<double(std::int64_t epoch)> lr_lambda);

 private:
  void set_rates(std::int64_t epoch) const final;

  std::function<double(std::int64_t)> lr_lambda_;
};

/// Multiplies the rate by `gamma` every `step_size` epochs.
class StepLR : public LRScheduler {
 public:
  StepLR(Optimizer& optimizer, std::int64_t step_size, double gamma = 0.1);
};

/// Multiplies it by `gamma` at each milestone.
class MultiStepLR : public LRScheduler {
 public:
  MultiStepLR(Optimizer& optimizer, const std::vector<std::int64_t>& milestones, double gamma = 0.1);
};

/// Multiplies it by `gamma` at each epoch.
class ExponentialLR : public LRScheduler {
 public:
  ExponentialLR(Optimizer& optimizer, double gamma);
};

/// The first rate times `factor`, for `total_iters` epochs.
class ConstantLR : public LRScheduler {
 public:
  explicit ConstantLR(Optimizer& optimizer, double factor = 1.0 / 3, std::int64_t total_iters = 5);
};

/// The first rate times a factor that moves evenly from one value to another in `total_iters` epochs.
class LinearLR : public LRScheduler {
 public:
  explicit LinearLR(Optimizer& optimizer, double start_factor = 1.0 / 3, double end_factor = 1,
                    std::int64_t total_iters = 5);
};

/// The first rate times a power of the share of `total_iters` that is left.
class PolynomialLR : public LRScheduler {
 public:
  explicit PolynomialLR(Optimizer& optimizer, std::int64_t total_iters = 5, double power = 1);
};

/// A cosine, which falls from the first rate to `eta_min` in `t_max` epochs.
class CosineAnnealingLR : public LRScheduler {
 public:
  CosineAnnealingLR(Optimizer& optimizer, std::int64_t t_max, double eta_min = 0);
};

/// Such falls, each from the first rate. The first takes `t_0` epochs, and each later one `t_mult` times as many.
class CosineAnnealingWarmRestarts : public LRScheduler {
 public:
  CosineAnnealingWarmRestarts(Optimizer& optimizer, std::int64_t t_0, std::int64_t t_mult = 1, double eta_min = 0);
};

/// How `OneCycleLR` moves between two values.
enum class AnnealStrategy : std::uint8_t { Cos, Linear };

/// The options of `OneCycleLR`.
struct OneCycleOptions {
  double pct_start = 0.3;                                ///< The share of the steps in which the rate rises.
  AnnealStrategy anneal_strategy = AnnealStrategy::Cos;  ///< The shape of each phase.
  bool cycle_momentum = true;   ///< Moves "momentum" or "beta1" too. A `Capture::Once` step is then recorded each time.
  double base_momentum = 0.85;  ///< The momentum at the highest rate.
  double max_momentum = 0.95;   ///< The momentum at both ends.
  double div_factor = 25;       ///< The highest rate over the first.
  double final_div_factor = 1e4;  ///< The first rate over the last.
  bool three_phase = false;       ///< Falls to the first rate as fast as it rose, and only then to the last.
};

/// Rises to `max_lr` and falls far below its start, in `total_steps` epochs.
class OneCycleLR : public LRScheduler {
 public:
  OneCycleLR(Optimizer& optimizer, double max_lr, std::int64_t total_steps, const OneCycleOptions& options = {});

 private:
  void set_rates(std::int64_t epoch) const final;

  double max_lr_;
  std::int64_t total_steps_;
  OneCycleOptions options_;
};

/// How high the cycles of `CyclicLR` are: all alike, each half the last, or scaled by `gamma` at each epoch.
enum class CyclicMode : std::uint8_t { Triangular, Triangular2, ExpRange };

/// The options of `CyclicLR`.
struct CyclicOptions {
  double step_size_up = 2000;                ///< The epochs in which the rate rises.
  std::optional<double> step_size_down{};    ///< Those in which it falls; by default as many.
  CyclicMode mode = CyclicMode::Triangular;  ///< How the height changes.
  double gamma = 1;                          ///< For `ExpRange`.
  bool cycle_momentum = true;                ///< As for `OneCycleLR`.
  double base_momentum = 0.8;                ///< The momentum at `max_lr`.
  double max_momentum = 0.9;                 ///< The momentum at `base_lr`.
};

/// Goes from `base_lr` towards `max_lr` and back, again and again.
class CyclicLR : public LRScheduler {
 public:
  CyclicLR(Optimizer& optimizer, double base_lr, double max_lr, const CyclicOptions& options = {});

 private:
  void set_rates(std::int64_t epoch) const final;

  double base_lr_;
  double max_lr_;
  CyclicOptions options_;
};

/// Applies several schedulers in turn at each epoch. Step it, and not them.
class ChainedScheduler : public LRScheduler {
 public:
  ChainedScheduler(Optimizer& optimizer, std::vector<std::shared_ptr<LRScheduler>> schedulers);

 private:
  void set_rates(std::int64_t epoch) const final;

  std::vector<std::shared_ptr<LRScheduler>> schedulers_;
};

/// Follows one scheduler after another. At each of the rising milestones the next begins, from the first rates.
class SequentialLR : public LRScheduler {
 public:
  SequentialLR(Optimizer& optimizer, std::vector<std::shared_ptr<LRScheduler>> schedulers,
               std::vector<std::int64_t> milestones);

 private:
  void set_rates(std::int64_t epoch) const final;

  std::vector<std::shared_ptr<LRScheduler>> schedulers_;
  std::vector<std::int64_t> milestones_;
};

/// Whether a lower metric is better, or a higher one.
enum class PlateauMode : std::uint8_t { Min, Max };
/// Whether a threshold is a share of the best metric, or an amount.
enum class ThresholdMode : std::uint8_t { Rel, Abs };

/// The options of `ReduceLROnPlateau`.
struct PlateauOptions {
  PlateauMode mode = PlateauMode::Min;                ///< Which way is better.
  double factor = 0.1;                                ///< What the rates are multiplied by; below 1.
  std::int64_t patience = 10;                         ///< How many epochs may pass without a better metric.
  double threshold = 1e-4;                            ///< By how much it must be better.
  ThresholdMode threshold_mode = ThresholdMode::Rel;  ///< What that means.
  std::int64_t cooldown = 0;                          ///< How many epochs after a reduction do not count.
  double min_lr = 0;                                  ///< The least rate.
  double eps = 1e-8;                                  ///< A smaller reduction is left out.
};

/// What `ReduceLROnPlateau` remembers.
struct PlateauProgress {
  double best = 0;                    ///< The best metric so far.
  std::int64_t num_bad_epochs = 0;    ///< The epochs that count against the patience.
  std::int64_t cooldown_counter = 0;  ///< Those that are still not to count.
};

/// Lowers the rates when a metric has stopped getting better.
class ReduceLROnPlateau {
 public:
  explicit ReduceLROnPlateau(Optimizer& optimizer, const PlateauOptions& options = {});

  /// Ends an epoch that had this metric.
  void step(double metric);
  /// As those of `LRScheduler`.
  /// @{
  SchedulerState state_dict() const;
  void load_state_dict(const SchedulerState& state);
  /// @}

 private:
  Optimizer* optimizer_;
  PlateauOptions options_;
  PlateauProgress progress_;
};

}  // namespace warmfuse::optim::lr_scheduler

#pragma GCC visibility pop
