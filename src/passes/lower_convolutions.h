#pragma once

#include <cstdint>

#include "ir/convolution.h"

namespace warmfuse::passes {

/// Whether a convolution's groups of so many channels are computed side by side, in the lanes of vectors. If they have
/// more outputs than inputs, `lower_convolutions` first repeats each. From 16 outputs on, a group fills a tile instead.
constexpr bool runs_in_lanes(std::int64_t inputs, std::int64_t outputs) {
  return ir::fits_lanes(inputs) && outputs % inputs == 0 && outputs < 16;
}

}  // namespace warmfuse::passes
