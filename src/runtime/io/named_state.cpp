#include "runtime/io/named_state.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "support/error.h"
#include "support/settings.h"
#include "support/text.h"
#include "warmfuse/placement.h"

namespace warmfuse::checkpoints {
namespace {

using optim::SortedState;

constexpr std::string_view step_entry = "step";
constexpr std::string_view group_entry = "param_group";

/// A tied parameter has several.
using Names = std::unordered_map<const runtime::TensorImpl*, std::vector<std::string>>;

Names names_of(const NamedTensors& tensors) {
  Names names;
  for (const auto& [name, tensor] : tensors) names[tensor.impl().get()].push_back(name);
  return names;
}

std::string state_name(std::string_view owner, std::string_view entry) {
  return fmt::format("{}{}.{}", optimizer_prefix, owner, entry);
}

std::string group_name(std::int64_t number) { return fmt::format("param_groups.{}", number); }

std::string rule_name() { return fmt::format("{}{}", optimizer_prefix, optim::rule_entry); }

/// Two groups with the same text train alike.
std::string options_text(const NamedTensors& options) {
  std::map<std::string, double> values;
  for (const auto& [name, tensor] : options) {
    if (!name.starts_with(optim::keys_prefix)) values[name] = tensor.item<double>();
  }
  std::string text;
  for (const auto& [name, value] : values) text += fmt::format("{}{} {}", text.empty() ? "" : ", ", name, value);
  return text;
}

/// The number in the file of this rank's first group. Ranks whose groups differ each get numbers of their own.
std::int64_t first_group(const SortedState& state, const Names& names, const Groups& groups) {
  if (groups.empty()) return 0;
  std::string members;
  std::string options;
  for (const SortedState::Group& group : state.groups) {
    for (const auto& member : group.members) members += names.at(member.parameter.impl().get()).front() + '\n';
    members += '\n';
    options += options_text(group.options) + '\n';
  }
  const std::string own = fmt::format("{}\n{}", state.groups.size(), options + members);
  const std::string rank = fmt::format("{:010}", settings().rank.value_or(0));

  std::set<std::string> memberships;
  for (const auto& [other, text] : merge_entries(groups, {{rank, '\n' + members}})) memberships.insert(text);
  const auto has_unnamed = [](const std::string& text) {
    return text.find('\n' + std::string(unnamed_prefix)) != std::string::npos;
  };
  if (memberships.size() > 1 && std::ranges::any_of(memberships, has_unnamed))
    fail("the ranks' optimizers hold different parameters, and some are not the model's, so they have no names");

  std::int64_t first = 0;
  std::set<std::string> earlier;
  for (const auto& [other, text] : merge_entries(groups, {{rank, own}})) {
    if (text == own) break;
    if (earlier.insert(text).second) first += std::stoll(text);
  }
  return first;
}

/// The groups of a file, each of which may go to one of the optimizer's.
class SavedGroups {
 public:
  SavedGroups(Saved& saved, Intake& intake) {
    const std::string prefix = fmt::format("{}param_groups.", optimizer_prefix);
    std::erase_if(saved, [&](const Saved::value_type& entry) {
      const std::optional<optim::NumberedName> name = optim::numbered(entry.first, prefix);
      if (name) options_[name->number].emplace_back(name->rest, intake.whole(*entry.second));
      return name.has_value();
    });
  }

  /// The options for the optimizer's group `index`, whose members were in these groups, by their names.
  NamedTensors take(std::size_t index, const std::map<std::size_t, std::string>& sources) {
    std::map<std::string, Tensor> merged;
    for (const auto& [number, name] : sources) {
      if (!options_.contains(number)) fail("\"{}\" is in group {}, which the file lacks", name, number);
      if (const auto [taker, is_new] = takers_.try_emplace(number, index, name); !is_new) {
        fail("\"{}\" and \"{}\" were in one group, and are now in groups {} and {}", taker->second.second, name,
             taker->second.first, index);
      }
      const std::string first = options_text(options_.at(sources.begin()->first));
      if (const std::string own = options_text(options_.at(number)); own != first) {
        fail("\"{}\" ({}) and \"{}\" ({}) were in different groups, and are now in one", sources.begin()->second,
             excerpt(first), name, excerpt(own));
      }
      merged.insert(options_.at(number).begin(), options_.at(number).end());
    }
    return {merged.begin(), merged.end()};
  }

  /// A group without members can only go by its position.
  NamedTensors at_position(std::size_t index, const NamedTensors& present) const {
    return options_.contains(index) ? options_.at(index) : present;
  }

 private:
  std::map<std::size_t, NamedTensors> options_;
  std::map<std::size_t, std::pair<std::size_t, std::string>> takers_;
};

/// Text and single numbers in a parameter's loose state are not cut as the parameter is.
bool is_alike_on_ranks(std::string_view entry, const Shape& shape) {
  return entry.starts_with(optim::keys_prefix) || (entry.starts_with(optim::own_prefix) && shape.empty());
}

/// Moves the loose state of the parameter `name` out of `saved`.
void take_loose(Saved& saved, const std::string& name, const Tensor& parameter, Intake& intake, NamedTensors& own) {
  for (const std::string_view kind : {optim::own_prefix, optim::keys_prefix}) {
    const std::string prefix = state_name(name, kind);
    for (auto it = saved.lower_bound(prefix); it != saved.end() && it->first.starts_with(prefix);
         it = saved.erase(it)) {
      const Stored& stored = *it->second;
      const std::string entry = stored.name.substr(prefix.size() - kind.size());
      if (is_kept_elsewhere(parameter)) continue;
      own.emplace_back(entry,
                       is_alike_on_ranks(entry, stored.shape) ? intake.whole(stored) : intake.part(stored, parameter));
    }
  }
}

const Stored& take_stored(Saved& saved, const std::string& name) {
  const auto entry = saved.extract(name);
  if (!entry) fail("missing tensor \"{}\"", name);
  return *entry.mapped();
}

/// The elements of which an entry of a state dict is a snapshot.
Tensor original_of(const Tensor& entry) {
  return runtime::change_elements(entry,
                                  [](const Tensor& own) { return Tensor(own.impl()->storage->original.lock()); });
}

}  // namespace

NamedTensors named_tensors(const nn::Module& model, const optim::Optimizer* optimizer) {
  NamedTensors tensors = model.state_dict(true);
  std::unordered_set<const void*> named;
  for (auto& [name, tensor] : tensors) {
    name.insert(0, model_prefix);
    named.insert(tensor.impl().get());
  }
  const std::size_t in_model = tensors.size();
  for (std::size_t group = 0; optimizer != nullptr && group < optimizer->group_count(); ++group) {
    for (const Tensor& parameter : optimizer->parameters(group)) {
      if (!named.contains(parameter.impl().get()))
        tensors.emplace_back(fmt::format("{}{}", unnamed_prefix, tensors.size() - in_model), parameter);
    }
  }
  return tensors;
}

void add_optimizer(Parts& parts, const NamedTensors& tensors, const optim::Optimizer& optimizer, const Groups& groups) {
  const SortedState state(optimizer);
  const Names names = names_of(tensors);
  const auto add = [&](const std::string& name, const Part& part) {
    if (!parts.emplace(name, part).second) fail("two tensors would be called \"{}\"", name);
  };
  add(rule_name(), {.value = state.rule});
  const DeviceScope on_cpu(Device::cpu());
  std::int64_t number = first_group(state, names, groups);
  for (const SortedState::Group& group : state.groups) {
    for (const auto& [entry, tensor] : group.options) add(state_name(group_name(number), entry), {.value = tensor});
    const Tensor membership = from_bytes(std::as_bytes(std::span(&number, 1)), {}, DType::Int64);
    for (const auto& [parameter, own] : group.members) {
      const std::string& name = names.at(parameter.impl().get()).front();
      const runtime::Spread* const spread = runtime::find_spread(*parameter.impl());
      const bool is_cut = spread != nullptr && !spread->shards.empty();
      add(state_name(name, group_entry), {.value = membership, .parameter = parameter, .per_shard = true});
      for (const auto& [entry, tensor] : own) {
        const bool is_common = is_alike_on_ranks(entry, tensor.shape());
        if (optim::is_loose(entry) && !is_common && is_cut && tensor.shape() != parameter.shape())
          fail("cannot join the ranks' parts of \"{}\", which is not shaped as its parameter", state_name(name, entry));
        add(state_name(name, entry),
            {.value = tensor, .parameter = is_common ? Tensor() : parameter, .per_shard = entry == step_entry});
      }
    }
    ++number;
  }
}

NamedTensors state_by_name(Saved saved, const NamedTensors& tensors, const optim::Optimizer& optimizer,
                           Intake& intake) {
  SortedState state(optimizer);
  const std::string rule = optim::tensor_text(rule_name(), intake.whole(take_stored(saved, rule_name())));
  if (const std::string own = optim::tensor_text(rule_name(), state.rule); rule != own)
    fail("it has the state of {}, and this optimizer is {}", excerpt(rule), own);

  const Names names = names_of(tensors);
  SavedGroups saved_groups(saved, intake);
  for (std::size_t index = 0; index < state.groups.size(); ++index) {
    SortedState::Group& group = state.groups[index];
    std::map<std::size_t, std::string> sources;
    for (auto& [parameter, own] : group.members) {
      const std::vector<std::string>& aliases = names.at(parameter.impl().get());
      const auto name = std::ranges::find_if(
          aliases, [&](const std::string& alias) { return saved.contains(state_name(alias, group_entry)); });
      if (name == aliases.end()) fail("the optimizer that was saved did not have \"{}\"", aliases.front());
      const Tensor number = intake.number(take_stored(saved, state_name(*name, group_entry)), parameter);
      sources.try_emplace(number.item<std::int64_t>(), *name);
      std::erase_if(own, [](const auto& entry) { return optim::is_loose(entry.first); });
      for (auto& [entry, tensor] : own) {
        const Stored& stored = take_stored(saved, state_name(*name, entry));
        tensor = entry == step_entry ? intake.number(stored, parameter)
                                     : intake.stand_in(stored, parameter, original_of(tensor));
      }
      take_loose(saved, *name, parameter, intake, own);
    }
    group.options =
        sources.empty() ? saved_groups.at_position(index, group.options) : saved_groups.take(index, sources);
  }
  // In a job, the rest may be for the optimizers of other stages.
  if (!saved.empty() && settings().ranks == 1)
    fail("this optimizer has no place for \"{}\"", excerpt(saved.begin()->first));
  for (const auto& [name, stored] : saved) intake.pass_over(*stored);
  return state.flat();
}

NamedTensors state_by_position(const Saved& saved, const optim::Optimizer& optimizer, Intake& intake) {
  Tensors parameters;
  for (std::size_t group = 0; group < optimizer.group_count(); ++group)
    std::ranges::move(optimizer.parameters(group), std::back_inserter(parameters));
  NamedTensors state;
  for (const auto& [name, stored] : saved) {
    const std::string entry = name.substr(optimizer_prefix.size());
    const std::optional<optim::NumberedName> in_state = optim::numbered(entry, "state.");
    const bool is_cut = in_state && in_state->number < parameters.size() && in_state->rest != step_entry;
    state.emplace_back(entry, is_cut ? intake.part(*stored, parameters[in_state->number]) : intake.whole(*stored));
  }
  return state;
}

}  // namespace warmfuse::checkpoints
