#pragma once

#include <optional>

#include "warmfuse/random.h"

namespace warmfuse::python {

/// The argument `generator` of an op that draws.
using MaybeGenerator = std::optional<Generator>;

/// Until the end of the scope, ops draw from that generator, if there is one.
struct DrawingFrom {
  explicit DrawingFrom(const MaybeGenerator& generator) {
    if (generator) scope.emplace(*generator);
  }

  std::optional<GeneratorScope> scope;
};

}  // namespace warmfuse::python
