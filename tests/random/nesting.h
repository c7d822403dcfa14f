#pragma once

#include <cstdint>

#include "random/program.h"

// Each gives a stack of every output.
namespace warmfuse::test {

/// Three steps of the program, whose inputs are in turn carried, scanned and shared. The ops were chosen to be smooth
/// at the inputs' values, so those stay, and only the gradients pass from step to step. Each step has its own weight.
Tensors as_loop(const RandomProgram& program, const Tensors& inputs);
/// The program for one example after another, which share some of the inputs.
Tensors as_examples(const RandomProgram& program, const Tensors& inputs, std::int64_t examples);
/// The same by `vmap`.
Tensors as_map(const RandomProgram& program, const Tensors& inputs, std::int64_t examples);

}  // namespace warmfuse::test
