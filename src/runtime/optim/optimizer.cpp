#include <algorithm>
#include <unordered_set>

#include "runtime/nn/state.h"
#include "runtime/ops/common.h"
#include "runtime/optim/apply.h"
#include "runtime/optim/group.h"
#include "runtime/ranks/sharding.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/autograd.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

namespace {

bool is_sharded(const Tensor& parameter) {
  const runtime::Spread* const spread = runtime::find_spread(*parameter.impl());
  return spread != nullptr && !spread->shards.empty();
}

bool has_stepped(const ParameterState& state) {
  if (state.step.impl()->storage->is_pending()) return true;
  const auto aside = runtime::outside_capture();
  return state.step.item<double>() != 0;
}

/// A rate on the CPU goes with parameters anywhere, but is copied for each step.
Device device_of_rate(std::span<const ParameterState> states) {
  const auto is_with_first = [&](const ParameterState& state) {
    return state.parameter.device() == states[0].parameter.device();
  };
  return !states.empty() && std::ranges::all_of(states, is_with_first) ? states[0].parameter.device() : Device::cpu();
}

}  // namespace

Optimizer::Optimizer(std::string name)
    : name_(std::move(name)), group_count_(std::make_unique<runtime::Tracked>("an optimizer's groups", 0)) {}

Optimizer::~Optimizer() = default;

void Optimizer::check_hyperparameters(const Group& group, std::span<const double> values) const {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Hyperparameter& option = group.hyperparameters[i];
    check_range(name_, option.name, values[i], option.limit, option.least);
    if (option.is_fixed && values[i] != option.value)
      fail("{}: {} must stay {}, as it was when its group was added", name_, option.name, option.value);
  }
  check_combination(values, group.buffer_names.size());
}

void Optimizer::check_new_parameters(const Tensors& parameters) const {
  std::unordered_set<const void*> seen;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& p = parameters[i];
    if (!p.defined()) fail("{}: parameter {} is undefined", name_, i);
    if (!is_floating(p.dtype())) fail("{}: parameter {} is {}, not floating-point", name_, i, p.dtype());
    if (!p.is_leaf()) fail("{}: parameter {} is not a leaf", name_, i);
    if (held_.contains(p.impl().get()) || !seen.insert(p.impl().get()).second)
      fail("{}: parameter {} was given before", name_, i);
  }
}

void Optimizer::add_group(const Tensors& parameters, double lr, const std::vector<Hyperparameter>& hyperparameters,
                          const std::vector<std::string>& buffer_names, double first_value) {
  Group group;
  group.buffer_names = buffer_names;
  group.first_value = first_value;
  group.hyperparameters = hyperparameters;
  for (const Hyperparameter& option : hyperparameters) {
    group.values.emplace_back(option.name, option.value);
  }
  group.add_wanted_buffers();
  check_range(name_, "lr", lr);
  check_hyperparameters(group, group.read_values());
  check_new_parameters(parameters);

  for (const Tensor& parameter : parameters) {
    runtime::pin_parameter(parameter);
    group.start(group.states.emplace_back(ParameterState{.parameter = parameter, .step = {}, .buffers = {}}));
  }
  group.loose.resize(parameters.size());
  group.lr = runtime::make_state({}, DType::Float64, lr, device_of_rate(group.states));
  group.rate = lr;
  for (const Tensor& parameter : parameters) held_.insert(parameter.impl().get());
  groups_.push_back(std::move(group));
  group_count_->set(static_cast<double>(groups_.size()));
}

// Going through the tracked count makes a capture that saw fewer groups stale.
std::size_t Optimizer::group_count() const { return static_cast<std::size_t>(group_count_->get()); }

std::span<const Optimizer::Group> Optimizer::groups() const { return std::span(groups_).first(group_count()); }

const Optimizer::Group& Optimizer::group_at(std::size_t index) const {
  if (index >= groups_.size()) fail("{}: there is no group {} among {}", name_, index, groups_.size());
  return groups_[index];
}

Tensors Optimizer::parameters(std::size_t group) const {
  Tensors result;
  for (const ParameterState& state : group_at(group).states) result.push_back(state.parameter);
  return result;
}

std::map<std::string, std::string>& Optimizer::group_keys(std::size_t group) {
  group_at(group);  // For its check.
  return groups_[group].keys;
}

NamedTensors& Optimizer::loose_state(std::size_t group, std::size_t index) {
  if (index >= group_at(group).loose.size()) fail("{}: group {} has no parameter {}", name_, group, index);
  return groups_[group].loose[index];
}

bool Optimizer::step_is_skipped() const { return proceeds_ != nullptr && !proceeds_->item<bool>(); }

void Optimizer::follow_parameters() const {
  for (Group& group : groups_) {
    for (ParameterState& state : group.states) {
      // A lazy layer's parameters get their shapes at its first call.
      if (!state.buffers.empty() && state.buffers[0].shape() != state.parameter.shape() && !has_stepped(state))
        group.start(state);
    }
    group.add_wanted_buffers();
    bool moved = false;
    for (auto& [parameter, step, buffers] : group.states) {
      moved = runtime::convert_state(step, DType::Float64, parameter.device()) || moved;
      for (Tensor& buffer : buffers) {
        if (buffer.shape() != parameter.shape())
          fail("{}: a parameter {} has become {}; make a new optimizer", name_, buffer.shape(), parameter.shape());
        runtime::convert_state(buffer, ops::widened(parameter.dtype()), parameter.device());
        runtime::follow_spread(buffer, &buffer - buffers.data(), parameter);
      }
    }
    if (moved) runtime::convert_state(group.lr, DType::Float64, device_of_rate(group.states));
  }
}

void Optimizer::step() {
  follow_parameters();
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    // A gradient whose computation failed throws here, before anything is written.
    std::vector<runtime::HeldGradient> grads;
    std::vector<std::vector<double>> options;
    runtime::StagedStep stages;
    for (const Group& group : groups()) {
      check_hyperparameters(group, options.emplace_back(group.read_values()));  // A state dict may have written them.
      for (const ParameterState& state : group.states) {
        runtime::HeldGradient& grad = grads.emplace_back(runtime::held_gradient(state.parameter));
        if (!stages.updates_here(state.parameter, grad.defined() && !grad.used.defined())) grad = {};
        if (!is_elementwise() && grad.defined() && (grad.rows.defined() || is_sharded(state.parameter)))
          fail("{}: cannot update a parameter that is sharded, or has a sparse gradient", name_);
        for (const Tensor* part : {&grad.dense, &grad.portion}) {
          if (part->defined()) runtime::with_recording([&] { runtime::value_of(name_, *part); });
        }
      }
    }
    if (stages.begin(self_)) follow_parameters();  // Which frees the state of other stages.
    auto grad = grads.begin();
    for (const Group& group : groups()) {
      const std::vector<double>& values = options[&group - groups_.data()];
      const auto rule = [&](const ParameterState& state, const Tensor& dense) {
        update(state, dense, group.lr, values);
      };
      for (const ParameterState& state : group.states) {
        // Each update is an op of its own, on its parameter's device.
        if (grad->defined())
          runtime::with_recording([&] { apply_update(name_, state, *grad, proceeds_, rule, is_elementwise()); });
        ++grad;
      }
    }
  });
}

void Optimizer::zero_grad() const {
  for (const Group& group : groups()) {
    for (const ParameterState& state : group.states) state.parameter.set_grad({});
  }
}

double Optimizer::lr(std::size_t group) const { return group_at(group).lr.item<double>(); }

void Optimizer::set_lr(double lr) {
  const auto other = std::ranges::find_if(groups_, [&](const Group& group) { return group.rate != groups_[0].rate; });
  if (other != groups_.end()) {
    fail("{}: set_lr(lr) would give one rate to groups that have {} and {}; call set_lr(lr, group) for each", name_,
         groups_[0].rate, other->rate);
  }
  for (std::size_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

void Optimizer::set_lr(double lr, std::size_t group) {
  check_range(name_, "lr", lr);
  runtime::set_state(group_at(group).lr, lr);
  groups_[group].rate = lr;
}

double Optimizer::hyperparameter(std::string_view name, std::size_t group) const {
  const Group& chosen = group_at(group);
  return chosen.values[chosen.position_of(name_, name)].get();
}

void Optimizer::set_hyperparameter(std::string_view name, double value, std::size_t group) {
  const Group& chosen = group_at(group);
  const std::size_t position = chosen.position_of(name_, name);
  std::vector<double> values = chosen.read_values();
  values[position] = value;
  check_hyperparameters(chosen, values);
  chosen.values[position].set(value);
}

}  // namespace warmfuse::optim
