#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "warmfuse/tensor.h"

namespace warmfuse::tools {

using Results = std::vector<std::pair<std::string, Tensor>>;

/// A computation that is run twice from one seed: by the oracle, and on the device.
struct Check {
  std::string_view group;
  std::string_view name;
  /// It makes all its tensors, on the default device.
  std::function<Results()> run;
  /// For each floating result, as a share of its largest magnitude. Other results must be equal.
  double tolerance = 1e-4;
};

/// The simplest come first, as a fault in one explains those after it.
std::vector<Check> all_checks();

}  // namespace warmfuse::tools
