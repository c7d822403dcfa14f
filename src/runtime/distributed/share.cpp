#include "runtime/distributed/share.h"

#include <algorithm>
#include <unordered_map>

#include "jit/ranks/message.h"
#include "runtime/optim/state_dict.h"
#include "runtime/ranks/spread.h"
#include "runtime/record/recorder.h"
#include "support/error.h"
#include "warmfuse/autograd.h"
#include "warmfuse/ops/creation.h"
#include "warmfuse/random.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view share_op = "share_parameters";

/// Reads `tensor` only on that stage.
Tensor from_stage(const Tensor& tensor, int stage, const ProcessGroup& group) {
  const DeviceScope scope(tensor.device());
  return record(
      [&] { return broadcast(stage == group.rank() ? tensor : zeros(tensor.shape(), tensor.dtype()), stage, group); });
}

/// Returns false, on every rank, if it cannot.
bool share_optimizers(std::span<const Staged> parameters, const ProcessGroup& group) {
  std::unordered_map<const TensorImpl*, std::size_t> position_of;
  std::vector<optim::Optimizer*> optimizers;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    position_of[parameters[i].parameter.impl().get()] = i;
    const std::shared_ptr<Division>& division = spread_of(parameters[i].parameter).division;
    if (!division) continue;
    for (const auto& known : division->optimizers) {
      const auto optimizer = known.lock();
      if (optimizer && std::ranges::count(optimizers, *optimizer) == 0) optimizers.push_back(*optimizer);
    }
  }

  std::vector<optim::SortedState> states;
  states.reserve(optimizers.size());
  std::vector<std::pair<Tensor*, int>> shared;
  std::string layout;
  for (const optim::Optimizer* const optimizer : optimizers) {
    for (optim::SortedState::Group& held : states.emplace_back(*optimizer).groups) {
      for (auto& [parameter, state] : held.members) {
        const auto found = position_of.find(parameter.impl().get());
        if (found == position_of.end()) continue;
        for (auto& [name, tensor] : state) {
          shared.emplace_back(&tensor, parameters[found->second].stage);
          layout += fmt::format("{}.{} ", found->second, name);
        }
      }
    }
  }
  const exec::ranks::Entries own = {{"layout", layout}};
  end_segment("it calls share_parameters");
  if (std::ranges::count(gather_entries(exec::ranks::group(group.id()), std::string(share_op), own), own) <
      group.size())
    return false;
  for (const auto& [tensor, stage] : shared) *tensor = from_stage(*tensor, stage, group);
  for (std::size_t i = 0; i < optimizers.size(); ++i) optimizers[i]->load_state_dict(states[i].flat());
  return true;
}

}  // namespace

void share_from_stages(std::span<const Staged> parameters, const ProcessGroup& group) {
  const GradMode off(false);
  for (const Staged& staged : parameters) {
    with_recording([&] {
      assign(share_op, staged.parameter, value_of(share_op, from_stage(staged.parameter, staged.stage, group)));
    });
  }
  const bool is_whole = share_optimizers(parameters, group);
  for (const Staged& staged : parameters) {
    Spread& spread = spread_of(staged.parameter);
    spread.currency = Currency::Current;
    if (is_whole) spread.division = nullptr;
  }
}

void share_generator(const ProcessGroup& group) {
  if (group.size() == 1) return;
  end_segment("it creates a Pipeline");
  RandomState first = get_rng_state();
  exec::ranks::exchange_bytes(
      {.group = &exec::ranks::group(group.id()), .op = ir::Op::FromRoot, .signature = "the start of a Pipeline"},
      std::as_writable_bytes(std::span(&first, 1)));
  if (first.seed != get_rng_state().seed) set_rng_state(first);
}

}  // namespace warmfuse::runtime
