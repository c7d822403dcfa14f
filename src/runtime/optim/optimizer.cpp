#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "runtime/nn/state.h"
#include "runtime/ops/common.h"
#include "runtime/optim/apply.h"
#include "warmfuse/autograd.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

struct Optimizer::Group {
  std::vector<ParameterState> states;
  std::vector<std::string> buffer_names;
  Tensor lr;
  /// Names and limits; `values` holds what each is now.
  std::vector<Hyperparameter> hyperparameters;
  std::vector<runtime::Tracked> values;

  std::vector<double> read_values() const {
    std::vector<double> result;
    result.reserve(values.size());
    for (const runtime::Tracked& value : values) result.push_back(value.get());
    return result;
  }

  std::size_t position_of(std::string_view optimizer, std::string_view name) const {
    const auto found = std::ranges::find(hyperparameters, name, &Hyperparameter::name);
    if (found == hyperparameters.end()) fail("{}: there is no hyperparameter \"{}\"", optimizer, name);
    return static_cast<std::size_t>(found - hyperparameters.begin());
  }
};

namespace {

void check_range(std::string_view optimizer, std::string_view name, double value, double limit = ops::infinity) {
  if (std::isnan(value) || value < 0 || value >= limit)
    fail("{}: {} {} is not in [0, {})", optimizer, name, value, limit);
}

}  // namespace

Optimizer::Optimizer(std::string name)
    : name_(std::move(name)), group_count_(std::make_unique<runtime::Tracked>("an optimizer's groups", 0)) {}

Optimizer::~Optimizer() = default;

void Optimizer::check_hyperparameters(const Group& group, std::span<const double> values) const {
  for (std::size_t i = 0; i < values.size(); ++i) {
    check_range(name_, group.hyperparameters[i].name, values[i], group.hyperparameters[i].limit);
  }
  check_combination(values, group.buffer_names.size());
}

void Optimizer::check_new_parameters(const Tensors& parameters) const {
  std::unordered_set<const void*> seen;
  for (const Group& group : groups_) {
    for (const ParameterState& state : group.states) seen.insert(state.parameter.impl().get());
  }
  if (seen.empty() && parameters.empty()) fail("{}: there are no parameters", name_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& p = parameters[i];
    if (!p.defined()) fail("{}: parameter {} is undefined", name_, i);
    if (!is_floating(p.dtype())) fail("{}: parameter {} is {}, not floating-point", name_, i, p.dtype());
    if (!p.is_leaf()) fail("{}: parameter {} is not a leaf", name_, i);
    if (!seen.insert(p.impl().get()).second) fail("{}: parameter {} was given before", name_, i);
  }
}

void Optimizer::add_group(const Tensors& parameters, double lr, const std::vector<Hyperparameter>& hyperparameters,
                          const std::vector<std::string>& buffer_names) {
  Group group;
  group.buffer_names = buffer_names;
  group.hyperparameters = hyperparameters;
  for (const Hyperparameter& option : hyperparameters) {
    group.values.emplace_back(option.name, option.value);
  }
  check_range(name_, "lr", lr);
  check_hyperparameters(group, group.read_values());
  check_new_parameters(parameters);

  // A rate on the CPU goes with parameters anywhere, but is copied for each step.
  const bool together = !parameters.empty() && std::ranges::count(parameters, parameters[0].device(),
                                                                  &Tensor::device) == std::ssize(parameters);
  group.lr = runtime::make_state({}, DType::Float64, lr, together ? parameters[0].device() : Device::cpu());
  for (const Tensor& parameter : parameters) {
    runtime::pin(parameter);
    const DeviceScope scope(parameter.device());
    ParameterState state = {.parameter = parameter, .step = runtime::make_state({}, DType::Float64, 0), .buffers = {}};
    while (state.buffers.size() < buffer_names.size()) {
      state.buffers.push_back(runtime::make_state(parameter.shape(), ops::widened(parameter.dtype()), 0));
    }
    group.states.push_back(std::move(state));
  }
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

void Optimizer::step() {
  const GradMode guard = no_grad();
  const runtime::OriginScope origin(ir::Role::Optimizer);
  runtime::with_recording([&] {
    // A gradient whose computation failed throws here, before anything is written.
    std::vector<runtime::HeldGradient> grads;
    for (const Group& group : groups()) {
      for (const ParameterState& state : group.states) {
        const Tensor& grad = grads.emplace_back(runtime::held_gradient(state.parameter)).dense;
        if (grad.defined()) runtime::with_recording([&] { runtime::value_of(name_, grad); });
      }
    }
    auto grad = grads.begin();
    for (const Group& group : groups()) {
      const std::vector<double> values = group.read_values();
      const auto rule = [&](const ParameterState& state, const Tensor& dense) {
        update(state, dense, group.lr, values);
      };
      for (const ParameterState& state : group.states) {
        // Each update is an op of its own, on its parameter's device.
        if (grad->defined()) runtime::with_recording([&] { apply_update(name_, state, *grad, rule); });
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
  for (std::size_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

void Optimizer::set_lr(double lr, std::size_t group) {
  check_range(name_, "lr", lr);
  runtime::set_state(group_at(group).lr, lr);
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
  groups_[group].values[position].set(value);
}

// First each group's rate and other hyperparameters, then each parameter's state.
NamedTensors Optimizer::named_state() const {
  NamedTensors named;
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    named.emplace_back(fmt::format("param_groups.{}.lr", index), group.lr);
    for (std::size_t i = 0; i < group.values.size(); ++i) {
      named.emplace_back(fmt::format("param_groups.{}.{}", index, group.hyperparameters[i].name),
                         runtime::make_state({}, DType::Float64, group.values[i].get(), Device::cpu()));
    }
  }
  std::size_t position = 0;
  for (const Group& group : groups_) {
    for (const ParameterState& state : group.states) {
      named.emplace_back(fmt::format("state.{}.step", position), state.step);
      for (std::size_t i = 0; i < state.buffers.size(); ++i) {
        named.emplace_back(fmt::format("state.{}.{}", position, group.buffer_names[i]), state.buffers[i]);
      }
      ++position;
    }
  }
  return named;
}

std::vector<std::vector<double>> Optimizer::checked_hyperparameters(const Tensors& sources) const {
  std::vector<std::vector<double>> result;
  auto source = sources.begin();
  for (const Group& group : groups_) {
    check_range(name_, "lr", (source++)->item<double>());
    std::vector<double>& values = result.emplace_back(group.values.size());
    for (double& value : values) value = (source++)->item<double>();
    check_hyperparameters(group, values);
  }
  return result;
}

NamedTensors Optimizer::state_dict() const { return runtime::snapshot(named_state()); }

void Optimizer::check_state_dict(const NamedTensors& state) const {
  checked_hyperparameters(runtime::match_state(named_state(), state, true));
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  const NamedTensors targets = named_state();
  const Tensors sources = runtime::match_state(targets, state, true);
  const std::vector<std::vector<double>> values = checked_hyperparameters(sources);
  runtime::write_state(targets, sources);
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    for (std::size_t i = 0; i < values[group].size(); ++i) groups_[group].values[i].set(values[group][i]);
  }
}

}  // namespace warmfuse::optim
