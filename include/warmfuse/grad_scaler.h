#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "warmfuse/optim.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {

/// The options of a `GradScaler`, with PyTorch's meanings.
struct GradScalerOptions {
  double init_scale = 65536;            ///< The first scale.
  double growth_factor = 2;             ///< Multiplies the scale after `growth_interval` good steps in a row.
  double backoff_factor = 0.5;          ///< Multiplies it after a step that was skipped.
  std::int64_t growth_interval = 2000;  ///< In calls of `update`.
  bool enabled = true;                  ///< If not, `step` only calls the optimizer's, and the rest do nothing.
};

/// Keeps small gradients from vanishing in float16. It multiplies the loss by a scale and divides the gradients by it,
/// skips a step whose gradients are not finite, and adjusts the scale.
///
/// All of that is recorded ops, so it works in a compiled function and reads no value. The scale is a tensor, which
/// moves to the GPU of the first loss that is on one.
class GradScaler {
 public:
  /// By PyTorch's keys: "scale", "growth_factor", "backoff_factor", "growth_interval" and "_growth_tracker".
  using StateDict = std::map<std::string, double>;

  /// Throws if an option is out of range.
  explicit GradScaler(const GradScalerOptions& options = {});
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;
  ~GradScaler();

  /// `outputs` times the scale.
  Tensor scale(const Tensor& outputs);
  /// Divides the optimizer's gradients by the scale, as clipping needs. At most once between two updates.
  void unscale_(optim::Optimizer& optimizer);
  /// Unscales, unless that has been done, and takes the optimizer's step. If a gradient is not finite, here or on a
  /// rank that holds another part of the model, no parameter and no state of the optimizer changes.
  void step(optim::Optimizer& optimizer);
  /// The same, where `take_step` calls the optimizer's `step`. Whatever else it does is never skipped.
  void step(optim::Optimizer& optimizer, const std::function<void()>& take_step);
  /// Adjusts the scale, after the steps of all optimizers.
  void update();
  /// Sets it instead, to a number or to a tensor of one element.
  void update(const Operand& new_scale);

  /// Whether it scales.
  bool is_enabled() const;
  /// Reads the scale, as `item` does. It is 1 if the scaler is not enabled.
  double get_scale() const;
  /// The option of that name.
  double get_growth_factor() const;
  /// Likewise.
  double get_backoff_factor() const;
  /// Likewise.
  std::int64_t get_growth_interval() const;
  /// Changes that option. A `Capture::Once` step is then recorded again.
  void set_growth_factor(double new_factor);
  /// Likewise.
  void set_backoff_factor(double new_factor);
  /// Likewise.
  void set_growth_interval(std::int64_t new_interval);

  /// Empty if the scaler is not enabled.
  StateDict state_dict() const;
  /// Throws unless `load_state_dict` would succeed.
  void check_state_dict(const StateDict& state) const;
  /// Overwrites all of the state, or on an error none. A scaler that is not enabled ignores it.
  void load_state_dict(const StateDict& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warmfuse

#pragma GCC visibility pop
