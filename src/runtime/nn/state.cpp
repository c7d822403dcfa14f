#include "runtime/nn/state.h"

#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/ops/common.h"
#include "runtime/record/alias.h"
#include "runtime/record/portion.h"
#include "runtime/record/recorder.h"
#include "support/text.h"
#include "warmfuse/autograd.h"

namespace warmfuse::runtime {
namespace {

constexpr std::string_view load_op = "load_state_dict";

/// Whether each rank can copy its own rows, without gathering the others.
bool are_divided_alike(const Tensor& a, const Tensor& b) {
  return portioned(a) != nullptr && portioned(b) != nullptr && !a.impl()->view && !b.impl()->view &&
         portioned(a)->how.group == portioned(b)->how.group;
}

bool is_own_source(const Tensor& target, const Tensor& source) {
  return source.defined() && (source.is_same(target) || (are_divided_alike(source, target) &&
                                                         own_elements(source).is_same(own_elements(target))));
}

}  // namespace

NamedTensors snapshot(const NamedTensors& tensors) {
  NamedTensors result;
  result.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) result.emplace_back(name, snapshot_of(tensor));
  return result;
}

Tensors match_state(const NamedTensors& targets, const NamedTensors& state, bool strict) {
  std::unordered_map<std::string_view, std::size_t> position;
  for (std::size_t i = 0; i < targets.size(); ++i) position.emplace(targets[i].first, i);

  Tensors sources(targets.size());
  for (const auto& [name, source] : state) {
    const auto found = position.find(name);
    if (found == position.end()) {
      if (strict) fail("{}: unexpected tensor \"{}\"", load_op, excerpt(name));
      continue;
    }
    const Tensor& target = targets[found->second].second;
    if (!source.defined()) fail("{}: \"{}\" is undefined", load_op, name);
    if (sources[found->second].defined()) fail("{}: \"{}\" comes twice", load_op, name);
    if (source.shape() != target.shape() || ops::category(source.dtype()) != ops::category(target.dtype())) {
      fail("{}: \"{}\" is {}{}, and must be {}{}", load_op, name, source.dtype(), source.shape(), target.dtype(),
           target.shape());
    }
    sources[found->second] = source;
  }
  for (std::size_t i = 0; strict && i < targets.size(); ++i) {
    if (!sources[i].defined()) fail("{}: missing tensor \"{}\"", load_op, targets[i].first);
  }
  return sources;
}

void write_state(const NamedTensors& targets, const Tensors& sources) {
  const GradMode guard = no_grad();
  // A tensor that was assigned to a slot after its registration may not be pinned yet.
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (!is_own_source(targets[i].second, sources[i])) pin(targets[i].second);
  }
  with_recording([&] {
    // All reads come first: one may throw, and a source may be another target.
    std::vector<ir::Value> values(sources.size());
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (!sources[i].defined() || is_own_source(targets[i].second, sources[i])) continue;
      // An op of its own, as each source may be on another device.
      const Tensor& source = are_divided_alike(sources[i], targets[i].second) ? own_elements(sources[i]) : sources[i];
      values[i] = record([&] { return cast(value_of(load_op, source), targets[i].second.dtype()); });
    }
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const Tensor& target = targets[i].second;
      if (values[i]) assign(load_op, are_divided_alike(sources[i], target) ? own_elements(target) : target, values[i]);
    }
  });
}

bool convert_state(Tensor& state, DType dtype, Device device) {
  if (state.dtype() == dtype && state.device() == device) return false;
  const auto aside = outside_capture();
  const Tensor converted = change_elements(state, [&](const Tensor& own) { return own.to(dtype).to(device); });
  pin(converted);
  state = converted;
  return true;
}

}  // namespace warmfuse::runtime
