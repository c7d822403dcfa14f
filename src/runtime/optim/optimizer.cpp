#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "runtime/nn/state.h"
#include "runtime/ops/common.h"
#include "runtime/optim/apply.h"
#include "runtime/optim/host_number.h"
#include "runtime/optim/state_dict.h"
#include "runtime/ranks/sharding.h"
#include "runtime/ranks/spread.h"
#include "support/text.h"
#include "warmfuse/autograd.h"
#include "warmfuse/optim.h"

namespace warmfuse::optim {

struct Optimizer::Group {
  std::vector<ParameterState> states;
  std::vector<std::string> buffer_names;
  double first_value = 0;
  /// For each of `states`.
  std::vector<NamedTensors> loose;
  Tensor lr;
  /// What `lr` was last set to, which can be asked without waiting for a run.
  double rate = 0;
  std::map<std::string, std::string> keys;
  /// Names, limits and first values; `values` holds what each is now.
  std::vector<Hyperparameter> hyperparameters;
  std::vector<HostNumber> values;

  std::vector<double> read_values() const {
    std::vector<double> result;
    result.reserve(values.size());
    for (const HostNumber& value : values) result.push_back(value.get());
    return result;
  }

  Tensor make_buffer(const Tensor& parameter, std::size_t index) const {
    const DeviceScope scope(parameter.device());
    return runtime::make_state_for(parameter, index, ops::widened(parameter.dtype()), first_value);
  }

  bool lacks_buffer_of(const Hyperparameter& option) const {
    return option.buffer != nullptr && std::ranges::count(buffer_names, option.buffer) == 0;
  }

  /// Makes all that goes with a parameter anew.
  void start(ParameterState& state) const {
    state.buffers.clear();
    extend(state);
  }

  /// Makes the buffers that it lacks, and starts its count.
  void extend(ParameterState& state) const {
    std::optional<runtime::RecordingAside> aside;  // This is no part of a capture.
    if (runtime::recording().watcher != nullptr) aside.emplace();
    state.step = runtime::make_state({}, DType::Float64, 0, state.parameter.device());
    while (state.buffers.size() < buffer_names.size())
      state.buffers.push_back(make_buffer(state.parameter, state.buffers.size()));
  }

  void add_wanted_buffers() {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!lacks_buffer_of(hyperparameters[i]) || values[i].get() == 0) continue;
      buffer_names.emplace_back(hyperparameters[i].buffer);
      for (ParameterState& state : states) extend(state);
    }
  }

  std::size_t position_of(std::string_view optimizer, std::string_view name) const {
    const auto found = std::ranges::find(hyperparameters, name, &Hyperparameter::name);
    if (found == hyperparameters.end()) fail("{}: there is no hyperparameter \"{}\"", optimizer, name);
    return static_cast<std::size_t>(found - hyperparameters.begin());
  }
};

/// A state dict that fits.
struct Optimizer::Loaded {
  NamedTensors targets;
  Tensors sources;
  // These have an item for each group.
  std::vector<double> rates;
  std::vector<std::map<std::string, std::string>> keys;
  /// Buffers that the state has and the group lacks, by name, for each parameter.
  std::vector<std::map<std::string, Tensors>> gained;
  /// And this for each parameter.
  std::vector<NamedTensors> loose;
};

namespace {

void check_range(std::string_view optimizer, std::string_view name, double value, double limit = ops::infinity,
                 double least = 0) {
  if (std::isnan(value) || value < least || value >= limit)
    fail("{}: {} {} is not in [{}, {})", optimizer, name, value, least, limit);
}

bool is_sharded(const Tensor& parameter) {
  const runtime::Spread* const spread = runtime::find_spread(*parameter.impl());
  return spread != nullptr && !spread->shards.empty();
}

bool has_stepped(const ParameterState& state) {
  if (state.step.impl()->storage->is_pending()) return true;
  std::optional<runtime::RecordingAside> aside;
  if (runtime::recording().watcher != nullptr) aside.emplace();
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

// First each group's rate and other hyperparameters, then each parameter's state.
NamedTensors Optimizer::named_state(bool with_unused) const {
  follow_parameters();
  NamedTensors named;
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    named.emplace_back(fmt::format("param_groups.{}.lr", index), group.lr);
    for (std::size_t i = 0; i < group.values.size(); ++i) {
      if (with_unused || !group.hyperparameters[i].is_optional || group.values[i].get() != 0)
        named.emplace_back(fmt::format("param_groups.{}.{}", index, group.hyperparameters[i].name),
                           group.values[i].state());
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

NamedTensors Optimizer::state_dict() const {
  NamedTensors state = {{std::string(rule_entry), text_tensor(name_)}};
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    for (const auto& [key, text] : groups_[index].keys)
      state.emplace_back(fmt::format("param_groups.{}.{}{}", index, keys_prefix, key), text_tensor(text));
  }
  NamedTensors live = named_state(false);
  std::size_t position = 0;
  for (const Group& group : groups_) {
    for (const NamedTensors& entries : group.loose) {
      for (const auto& [name, tensor] : entries) live.emplace_back(fmt::format("state.{}.{}", position, name), tensor);
      ++position;
    }
  }
  std::ranges::move(runtime::snapshot(live), std::back_inserter(state));
  return state;
}

Optimizer::Loaded Optimizer::checked_state(const NamedTensors& state) const {
  Loaded loaded;
  loaded.targets = named_state(true);
  loaded.loose.resize(held_.size());
  loaded.keys.resize(groups_.size());
  std::string rule = name_;
  NamedTensors numbers;
  std::unordered_set<std::string_view> given;
  for (const auto& [name, tensor] : state) {
    const std::optional<NumberedName> in_group = numbered(name, "param_groups.");
    const std::optional<NumberedName> in_state = numbered(name, "state.");
    if (name == rule_entry) {
      rule = tensor_text(name, tensor);
    } else if (in_group && in_group->number < groups_.size() && in_group->rest.starts_with(keys_prefix)) {
      loaded.keys[in_group->number][in_group->rest.substr(keys_prefix.size())] = tensor_text(name, tensor);
    } else if (in_state && in_state->number < held_.size() && is_loose(in_state->rest) && tensor.defined()) {
      if (in_state->rest.starts_with(keys_prefix)) tensor_text(name, tensor);  // For its check.
      loaded.loose[in_state->number].emplace_back(in_state->rest, tensor);
    } else {
      numbers.emplace_back(name, tensor);
      given.insert(name);
    }
  }
  const Tensor unused = runtime::make_state({}, DType::Float64, 0, Device::cpu());
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    for (const Hyperparameter& option : groups_[index].hyperparameters) {
      const std::string name = fmt::format("param_groups.{}.{}", index, option.name);
      if (option.is_optional && !given.contains(name)) numbers.emplace_back(name, unused);
    }
  }
  std::size_t position = 0;
  for (const Group& group : groups_) {
    auto& gained = loaded.gained.emplace_back();
    for (const Hyperparameter& option : group.hyperparameters) {
      const auto entry = [&](std::size_t i) { return fmt::format("state.{}.{}", position + i, option.buffer); };
      if (group.states.empty() || !group.lacks_buffer_of(option) || !given.contains(entry(0))) continue;
      Tensors& buffers = gained[option.buffer];
      for (const ParameterState& own : group.states) {
        loaded.targets.emplace_back(entry(buffers.size()), group.make_buffer(own.parameter, own.buffers.size()));
        buffers.push_back(loaded.targets.back().second);
      }
    }
    position += group.states.size();
  }
  loaded.sources = runtime::match_state(loaded.targets, numbers, true);
  auto source = loaded.sources.begin();
  for (const Group& group : groups_) {
    check_range(name_, "lr", loaded.rates.emplace_back((source++)->item<double>()));
    std::vector<double> values(group.values.size());
    for (double& value : values) value = (source++)->item<double>();
    check_hyperparameters(group, values);
  }
  if (rule != name_) fail("{}: this is the state of {}, which has another rule", name_, excerpt(rule));
  return loaded;
}

void Optimizer::check_state_dict(const NamedTensors& state) const { checked_state(state); }

void Optimizer::load_state_dict(const NamedTensors& state) {
  Loaded loaded = checked_state(state);
  runtime::write_state(loaded.targets, loaded.sources);
  auto loose = loaded.loose.begin();
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    group.rate = loaded.rates[index];
    group.keys = std::move(loaded.keys[index]);
    for (const auto& [name, buffers] : loaded.gained[index]) {
      group.buffer_names.push_back(name);
      for (std::size_t i = 0; i < buffers.size(); ++i) group.states[i].buffers.push_back(buffers[i]);
    }
    for (NamedTensors& entries : group.loose) entries.swap(*loose++);
  }
}

}  // namespace warmfuse::optim
