#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "runtime/ops/common.h"
#include "runtime/optim/host_number.h"
#include "runtime/ranks/sharding.h"
#include "runtime/ranks/spread.h"
#include "warmfuse/optim.h"
#include "warmfuse/placement.h"

namespace warmfuse::optim {

/// Parameters that share their hyperparameters, with all that the optimizer keeps for them.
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
    const auto aside = runtime::outside_capture();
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

inline void check_range(std::string_view optimizer, std::string_view name, double value, double limit = ops::infinity,
                        double least = 0) {
  if (std::isnan(value) || value < least || value >= limit)
    fail("{}: {} {} is not in [{}, {})", optimizer, name, value, least, limit);
}

}  // namespace warmfuse::optim
