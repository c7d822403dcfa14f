#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "warmfuse/detail/opaque.h"
#include "warmfuse/nn/module.h"
#include "warmfuse/tensor.h"

#pragma GCC visibility push(default)

namespace warmfuse {
class GradScaler;
}

namespace warmfuse::optim {

/// An option of a parameter group, other than its learning rate.
struct Hyperparameter {
  /// As `hyperparameter` and the state dict name it.
  std::string name;
  /// In [least, limit).
  double value;
  /// The least value that is refused.
  double limit = std::numeric_limits<double>::infinity();
  /// The least that is taken.
  double least = 0;
  /// Whether it must keep the value that it started with, as one must that decides which buffers there are.
  bool is_fixed = false;
  /// Whether state dicts leave it out while it is 0.
  bool is_optional = false;
  /// Names a last buffer, which a group that lacks it gets once this is not 0. Its counts of steps then start again.
  const char* buffer = nullptr;
};

/// What an optimizer's `update` is given: a parameter with its state.
struct ParameterState {
  /// The tensor to update.
  Tensor parameter;
  /// The updates so far: 0-d float64.
  Tensor step;
  /// Shaped as the parameter, and at least float32.
  Tensors buffers;
};

/// Updates groups of parameters from their gradients. Groups are numbered in the order in which they were added. When a
/// parameter is converted or moved, its state follows it.
///
/// For a rule of your own, derive from it, call `add_group` and override `update`.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer();

  /// Updates each parameter that has a gradient, and leaves the others and their state alone.
  void step();
  /// Clears the gradient of every parameter.
  void zero_grad() const;

  /// The number of groups.
  std::size_t group_count() const;
  /// A group's parameters.
  Tensors parameters(std::size_t group = 0) const;
  /// Text of your own about a group, such as its first rate. State dicts and checkpoints keep it.
  std::map<std::string, std::string>& group_keys(std::size_t group = 0);
  /// Reads a group's learning rate, as `item` does.
  double lr(std::size_t group = 0) const;
  /// Sets the rate of all groups, which must have had one rate, or of one group. Compiled steps read it as they run, so
  /// a schedule costs nothing.
  void set_lr(double lr);
  void set_lr(double lr, std::size_t group);
  /// Any other option, by its name; Adam's betas are "beta1" and "beta2".
  double hyperparameter(std::string_view name, std::size_t group = 0) const;
  /// Changes one. A `Capture::Once` step is then recorded again.
  void set_hyperparameter(std::string_view name, double value, std::size_t group = 0);

  /// The present hyperparameters ("param_groups.0.lr") and state ("state.3.exp_avg", by the parameter's position). The
  /// optimizer's name ("rule") and each group's keys ("param_groups.0.keys.NAME") are there as bytes.
  NamedTensors state_dict() const;
  /// Throws unless `load_state_dict` would succeed.
  void check_state_dict(const NamedTensors& state) const;
  /// Overwrites hyperparameters and state in place: all of them, or on an error none.
  void load_state_dict(const NamedTensors& state);

 protected:
  /// `name` opens messages. The state of an optimizer with another name is refused.
  explicit Optimizer(std::string name);
  /// That name.
  const std::string& name() const { return name_; }

  /// Adds a group. Each of its parameters gets one buffer per name, which starts at `first_value`.
  void add_group(const Tensors& parameters, double lr, const std::vector<Hyperparameter>& hyperparameters,
                 const std::vector<std::string>& buffer_names, double first_value = 0);
  /// Updates one parameter and its state in place; gradients are off. `lr` is 0-d float64, and `hyperparameters`
  /// are in the order given to `add_group`.
  virtual void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
                      std::span<const double> hyperparameters) const = 0;
  /// Throws if values that are each in range do not suit each other, or a group with this many buffers.
  virtual void check_combination(std::span<const double> /*hyperparameters*/, std::size_t /*buffers*/) const {}
  /// Whether `update` may be given a part of a parameter: some rows, or a shard.
  virtual bool is_elementwise() const { return true; }

  /// For a rule that makes its state as it goes: a parameter's further entries of the state dict. Each name starts
  /// with "own." or, for text, with "keys.". Loading replaces them all.
  NamedTensors& loose_state(std::size_t group, std::size_t index);
  /// Reads whether a scaler has found the gradients of the step under way not to be finite.
  bool step_is_skipped() const;

 private:
  friend class warmfuse::GradScaler;
  struct Group;
  struct Loaded;

  std::span<const Group> groups() const;
  const Group& group_at(std::size_t index) const;
  void check_new_parameters(const Tensors& parameters) const;
  void check_hyperparameters(const Group& group, std::span<const double> values) const;
  void follow_parameters() const;
  NamedTensors named_state(bool with_unused) const;
  Loaded checked_state(const NamedTensors& state) const;

  std::string name_;
  mutable std::vector<Group> groups_;
  std::unordered_set<const void*> held_;
  std::unique_ptr<runtime::Tracked> group_count_;
  /// During a scaler's step, a 0-d bool without which `step` changes nothing.
  const Tensor* proceeds_ = nullptr;
  /// For a pipeline or a scaler, which may outlive this.
  std::shared_ptr<Optimizer*> self_ = std::make_shared<Optimizer*>(this);
};

/// The options of one group of `SGD`, with PyTorch's meanings.
struct SGDOptions {
  /// The learning rate.
  double lr = 1e-3;
  /// A group has no buffers until this is other than 0.
  double momentum = 0;
  /// The share of each gradient but the first that is left out of the momentum.
  double dampening = 0;
  /// The multiple of the parameter that is added to its gradient.
  double weight_decay = 0;
  /// Looks ahead along the momentum. It needs momentum and no dampening.
  bool nesterov = false;
  /// Goes up the gradient.
  bool maximize = false;
};

/// Stochastic gradient descent.
class SGD : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  SGD() : Optimizer("SGD") {}
  /// The parameters become group 0.
  explicit SGD(const Tensors& parameters, const SGDOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const SGDOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
  void check_combination(std::span<const double> hyperparameters, std::size_t buffers) const override;
};

/// The options of one group of `Adam`, with PyTorch's meanings.
struct AdamOptions {
  double lr = 1e-3;                            ///< The learning rate.
  std::array<double, 2> betas = {0.9, 0.999};  ///< How slowly the averages of the gradient and its square forget.
  double eps = 1e-8;                           ///< Added to the denominator.
  double weight_decay = 0;                     ///< The multiple of the parameter that is added to its gradient.
  bool amsgrad = false;   ///< Divides by the greatest average of squares so far. It cannot be changed later.
  bool maximize = false;  ///< Goes up the gradient.
  bool decoupled_weight_decay = false;  ///< Decays as `AdamW` does.
};

/// Adam. Weight decay is added to the gradient.
class Adam : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  Adam() : Optimizer("Adam") {}
  /// The parameters become group 0.
  explicit Adam(const Tensors& parameters, const AdamOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const AdamOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The same for `AdamW`, which decays weights by default.
struct AdamWOptions {
  double lr = 1e-3;                            ///< The learning rate.
  std::array<double, 2> betas = {0.9, 0.999};  ///< How slowly the averages of the gradient and its square forget.
  double eps = 1e-8;                           ///< Added to the denominator.
  double weight_decay = 1e-2;                  ///< Each step shrinks the parameter by this times `lr`.
  bool amsgrad = false;   ///< Divides by the greatest average of squares so far. It cannot be changed later.
  bool maximize = false;  ///< Goes up the gradient.
};

/// Adam with weight decay that shrinks the parameter directly.
class AdamW : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  AdamW() : Optimizer("AdamW") {}
  /// The parameters become group 0.
  explicit AdamW(const Tensors& parameters, const AdamWOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const AdamWOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The options of one group of `RMSprop`, with PyTorch's meanings.
struct RMSpropOptions {
  double lr = 1e-2;         ///< The learning rate.
  double alpha = 0.99;      ///< How slowly the average of the gradient's square forgets.
  double eps = 1e-8;        ///< Added to the denominator.
  double weight_decay = 0;  ///< The multiple of the parameter that is added to its gradient.
  double momentum = 0;      ///< The share of the last change that is added to the next.
  bool centered = false;    ///< Divides by the gradient's standard deviation. It cannot be changed later.
  bool maximize = false;    ///< Goes up the gradient.
};

/// Divides the gradient by the root of a moving average of its square.
class RMSprop : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  RMSprop() : Optimizer("RMSprop") {}
  /// The parameters become group 0.
  explicit RMSprop(const Tensors& parameters, const RMSpropOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const RMSpropOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The options of one group of `Adagrad`, with PyTorch's meanings.
struct AdagradOptions {
  double lr = 1e-2;                      ///< The learning rate.
  double lr_decay = 0;                   ///< The rate is divided by 1 + this times the steps so far.
  double weight_decay = 0;               ///< The multiple of the parameter that is added to its gradient.
  double initial_accumulator_value = 0;  ///< What the sum of squares starts at.
  double eps = 1e-10;                    ///< Added to the denominator.
  bool maximize = false;                 ///< Goes up the gradient.
};

/// Divides the gradient by the root of the sum of its squares so far.
class Adagrad : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  Adagrad() : Optimizer("Adagrad") {}
  /// The parameters become group 0.
  explicit Adagrad(const Tensors& parameters, const AdagradOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const AdagradOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The options of one group of `Adadelta`, with PyTorch's meanings.
struct AdadeltaOptions {
  double lr = 1;            ///< The factor on each change.
  double rho = 0.9;         ///< How slowly both averages forget.
  double eps = 1e-6;        ///< Added under both roots.
  double weight_decay = 0;  ///< The multiple of the parameter that is added to its gradient.
  bool maximize = false;    ///< Goes up the gradient.
};

/// Scales the gradient by the size of recent changes over that of recent gradients.
class Adadelta : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  Adadelta() : Optimizer("Adadelta") {}
  /// The parameters become group 0.
  explicit Adadelta(const Tensors& parameters, const AdadeltaOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const AdadeltaOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The options of one group of `Adamax`, with PyTorch's meanings.
struct AdamaxOptions {
  double lr = 2e-3;                            ///< The learning rate.
  std::array<double, 2> betas = {0.9, 0.999};  ///< How slowly the average and the maximum forget.
  double eps = 1e-8;                           ///< Added to the gradient's magnitude.
  double weight_decay = 0;                     ///< The multiple of the parameter that is added to its gradient.
  bool maximize = false;                       ///< Goes up the gradient.
};

/// Adam that divides by a fading maximum of the gradient's magnitude.
class Adamax : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  Adamax() : Optimizer("Adamax") {}
  /// The parameters become group 0.
  explicit Adamax(const Tensors& parameters, const AdamaxOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const AdamaxOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The options of one group of `RAdam`, with PyTorch's meanings.
struct RAdamOptions {
  double lr = 1e-3;                            ///< The learning rate.
  std::array<double, 2> betas = {0.9, 0.999};  ///< How slowly the averages of the gradient and its square forget.
  double eps = 1e-8;                           ///< Added to the denominator.
  double weight_decay = 0;                     ///< The multiple of the parameter that is added to its gradient.
  bool decoupled_weight_decay = false;         ///< Decays as `AdamW` does.
  bool maximize = false;                       ///< Goes up the gradient.
};

/// Adam that trusts its average of squares only as far as there have been steps to estimate it.
class RAdam : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  RAdam() : Optimizer("RAdam") {}
  /// The parameters become group 0.
  explicit RAdam(const Tensors& parameters, const RAdamOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const RAdamOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
};

/// The factor on Muon's rate for a matrix of [A, B]: sqrt(max(1, A / B)), 0.2 * sqrt(max(A, B)) or sqrt(A / B).
enum class MuonScaling : std::uint8_t { Original, MatchRmsAdamW, SpectralUnclamped };

/// The options of one group of `Muon`, with PyTorch's meanings.
struct MuonOptions {
  double lr = 1e-3;           ///< The learning rate.
  double weight_decay = 0.1;  ///< Each step shrinks the parameter by this times `lr`.
  double momentum = 0.95;     ///< How slowly the average of the gradient forgets.
  bool nesterov = true;       ///< Looks ahead along the momentum.
  /// Those of the odd polynomial that each Newton-Schulz step applies. As hyperparameters they are "ns_a" to "ns_c".
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;                                 ///< The least norm by which an update is divided.
  std::int64_t ns_steps = 5;                         ///< The number of those steps, below 100.
  MuonScaling adjust_lr_fn = MuonScaling::Original;  ///< How the rate depends on the shape.
};

/// Momentum, made nearly orthogonal in bfloat16. It takes only whole matrices with dense gradients.
class Muon : public Optimizer {
 public:
  /// With no group yet. Any that is added may be empty.
  Muon() : Optimizer("Muon") {}
  /// The parameters become group 0.
  explicit Muon(const Tensors& parameters, const MuonOptions& options = {});
  /// Adds parameters with options of their own.
  void add_param_group(const Tensors& parameters, const MuonOptions& options);

 protected:
  void update(const ParameterState& state, const Tensor& grad, const Tensor& lr,
              std::span<const double> hyperparameters) const override;
  void check_combination(std::span<const double> hyperparameters, std::size_t buffers) const override;
  bool is_elementwise() const override { return false; }
};

/// Scales the gradients to a joint norm of at most `max_norm`, counting other ranks' shards. Returns the old norm.
Tensor clip_grad_norm_(const Tensors& parameters, double max_norm, double norm_type = 2);
/// Limits each element of each gradient to [-clip_value, clip_value].
void clip_grad_value_(const Tensors& parameters, double clip_value);

}  // namespace warmfuse::optim

#pragma GCC visibility pop
