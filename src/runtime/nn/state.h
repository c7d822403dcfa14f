#pragma once

#include "warmfuse/nn/module.h"

// Saving and loading, for modules and optimizers alike.
namespace warmfuse::runtime {

/// The present values, without history.
NamedTensors snapshot(const NamedTensors& tensors);

/// For each of `targets`, the tensor of that name in `state`. Throws if one has the wrong shape or kind of dtype,
/// and, when `strict`, if a name is missing or unknown; otherwise a missing one is undefined.
Tensors match_state(const NamedTensors& targets, const NamedTensors& state, bool strict);

/// Copies each defined source into its target, in one program. A target that is its own source is not touched.
void write_state(const NamedTensors& targets, const Tensors& sources);

/// Points `state`, which is from `make_state`, at a copy with that dtype and device. Returns whether it had to.
bool convert_state(Tensor& state, DType dtype, Device device);

}  // namespace warmfuse::runtime
