#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "warmfuse/tensor.h"

namespace warmfuse::test {

/// A made-up training step over the public ops: a forward pass, perhaps its derivatives, perhaps an update.
struct RandomProgram {
  using Id = std::size_t;

  /// An input, or an op on earlier values.
  struct Value {
    std::string text;
    /// Makes an input afresh; reals get the given dtype.
    std::function<Tensor(DType)> make = {};
    bool is_parameter = false;
    std::function<Tensor(const Tensors&)> apply = {};
    std::vector<Id> operands = {};
    /// Whether `apply` reads a tensor's value, which ends a segment.
    bool reads = false;
  };

  std::uint64_t seed = 0;
  DType dtype = DType::Float32;
  std::vector<Value> values;
  std::vector<Id> outputs;
  /// How many times a loss of the outputs is differentiated by the parameters.
  int order = 0;
  /// Whether the parameters are then changed in place.
  bool updates = false;

  /// The inputs that the outputs need, in order, with reals of `real`.
  Tensors make_inputs(DType real) const;
  Tensors forward(const Tensors& inputs) const;
  /// Differentiates and updates. Returns `results`, the gradients, and views of the parameters from before the update.
  Tensors finish(const Tensors& inputs, Tensors results) const;
  bool reads_values() const;
  std::string to_string() const;
};

/// The same program for the same seed, everywhere. Its values stay moderate and away from the jumps of its ops,
/// so that rounding cannot change a result by much.
RandomProgram generate_program(std::uint64_t seed);

}  // namespace warmfuse::test
