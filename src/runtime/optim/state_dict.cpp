#include "runtime/optim/state_dict.h"

#include <charconv>
#include <unordered_set>

#include "runtime/nn/state.h"
#include "runtime/optim/group.h"
#include "support/error.h"
#include "support/text.h"
#include "warmfuse/placement.h"

namespace warmfuse::optim {

Tensor text_tensor(std::string_view text) {
  const DeviceScope on_cpu(Device::cpu());
  return from_bytes(std::as_bytes(std::span(text)), {std::ssize(text)}, DType::UInt8);
}

std::string tensor_text(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined() || tensor.dtype() != DType::UInt8)
    fail("load_state_dict: \"{}\" holds text, and must be a tensor of {}", excerpt(name), DType::UInt8);
  std::string text(tensor.numel(), '\0');
  tensor.read(DType::UInt8, std::as_writable_bytes(std::span(text)));
  return text;
}

std::optional<NumberedName> numbered(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return {};
  const char* const end = name.data() + name.size();
  std::size_t number = 0;
  const auto [dot, error] = std::from_chars(name.data() + prefix.size(), end, number);
  if (error != std::errc() || dot == end || *dot != '.') return {};
  return NumberedName{.number = number, .rest = {dot + 1, end}};
}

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

SortedState::SortedState(const Optimizer& optimizer) : groups(optimizer.group_count()) {
  std::vector<Member*> members;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const Tensor& parameter : optimizer.parameters(i))
      groups[i].members.push_back({.parameter = parameter, .state = {}});
    for (Member& member : groups[i].members) members.push_back(&member);
  }
  for (const auto& [name, tensor] : optimizer.state_dict()) {
    if (const auto in_group = numbered(name, "param_groups.")) {
      groups[in_group->number].options.emplace_back(in_group->rest, tensor);
    } else if (const auto in_state = numbered(name, "state.")) {
      members[in_state->number]->state.emplace_back(in_state->rest, tensor);
    } else {
      rule = tensor;
    }
  }
}

NamedTensors SortedState::flat() const {
  NamedTensors state = {{std::string(rule_entry), rule}};
  std::size_t position = 0;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [name, tensor] : groups[i].options)
      state.emplace_back(fmt::format("param_groups.{}.{}", i, name), tensor);
    for (const Member& member : groups[i].members) {
      for (const auto& [name, tensor] : member.state)
        state.emplace_back(fmt::format("state.{}.{}", position, name), tensor);
      ++position;
    }
  }
  return state;
}

}  // namespace warmfuse::optim
